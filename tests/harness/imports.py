"""Large imports, without the garbage collections that take nearly half of their time."""

import contextlib
import gc


@contextlib.contextmanager
def without_collecting():
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
