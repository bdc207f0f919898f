"""The core's own background work: signs of life, memory and stacks."""

import time
from collections.abc import Callable

from fkat_core._engine.progress import Progress
from fkat_core._store import layout
from fkat_core._store.record import Record
from fkat_core._system import processes
from fkat_core._system.shared_state import HEARTBEAT, SINCE, STEADY, WANT_STACKS, SharedState
from fkat_core._system.signals import Signals, StackDumps
from fkat_core._system.stacks import stack_of
from fkat_core._system.timers import Timers
from fkat_core._text.messages import say
from fkat_core._text.units import format_seconds

_INTERVAL = 0.25
_STEADY_INTERVAL = 1.0
_STEADY_AFTER = 30.0
_STEADY_GROWTH = 1.02  # of memory, from one beat to the next
_STATE_INTERVAL = 10.0


class Heartbeat:
    """A thread that shows the watcher that the process lives, and keeps what a report of its death would need."""

    def __init__(self, progress: Progress, record: Record, shared: SharedState, signals: Signals) -> None:
        self.dumps = StackDumps(record.writer.folder / layout.STACKS_FILE)
        self.chores: list[Callable[[], None]] = []
        """Quick work of others, done on each beat."""
        self._progress = progress
        self._record = record
        self._shared = shared
        self._signals = signals
        self._keeps_stack = False
        self._state_due = time.monotonic() + _STATE_INTERVAL
        self._steady_at = time.monotonic() + _STEADY_AFTER
        self._phase_began = 0.0

    def start(self, timers: Timers) -> None:
        self.dumps.open()
        self._progress.rss = processes.resident_bytes()
        self._timers = timers
        self.timer = timers.start("heartbeat", _INTERVAL, self._beat)

    def how_to_dump_stacks(self) -> dict[str, int | None]:
        """Return the signal that another process can send to get a stack dump, and the thread to send it to.

        That thread is ours, so the signal interrupts none of the job's calls.
        """
        return {"dump_signal": self.dumps.signal, "dump_thread": self.timer.native_id}

    def keep_last_stack(self) -> None:
        """Copy the training thread's stack for the watcher, now and on each beat. SIGKILL and `os._exit` leave none."""
        self._keeps_stack = True
        frames = stack_of(self._progress.thread)
        self._shared.keep_stack("".join(f'File "{file}", line {line}, in {name}\n' for file, line, name in frames))

    def _beat(self) -> None:
        now = time.monotonic()
        self._shared.values[HEARTBEAT] = now
        stands_still = self._has_stood_still()
        has_grown = self._measure_memory()
        timers_are_busy = self._timers.free_shared_thread()

        bridge = self._progress.bridge
        self._shared.presume_idle(stands_still and bridge is not None and bridge.has_left_its_loop())

        # A job that stands still or grows may be about to need a fresh stack.
        is_steady = now > self._steady_at and not (stands_still or has_grown or timers_are_busy)
        self._shared.values[STEADY] = is_steady
        self.timer.interval = _STEADY_INTERVAL if is_steady else _INTERVAL

        self._signals.poll()
        if self._keeps_stack:
            self.keep_last_stack()
        self._dump_stacks_if_asked()
        for chore in self.chores:
            chore()
        if now >= self._state_due:
            self._state_due = now + _STATE_INTERVAL
            self._record.writer.write_state()

    def _has_stood_still(self) -> bool:
        """Whether no phase has begun since the last beat."""
        before = self._phase_began
        self._phase_began = self._shared.values[SINCE]
        return bool(self._phase_began == before)

    def _measure_memory(self) -> bool:
        """Update `progress.rss`, and return whether it has grown by 2% or more since the last beat."""
        before = self._progress.rss
        self._progress.rss = processes.resident_bytes()
        return self._progress.rss >= _STEADY_GROWTH * before

    def _dump_stacks_if_asked(self) -> None:
        """Dump the stacks if the watcher has asked, which it does by writing for how long nothing has moved."""
        stuck_for = self._shared.values[WANT_STACKS]
        if stuck_for:
            self.dumps.dump()
            say(f"rank {self._record.rank} has made no progress for {format_seconds(stuck_for)}: see `fkat summary`.")
            self._shared.values[WANT_STACKS] = 0
