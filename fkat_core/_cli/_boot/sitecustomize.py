"""On PYTHONPATH under `fkat run`: calls bridges when their modules are imported, and passes on early errors.

It loads in every Python process of the job, of any version and environment, so it needs only the standard
library, and it hands on to the `sitecustomize` that it hides.
"""

import atexit
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import time


class CallOnImport:
    """A finder for `sys.meta_path`. `waiting` has, by a module's name, the functions to call once it is imported."""

    def __init__(self, waiting):
        self._waiting = waiting
        self._looking_for = set()

    def find_spec(self, name, path=None, target=None):
        # One of the other finders may ask us in turn, as a second one of this class does.
        if name not in self._waiting or name in self._looking_for:
            return None
        self._looking_for.add(name)
        try:
            spec = self._ask_other_finders(name, path, target)
        finally:
            self._looking_for.discard(name)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module):
                vars(spec.loader).pop("exec_module", None)
                execute(module)
                for function in self._waiting.pop(name, ()):
                    call(function)

            spec.loader.exec_module = exec_module
        return spec

    def _ask_other_finders(self, name, path, target):
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    return spec
        return None


def call(target):
    module, _, function = target.partition(":")
    try:
        getattr(importlib.import_module(module), function)()
    except Exception as error:
        sys.stderr.write(f"fkat: {module} is disabled: {type(error).__name__}: {error}\n")


def _tell_launcher_of_error():
    """At exit, report an uncaught exception to `fkat run`, as it may have come before any bridge started a run."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception):
        return
    import traceback

    try:
        # Secrets are hidden here, as the launcher does not know what the script has put into os.environ.
        redact = _load_redact()
        message = redact(f"{type(error).__name__}: {error}")
        stack = redact("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        told = {
            "message": message[:2000],
            "stack": stack[-50_000:],
            "time": time.time(),
            "rank": os.environ.get("RANK", ""),
            "world_size": os.environ.get("WORLD_SIZE", ""),
        }
        listing = os.open(os.environ["_FKAT_LAUNCH_LIST"], os.O_WRONLY | os.O_APPEND)
        os.write(listing, json.dumps(told).encode() + b"\n")
    except Exception:  # the launcher is on another node
        pass


def _load_redact():
    """Import `redact` from the launcher's own files, as this Python may not have fkat installed."""
    core = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    package = os.path.join(core, "_text", "__init__.py")
    spec = importlib.util.spec_from_file_location("_fkat_text", package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module("_fkat_text.secrets").redact


def _hand_on():
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


def _start():
    if "_FKAT_LAUNCH_ID" in os.environ:
        sys.meta_path.insert(0, CallOnImport(json.loads(os.environ.get("_FKAT_ON_IMPORT", "{}"))))
        atexit.register(_tell_launcher_of_error)
    _hand_on()


if __name__ == "sitecustomize":  # a notebook imports it under its own name, for the finder alone
    _start()
