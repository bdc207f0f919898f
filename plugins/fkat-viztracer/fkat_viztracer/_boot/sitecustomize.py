"""Traces an interpreter that starts during a window with `patch`. Any Python may find this through PYTHONPATH."""

import os
import sys


def _join():
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401  (the one that this file hides)
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
    try:
        from fkat_viztracer._children import join_window

        join_window()
    except Exception:
        return  # the window has closed, or this Python lacks viztracer: the child runs untraced


_join()
