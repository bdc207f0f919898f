"""The core's own background chores: signs of life, memory, and step times as metrics for the sinks."""

import sys
import threading
import time
from itertools import compress

from fkat_core import _processes, _pulse
from fkat_core._driver import Driver, StepFeed
from fkat_core._events import PHASES
from fkat_core._messages import say
from fkat_core._pulse import Pulse
from fkat_core._record import Record
from fkat_core._stacks import current_frames, frames_of
from fkat_core._store.writer import Writer
from fkat_core._termination import Signals, StackDumps
from fkat_core._units import format_seconds

INTERVAL = 0.25
_STATE_INTERVAL = 10.0


class Vitals:
    def __init__(
        self,
        driver: Driver,
        writer: Writer,
        record: Record,
        pulse: Pulse,
        signals: Signals,
        dumps: StackDumps,
    ) -> None:
        self._driver = driver
        self._writer = writer
        self._record = record
        self._pulse = pulse
        self._keeps_stack = False
        self._signals = signals
        self._dumps = dumps
        self._feed = StepFeed(driver)
        self._state_due = time.monotonic() + _STATE_INTERVAL
        driver._rss = _processes.resident_bytes()

    def tick(self) -> None:
        self._pulse.values[_pulse.HEARTBEAT] = now = time.monotonic()
        self._driver._rss = _processes.resident_bytes()
        self._signals.poll()
        if self._keeps_stack:
            self.keep_last_stack()
        if stuck_for := self._pulse.values[_pulse.WANT_STACKS]:
            self._dumps.dump()
            say(f"rank {self._record.rank} has made no progress for {format_seconds(stuck_for)}: see `fkat summary`.")
            self._pulse.values[_pulse.WANT_STACKS] = 0
        if now >= self._state_due:
            self._state_due = now + _STATE_INTERVAL
            self.log_step_times()
            self._writer.state()

    def keep_last_stack(self) -> None:
        """SIGKILL and `os._exit` leave no stack, so the watcher gets the last one that we saw."""
        self._keeps_stack = True
        thread = self._driver._thread
        frames = frames_of(sys._getframe(1) if thread == threading.get_ident() else current_frames().get(thread))
        self._pulse.keep_stack("".join(f'File "{file}", line {line}, in {name}\n' for file, line, name in frames))

    def log_step_times(self) -> None:
        table = self._feed.table()
        training = [stage == 0 for stage in table.column("stage")]
        if count := sum(training):
            means = {name: sum(compress(table.column(name), training)) / count for name in ("seconds", *PHASES)}
            values = {
                f"time/{'step' if name == 'seconds' else name}_s": float(f"{mean:.4g}") for name, mean in means.items()
            }
            self._record.add_metrics(values, list(compress(table.column("number"), training))[-1])
