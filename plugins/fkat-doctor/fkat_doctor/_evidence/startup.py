"""Samples a script's start-up, which is over before there is a stage and mostly before there is a run."""

import _thread
import contextlib
import os
import signal
import sys
import time
from collections import Counter

from fkat_core import Frame, current_run, stack_of, user_frame
from fkat_doctor._evidence.stacks import CallSite, call_site_of
from fkat_doctor._pace import pause_at

_sampler: "StartupSampler | None" = None


class StartupSampler:
    """Samples the stack of the thread that makes it, until it is stopped.

    `threading` never hears of its own thread, as a script may join or count all that it knows.
    """

    def __init__(self) -> None:
        self.seconds: Counter[tuple[str, Frame | None]] = Counter()
        """By activity and line."""
        self.pid = os.getpid()
        self.is_claimed = False
        self._thread = _thread.get_ident()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        # This is called for its imports, which must not be half done at a fork.
        user_frame([Frame(__file__, 1, "")])
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._sample, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been stopped before
            self._running.release()

    def _sample(self) -> None:
        began = time.monotonic()
        before = began
        # Whatever goes wrong here, the script must not hear of it.
        with contextlib.suppress(Exception):
            while not self._running.acquire(timeout=pause_at(before - began)):
                run = None if self.is_claimed else current_run()
                if run and run.stage:
                    return  # the run does without the doctor
                site = call_site_of(tuple(stack_of(self._thread)))
                now = time.monotonic()
                self.seconds[_activity_and_line(site)] += now - before  # type: ignore[assignment]
                before = now


def _activity_and_line(site: CallSite) -> tuple[str, Frame | None]:
    if site.is_ours:
        return "fkat", None
    activity = "compile" if site.doing == "compile" else "startup"
    return activity, site.frame


def start() -> None:
    """What `fkat run` calls in every Python process of the job, once torch is imported."""
    global _sampler
    is_notebook = "ipykernel" in sys.modules  # whose runs begin with their cells
    if is_notebook or _is_child_process():
        return
    is_main_thread = _thread.get_native_id() == os.getpid()
    if is_main_thread and not current_run():
        _sampler = StartupSampler()


def claim() -> StartupSampler:
    """The sampler that has been running since torch was imported, or else a new one."""
    global _sampler
    sampler = _sampler
    if sampler is None or sampler.pid != os.getpid():
        sampler = StartupSampler()
    _sampler = None
    sampler.is_claimed = True
    return sampler


def _is_child_process() -> bool:
    """Whether multiprocessing has started this process, or is still starting it."""
    process = sys.modules.get("multiprocessing.process")
    if not process:
        return False
    if process.parent_process():
        return True
    return bool(getattr(process.current_process(), "_inheriting", False))
