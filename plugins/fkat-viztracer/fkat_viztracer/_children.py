"""Child processes that start during a window: traced until it closes with `patch`, and not at all without.

viztracer's own patches rewrite command lines and cannot be undone. Here a new interpreter finds a `sitecustomize`
through its environment, which is restored when the window closes.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from fkat_core.toolkit import start_thread
from fkat_viztracer._reports import CHILDREN
from fkat_viztracer._tracing import Tracing, hook_is_taken

_VARIABLE = "_FKAT_VIZTRACER_FOLDER"
_ARGUMENTS = "arguments"  # the tracer's arguments; it exists for as long as the window is open
_BOOT = str(Path(__file__).with_name("_boot"))
_POLL_SECONDS = 0.05
_NOT_FOR_CHILDREN = ("log_torch", "log_func_repr", "plugins", "process_name")


class _Active(NamedTuple):
    """The tracing that is under way, and the folder for children's traces if they are traced."""

    tracing: Tracing
    folder: Path | None


_active: list[_Active] = []  # at most one


@contextlib.contextmanager
def followed(tracing: Tracing, window_folder: Path | None) -> Iterator[None]:
    """Have children that start in this block leave traces in the folder. Without one, forked children stop tracing."""
    folder = window_folder / CHILDREN if window_folder else None
    with contextlib.ExitStack() as undo:
        if folder:
            folder.mkdir()
            (folder / _ARGUMENTS).write_text(json.dumps(_portable(tracing.arguments)))
            undo.callback(_dismiss, folder, os.getpid())
            undo.enter_context(_environment(folder))
        _activate(tracing, folder)
        undo.callback(_active.clear)
        yield


def join_window() -> None:
    """Start tracing in a new interpreter."""
    folder = Path(os.environ[_VARIABLE])
    is_resource_tracker = "multiprocessing.resource_tracker" in " ".join(sys.orig_argv)
    if is_resource_tracker or hook_is_taken():
        return
    arguments = json.loads((folder / _ARGUMENTS).read_bytes())
    tracing = Tracing(arguments, threads=False)
    _Child(tracing, folder)
    _activate(tracing, folder)
    tracing.start()


class _Child:
    """Dumps this process's trace when the window closes or the process ends, whichever is first."""

    def __init__(self, tracing: Tracing, folder: Path) -> None:
        self._tracing = tracing
        self._folder = folder
        self._pid = os.getpid()
        self._pending = folder / f"{self._pid}.part"
        self._pending.touch()
        self._lock = threading.Lock()
        self._is_done = False
        self._real_exit = os._exit
        os._exit = self._exit  # how forked processes end
        atexit.register(self._finish)
        start_thread("viztracer", self._watch)

    def _watch(self) -> None:
        while (self._folder / _ARGUMENTS).exists():
            time.sleep(_POLL_SECONDS)
        self._finish()

    def _exit(self, status: int) -> NoReturn:
        try:
            self._finish()
        finally:
            self._real_exit(status)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, contextlib.suppress(OSError, ValueError):  # the window's folder may be gone
            if not self._is_done:
                self._is_done = True
                _active.clear()
                self._tracing.stop()
                self._tracing.dump(self._pending)
                self._pending.rename(self._pending.with_suffix(".json"))


def _dismiss(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child unwinds our frames too when it exits
        (folder / _ARGUMENTS).unlink(missing_ok=True)


def _portable(arguments: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in arguments.items() if name not in _NOT_FOR_CHILDREN}


@contextlib.contextmanager
def _environment(folder: Path) -> Iterator[None]:
    before = os.environ.get("PYTHONPATH")
    os.environ[_VARIABLE] = str(folder)
    os.environ["PYTHONPATH"] = _BOOT + os.pathsep + before if before else _BOOT
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        # The job may have added entries of its own.
        entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        rest = [entry for entry in entries if entry != _BOOT]
        if any(rest) or before is not None:
            os.environ["PYTHONPATH"] = os.pathsep.join(rest)


def _activate(tracing: Tracing, folder: Path | None) -> None:
    _install_fork_hook()
    _active[:] = [_Active(tracing, folder)]


@functools.cache
def _install_fork_hook() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    for tracing, folder in _active[:]:
        tracing.leave_torch_to_the_parent()
        with contextlib.suppress(OSError):
            if folder and (folder / _ARGUMENTS).exists():
                _Child(tracing, folder)
                tracing.forget()
                return
        _active.clear()
        tracing.stop()
