"""The only code that installs signal and exit handlers."""

import _thread
import atexit
import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from fkat_core._system.shared_state import GRACE, STAGE, SharedState
from fkat_core._system.stacks import frames_of
from fkat_core._system.threads import DUMP_SIGNAL, start_thread
from fkat_core._system.unseen_like_importlib_bootstrap import Result
from fkat_core._system.wrapping import wrap

_LONGEST_DELAY = 2.0
_SLOWEST_TRAINER = 3.0  # to catch a signal that its DataLoader worker has already received


@functools.cache
def call_at_exit(callback: Callable[[], None]) -> None:
    """Run the callback once, while threads and thread pools still work.

    Plain `atexit` is too late for that, as sinks' clients find their pools shut, and multiprocessing's
    forked children skip it. The pools' own hook is registered first, so that it runs after ours.
    """
    try:
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(callback)  # type: ignore[attr-defined]  # noqa: SLF001
    except RuntimeError:  # the main thread has ended, and left the training to another
        atexit.register(callback)


def reraise_if_from_handler(error: BaseException) -> None:
    """Raise the error again if it came out of a signal handler, as it then belongs to the job.

    Call this wherever an error is caught on the training thread.
    """
    outermost = error.__traceback__
    if outermost and outermost.tb_next is None and outermost.tb_frame is sys._getframe(1):
        return  # it was raised where it is caught, and asking for all the handlers is slow
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    handlers += [getattr(handler, "func", None) for handler in handlers]  # functools.partial
    handlers += [type(handler).__call__ for handler in handlers]  # objects that can be called
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


@contextlib.contextmanager
def sigterm_put_off(hurry: Callable[[], None]) -> Iterator[None]:
    """Delay a SIGTERM that comes during the block, and call `hurry` when it comes.

    This is for our wait at a run's end, without which the script might have ended before the signal came. It does
    nothing off the main thread, or if SIGTERM does not have its default action.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    began = time.monotonic()
    caught = threading.Event()

    def note(*_: object) -> None:
        caught.set()
        hurry()

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        waited = time.monotonic() - began
        if waited > 0.25 or caught.is_set():
            _outlast_sigterm_in_teardown()
        if caught.is_set():
            start_thread("sigterm", _terminate_after, min(waited, _LONGEST_DELAY) + 0.5)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _terminate_after(seconds: float) -> None:
    time.sleep(seconds)
    os.kill(os.getpid(), signal.SIGTERM)


class _IgnoreSigtermWhenDropped:
    """Has SIGTERM ignored from the moment at which the last reference to it goes."""

    def __del__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


@functools.cache
def _outlast_sigterm_in_teardown() -> None:
    """Have SIGTERM ignored once the last `atexit` handler has run, when only the interpreter is left to end.

    That is the moment at which `atexit` drops its handlers' arguments.
    """
    atexit.register(id, _IgnoreSigtermWhenDropped())


def _is_forked_by_dataloader() -> bool:
    dataloader = os.path.join("torch", "utils", "data", "dataloader.py")
    return any(frame.file.endswith(dataloader) for frame in frames_of(sys._getframe()))


class StackDumps:
    """Writes every thread's stack to a file: when asked, on DUMP_SIGNAL and, if wanted, on a fatal signal."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._patches = contextlib.ExitStack()
        self.signal: int | None = None

    def open(self) -> None:
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if DUMP_SIGNAL and signal.getsignal(DUMP_SIGNAL) is signal.SIG_DFL:
            self.signal = DUMP_SIGNAL
            faulthandler.register(DUMP_SIGNAL, self._descriptor)

    def dump(self) -> None:
        faulthandler.dump_traceback(self._descriptor)

    def dump_when_fatal(self) -> None:
        """Dump the stacks on a fatal signal, unless the job enables `faulthandler` itself, now or later.

        `faulthandler` has only one file for such dumps, and the job's choice of file goes first.
        """
        if faulthandler.is_enabled():
            return
        faulthandler.enable(self._descriptor)
        self._patches.callback(faulthandler.disable)
        self._patches.enter_context(wrap(faulthandler, "enable", lambda *_: self._patches.close()))
        seems_disabled = wrap(faulthandler, "is_enabled", after=lambda *_: Result(False))
        self._patches.enter_context(seems_disabled)

    def release(self) -> None:
        if self.signal:
            faulthandler.unregister(self.signal)
        self._patches.close()
        os.close(self._descriptor)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if not self._path.stat().st_size:
                self._path.unlink()


class Signals:
    """Turns chosen signals into a flag while a stage runs, and leaves them alone otherwise.

    SIGTERM is left to a job that handles or ignores it, and any signal to a job that installs a handler over ours.
    """

    def __init__(self, shared: SharedState, request_stop: Callable[[str, str], None]) -> None:
        self.caught: str | None = None
        self.is_frameworks: Callable[[object], bool] = lambda handler: False
        """Tells a framework's handler from the job's own."""
        self._shared = shared
        self._request_stop = request_stop
        self._wanted: set[int] = set()
        self._displaced: dict[int, Any] = {}
        self._watched: set[int] = set()
        self._owns_wakeup = False
        self._seen = 0
        self._held: dict[int, set[int]] = {}

    def want(self, number: int) -> None:
        self._wanted.add(number)

    def arm(self) -> None:
        if self._displaced or not _is_main_thread():
            return
        numbers = self._ours_to_take()
        if not numbers:
            return
        self._watch(numbers)
        for number in numbers:
            handler = signal.getsignal(number)
            self._displaced[number] = signal.SIG_DFL if handler == self._handle else handler
            signal.signal(number, self._handle)
        # Python's handlers wait for the main thread, which may be stuck. This byte is written at once.
        earlier = signal.set_wakeup_fd(self._shared.descriptor, warn_on_full_buffer=False)
        self._owns_wakeup = earlier == -1
        if not self._owns_wakeup:
            signal.set_wakeup_fd(earlier)

    def disarm(self) -> None:
        if not self._displaced or not _is_main_thread():
            return
        for number in self._still_ours():
            signal.signal(number, self._displaced[number] or signal.SIG_DFL)
        self._displaced = {}
        if self._owns_wakeup:
            current = signal.set_wakeup_fd(-1)
            if current != self._shared.descriptor:  # the job has set its own since
                signal.set_wakeup_fd(current)

    def poll(self) -> None:
        """From another thread: notice signals that the main thread is too stuck to handle."""
        if not self._displaced:
            return
        fresh = self._shared.signals(self._seen)
        self._seen += len(fresh)
        ours = self._still_ours()
        if ours != self._watched and self.caught is None:
            self._watch(ours)  # what has come meanwhile may have gone to the job's handler
            return
        for number in ours.intersection(fresh):
            self._flag(number)

    def run_deferred_handler(self, name: str) -> None:
        """Now that all ranks are between steps, run what a framework would have run inside the signal.

        This is Lightning's SLURM requeue. Its SIGTERM handler only exits, which we do ourselves.
        """
        number = signal.Signals[name]
        handler = self._displaced.get(number)
        if number != signal.SIGTERM and callable(handler) and self.is_frameworks(handler):
            handler(number, None)

    def _ours_to_take(self) -> set[int]:
        handler = signal.getsignal(signal.SIGTERM)
        is_free = handler in (signal.SIG_DFL, self._handle) or self.is_frameworks(handler)
        return set(self._wanted) if is_free else self._wanted - {signal.SIGTERM}

    def _still_ours(self) -> set[int]:
        numbers = list(self._displaced)
        return {number for number in numbers if signal.getsignal(number) == self._handle}

    def _watch(self, numbers: set[int]) -> None:
        self._shared.watch_signals(numbers)
        self._watched = numbers
        self._seen = 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        displaced = self._displaced.get(number)
        if signal.getsignal(number) != self._handle:
            # The job's handler calls the one that it has replaced.
            if callable(displaced):
                displaced(number, frame)
            return
        if number not in self._displaced:
            # The job has put us back after the stage, where it meant the default.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
        if not self._owns_wakeup:
            os.write(self._shared.descriptor, bytes([number]))
        self._flag(number)
        if not callable(displaced) or displaced is signal.default_int_handler:
            return
        if not self.is_frameworks(displaced):
            displaced(number, frame)

    def _flag(self, number: int) -> None:
        name = signal.Signals(number).name
        is_first_sigterm = name == "SIGTERM" and self.caught != name
        if self.caught is None or is_first_sigterm:
            self.caught = name
            self._request_stop(name, name)

    def hold(self) -> None:
        """Block the signals that we handle, from before a fork until `release`.

        One that reached the child before it had disarmed would be lost there, and taken for a signal to the parent.
        """
        already_blocked = signal.pthread_sigmask(signal.SIG_BLOCK, self._displaced)
        self._held[threading.get_ident()] = self._displaced.keys() - already_blocked

    def release(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._held.pop(threading.get_ident(), ()))

    def after_fork(self) -> None:
        shielded = self._ours_to_take()
        self.disarm()
        if not (shielded and _is_forked_by_dataloader() and hasattr(signal, "sigwaitinfo")):
            self.release()
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, shielded)
        held = self._held.pop(threading.get_ident(), set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, held - shielded)

        trainer = os.getppid()

        def start_shield(_: object) -> None:
            _thread.start_new_thread(self._shield_worker, (trainer, shielded))

        # Not yet: until memray's own fork handler has run, a new thread would write into the parent's capture.
        from multiprocessing.util import register_after_fork

        register_after_fork(self, start_shield)

    def _shield_worker(self, trainer: int, shielded: set[int]) -> None:
        """Keep a DataLoader worker alive through a signal that its trainer has caught too.

        A signal to the whole process group would otherwise kill it, and with it the step before the checkpoint.
        """
        while True:
            received = signal.sigwaitinfo(shielded)
            number = received.si_signo
            from_trainer = received.si_pid == trainer
            is_shared = self._trainer_catches(number, patience=0.1 if from_trainer else 1.0)
            if from_trainer and number == signal.SIGTERM:
                # This is also how an exiting trainer ends its workers, and it then waits for them.
                grace = self._shared.values[GRACE] if is_shared else 0
                deadline = time.monotonic() + grace
                while self._trainer_is_in_a_stage() and time.monotonic() < deadline:
                    time.sleep(0.05)
                os._exit(0)  # as torch's own handler does
            if not is_shared:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                signal.raise_signal(number)
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _trainer_catches(self, number: int, patience: float) -> bool:
        """Whether the training process gets the signal too, within `patience` seconds.

        While it is in a stage we wait longer, as giving up would cost the checkpoint.
        """
        began = time.monotonic()
        while number not in self._shared.signals():
            longest = _SLOWEST_TRAINER if self._trainer_is_in_a_stage() else patience
            if time.monotonic() - began > longest:
                return False
            time.sleep(0.01)
        return True

    def _trainer_is_in_a_stage(self) -> bool:
        return self._shared.values[STAGE] >= 0
