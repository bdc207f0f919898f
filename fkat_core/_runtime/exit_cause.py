"""Finds out what ended a script whose run has no `with` block to see it.

Exit handlers are told nothing. Python keeps the main thread's uncaught exception for them, but not an exit, a
thread's exception or that of a multiprocessing child, so those are overheard as they happen.
"""

import _sitebuiltins
import contextlib
import opcode
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from fkat_core._engine.driver import Driver
from fkat_core._engine.outcome import Outcome
from fkat_core._engine.progress import Progress
from fkat_core._events import Crash
from fkat_core._summary import blame
from fkat_core._system.wrapping import wrap


class _Overheard(NamedTuple):
    """An exit or exception that may turn out to have ended the script.

    It does not hold the exception, whose frames would keep a model alive if the script carried on.
    """

    crash: Crash
    steps_done: int
    was_fatal: Callable[[], bool]


class ExitCause:
    """Listens for exits and exceptions during the run, and at exit records the one that ended the script."""

    def __init__(self, driver: Driver, progress: Progress, outcome: Outcome) -> None:
        self._driver = driver
        self._progress = progress
        self._outcome = outcome
        self._stale_error = getattr(sys, "last_value", None)
        self._overheard: _Overheard | None = None

    def listen(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        if _is_interactive():
            return
        self._overhear(sys, "exit", self._exiting)
        self._overhear(_sitebuiltins.Quitter, "__call__", self._quitting)  # the built-ins `exit` and `quit`
        self._overhear(threading, "excepthook", self._thread_failed)
        if _bootstrap_frame():
            self._overhear(traceback, "print_exc", self._printing_error)

    def record(self) -> None:
        """At exit, record the exception or exit status that ended the script, if it failed."""
        if _is_interactive():
            return
        error = self._uncaught_error()
        overheard = self._overheard
        exit_code = _childs_exit_code()
        if error is not None:
            self._driver.fail(error)
        elif overheard and overheard.steps_done == self._progress.steps_done and overheard.was_fatal():
            self._driver.fail(overheard.crash)
        elif exit_code:
            self._driver.fail(SystemExit(exit_code))

    def keep_exit_by_sigint(self) -> None:
        """Make sure that a script ended by Ctrl-C still dies of SIGINT. Call it after our work at exit.

        Python does so only if the last source text that it executed raised KeyboardInterrupt. That was the script,
        but our imports may since have made a named tuple or a dataclass, which executes source text too.
        """
        if type(self._uncaught_error()) is KeyboardInterrupt and not _is_interactive():
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _uncaught_error(self) -> BaseException | None:
        error = getattr(sys, "last_value", None)
        return None if error is self._stale_error else error

    def _overhear(self, owner: object, name: str, listener: Callable[..., None]) -> None:
        def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            with contextlib.suppress(Exception):
                caller = sys._getframe(2)  # beyond the wrapper's own frame
                listener(caller, *args, **kwargs)

        self._undo.enter_context(wrap(owner, name, before))

    def _exiting(self, caller: FrameType, code: object = None) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._overheard = None
        if code not in (None, 0) and not self._outcome.stop:
            # Hydra and torch's `spawn` catch the job's exception, print it and exit.
            error = sys.exception() or SystemExit(code).with_traceback(_as_traceback(caller))
            self._note(error, _child_has_failed if _bootstrap_frame() else _never_got_past(caller))

    def _quitting(self, caller: FrameType, _: object, code: object = None) -> None:
        self._exiting(caller, code)

    def _thread_failed(self, _: FrameType, failure: threading.ExceptHookArgs) -> None:
        error = failure.exc_value
        if error and threading.get_ident() == self._progress.thread and not isinstance(error, SystemExit):
            self._note(error, lambda: True)

    def _printing_error(self, caller: FrameType) -> None:
        error = sys.exception()
        if error and caller is _bootstrap_frame():
            self._note(error, _child_has_failed)

    def _note(self, error: BaseException, was_fatal: Callable[[], bool]) -> None:
        crash = self._outcome.crash_from(error) or blame.from_exception(error, **self._outcome.whereabouts())
        self._overheard = _Overheard(crash, self._progress.steps_done, was_fatal)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")


def _as_traceback(innermost: FrameType) -> TracebackType | None:
    chain = None
    for frame, line in traceback.walk_stack(innermost):
        chain = TracebackType(chain, frame, frame.f_lasti, line)
    return chain


def _never_got_past(caller: FrameType) -> Callable[[], bool]:
    """Return a function that tells later whether the exit that `caller` is making went uncaught.

    If it did, the script ended at the instruction where it is now, or in a `finally`.
    """
    stack = [frame for frame, _ in traceback.walk_stack(caller)]
    modules = (frame for frame in stack if frame.f_code.co_name == "<module>")
    script = next((frame for frame in modules if frame.f_globals.get("__name__") == "__main__"), stack[-1])
    stood_at = script.f_lasti

    def was_fatal() -> bool:
        last_operation = opcode.opname[script.f_code.co_code[script.f_lasti]]
        return script.f_lasti == stood_at or last_operation == "RERAISE"

    return was_fatal


def _bootstrap_frame() -> FrameType | None:
    """In a child of multiprocessing, the frame that catches whatever the child raises."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            return frame
    return None


def _childs_exit_code() -> int | None:
    frame = _bootstrap_frame()
    return frame.f_locals.get("exitcode") if frame else None


def _child_has_failed() -> bool:
    return bool(_childs_exit_code())
