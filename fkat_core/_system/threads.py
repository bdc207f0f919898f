"""Our own threads, which take none of the job's signals and which the job does not wait for."""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable

from fkat_core._system.own_cpu import own_cpu
from fkat_core._system.processes import running_seconds
from fkat_core._system.room import spare_address_space
from fkat_core._system.unseen_like_importlib_bootstrap import Result
from fkat_core._system.wrapping import wrap

DUMP_SIGNAL: int | None = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else None
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_all_threads = threading.enumerate
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_takes_thread_state = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_suspend_hooks = _takes_thread_state(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume_hooks = _takes_thread_state(("PyThreadState_LeaveTracing", ctypes.pythonapi))


class _OwnThread(threading.Thread):
    """A thread that fkat has started. Its class is how we tell it from the job's threads."""

    def __init__(self, name: str, work: Callable[[], object], is_profiled: bool) -> None:
        super().__init__(name=name, daemon=True)
        self._work = work
        self._is_profiled = is_profiled

    def run(self) -> None:
        """Do the work and count its CPU time, with profile and trace hooks suspended unless the thread is profiled.

        The job's profilers set their hook on every thread. Before 2.8, torch's profiler fails in the job if a wait that
        began under one of its sessions ends under the next.
        """
        state = _thread_state()
        if not self._is_profiled:
            _suspend_hooks(state)
        own_cpu.add(self, functools.partial(running_seconds, threading.get_native_id()))
        try:
            self._work()
        finally:
            own_cpu.settle(self)
            del self._work
            if not self._is_profiled:
                _resume_hooks(state)


def start_thread(
    name: str, function: Callable[..., object], *arguments: object, is_profiled: bool = False
) -> threading.Thread:
    """Start a daemon thread named `fkat-NAME`. It blocks signals, so one that the job has blocked stays pending.

    No profile hook is called on the thread unless `is_profiled` is set, which a thread that starts a profiler needs.
    """
    spare_address_space()
    thread = _OwnThread(f"fkat-{name}", functools.partial(function, *arguments), is_profiled)
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS - {DUMP_SIGNAL})
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    return thread


def own_threads() -> list[threading.Thread]:
    """The live threads from `start_thread`.

    During a run, `threading.enumerate` leaves them out, because scripts join the threads that it lists.
    """
    return [thread for thread in _all_threads() if isinstance(thread, _OwnThread)]


def hide_own_threads() -> contextlib.ExitStack:
    """Leave our threads out of `threading.enumerate` and `threading.active_count`, until the result is closed."""
    undo = contextlib.ExitStack()
    undo.enter_context(wrap(threading, "enumerate", after=lambda *_: Result(_jobs_threads())))
    counting = wrap(threading, "active_count", after=lambda *_: Result(len(_jobs_threads())))
    undo.enter_context(counting)
    return undo


def _jobs_threads() -> list[threading.Thread]:
    return [thread for thread in _all_threads() if not isinstance(thread, _OwnThread)]


_wanted: list[float] = []  # the job's own switch interval, then ours


def switch_interval(seconds: float) -> contextlib.ExitStack:
    """Set Python's switch interval until the result is closed. Of several requests, the longest holds.

    If the job sets an interval of its own meanwhile, closing the result leaves that in place.
    """

    def withdraw() -> None:
        is_ours = abs(sys.getswitchinterval() - max(_wanted[1:])) < 2e-6
        del _wanted[_wanted.index(seconds, 1)]
        if is_ours:
            _set_switch_interval(max(_wanted[1:], default=_wanted[0]))

    if len(_wanted) < 2:
        _wanted[:] = [sys.getswitchinterval()]
    _wanted.append(seconds)
    _set_switch_interval(max(_wanted[1:]))
    undo = contextlib.ExitStack()
    undo.callback(withdraw)
    return undo


def _set_switch_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-9)  # Python rounds it down to whole microseconds
