"""Work that repeats on a clock, off the training thread."""

# ruff: noqa: SLF001  (a lane and its timers are one mechanism)

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from fkat_core._system.threads import start_thread
from fkat_core._text.messages import describe

_GRID = 0.5  # timers whose intervals are multiples of this are due together, and so share a wake-up
_LONGEST_PAUSE = 86_400.0
_SLOW = 0.2  # after a call that takes longer, a timer's next call does not get the shared thread


class Timer:
    """Calls a function every `interval` seconds, which may be changed, on a thread with the id `native_id`."""

    def __init__(
        self,
        name: str,
        interval: float,
        function: Callable[[], object],
        on_wake: Callable[[], object],
        shared: "_Lane | None" = None,
    ) -> None:
        self.interval = interval
        self._name = name
        self._function = function
        self._lane = shared or _Lane(name, on_wake, is_shared=False)
        self._due = time.monotonic() + interval
        self._is_triggered = False
        self._is_cancelled = False
        self._is_taken = False  # a thread is about to call it, or is in the call
        self._was_slow = False
        self._calling = threading.RLock()
        self._lane.add(self)

    @property
    def native_id(self) -> int | None:
        return self._lane.thread.native_id if self._lane.thread else None

    def trigger(self) -> None:
        """Make the next call now. Returns at once."""
        self._is_triggered = True
        self._lane.wake()

    def cancel(self) -> None:
        """Make no more calls. Waits up to two seconds for one that is under way."""
        self._is_cancelled = True
        is_idle = self._calling.acquire(timeout=2)
        if is_idle:
            self._calling.release()
        self._lane.remove(self, patience=2 if is_idle else 0)

    def _call(self) -> None:
        began = time.monotonic()
        with self._calling:
            if not self._is_cancelled:
                self._function()
        now = time.monotonic()
        self._due = now + self.interval
        self._was_slow = now - began > _SLOW
        if self.interval and self.interval % _GRID == 0 and self._lane.is_shared:
            self._due = round(self._due / _GRID) * _GRID
        self._is_taken = False
        if threading.current_thread() is not self._lane.thread:
            self._lane.wake()


class _Lane:
    """A thread that calls some timers in turn, for as long as there are any."""

    def __init__(self, name: str, on_wake: Callable[[], object], is_shared: bool) -> None:
        self.is_shared = is_shared
        self.thread: threading.Thread | None = None
        self.busy_since = math.inf
        self._name = name
        self._on_wake = on_wake
        self._timers: list[Timer] = []
        self._lock = threading.Lock()
        # Each thread has a queue of its own to wait on. Unlike an Event, that adds no frames for py-spy to read.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def add(self, timer: Timer) -> None:
        with self._lock:
            self._timers = [*self._timers, timer]
            if len(self._timers) == 1:
                self._start_thread()
            self.wake()

    def remove(self, timer: Timer, patience: float) -> None:
        with self._lock:
            self._timers = [other for other in self._timers if other is not timer]
            last = None if self._timers else self.thread
            self.wake()
        if last and last is not threading.current_thread():
            last.join(patience)

    def replace_thread(self) -> None:
        """Hand the timers to a new thread. The old thread ends when its current call returns."""
        with self._lock, contextlib.suppress(RuntimeError):  # no more threads are to be had
            self._start_thread()
            self.busy_since = math.inf

    def _start_thread(self) -> None:
        wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread = start_thread(self._name, self._loop, wake_ups)
        self.wake()  # the old one, so that it ends
        self._wake_ups = wake_ups

    def _loop(self, wake_ups: "queue.SimpleQueue[None]") -> None:
        """Runs until no timer is left, or another thread has replaced this one, which may happen during any call."""
        with self._lock:  # wait until whoever started this thread has stored it in `thread`
            me = threading.current_thread()
        while self.thread is me and self._timers:
            free = [timer for timer in self._timers if not timer._is_taken]
            due_times = [0.0 if timer._is_triggered else timer._due for timer in free]
            pause = min(due_times, default=math.inf) - time.monotonic()
            with contextlib.suppress(queue.Empty):
                wake_ups.get(timeout=min(max(pause, 0), _LONGEST_PAUSE))
            if self.thread is not me or not self._timers:
                return
            self._on_wake()
            now = time.monotonic()
            for timer in free:
                if self.thread is me and (timer._is_triggered or timer._due <= now):
                    self._take(timer)

    def _take(self, timer: Timer) -> None:
        timer._is_taken = True
        timer._is_triggered = False
        if timer._was_slow and self.is_shared:
            with contextlib.suppress(RuntimeError):
                start_thread(timer._name, timer._call)
                return
        began = time.monotonic()
        self.busy_since = began
        timer._call()
        if self.busy_since == began:  # or another thread has taken over meanwhile
            self.busy_since = math.inf


class Timers:
    """The timers of one run. An error in a timer's function is reported, and the timer goes on."""

    def __init__(self, blame: Callable[[str, str, BaseException], None]) -> None:
        self.wake_watchers: list[Callable[[], object]] = []
        self.of_plugins: list[Timer] = []
        self._blame = blame
        self._shared = _Lane("timers", self._woke, is_shared=True)
        self._busy_since = math.inf

    def start(
        self,
        name: str,
        interval: float,
        function: Callable[[], object],
        own_thread: bool = True,
    ) -> Timer:
        def guarded() -> None:
            try:
                function()
            except Exception as error:
                self._blame("core", f"error on its {name} thread: {describe(error)}", error)

        return Timer(name, interval, guarded, self._woke, None if own_thread else self._shared)

    def free_shared_thread(self, at_once: bool = False) -> bool:
        """Move the shared timers to a new thread if one call holds up theirs. Returns whether it was in a call.

        A call holds it up if it was already running when this was last called. With `at_once`, any call does.
        """
        before = self._busy_since
        self._busy_since = self._shared.busy_since
        is_busy = self._busy_since < math.inf
        is_same_call = self._busy_since == before
        if is_busy and (at_once or is_same_call):
            self._shared.replace_thread()
        return is_busy

    def _woke(self) -> None:
        for watcher in self.wake_watchers:
            watcher()
