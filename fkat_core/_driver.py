"""The step path: what a bridge calls as training goes on. Every line here is paid for on every step."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fkat_core import _pulse
from fkat_core._bridge import Bridge
from fkat_core._control import Control
from fkat_core._events import PHASES, STAGES, Phase, Stage, Step
from fkat_core._pulse import Pulse
from fkat_core._scheduler import Batch, Scheduler
from fkat_core._store import layout, steps
from fkat_core._store.writer import Writer

RING = 8192

_PHASE_INDEX = {phase: index for index, phase in enumerate(PHASES)}
_OTHER = _PHASE_INDEX["other"]
_pack = steps.RECORD.pack

# Ranks compare positions: training steps, then evaluation passes since the last one, then batches.
_BATCH_BITS, _PASS_BITS = 32, 16


class Activity(NamedTuple):
    """What the training thread is doing at this moment."""

    stage: Stage | None
    step: int
    """The step in progress or, between two steps, the one just completed."""
    phase: Phase
    seconds: float
    """Since the last step, epoch or stage ended."""
    thread: int
    """The training thread's key in `current_frames()`."""
    profiled: bool


class Lifecycle(Protocol):
    """The slower business that the driver hands to its session."""

    def bridge_changed(self, bridge: Bridge | None) -> None: ...
    def stage_started(self, stage: Stage, outermost: bool) -> None: ...
    def stage_ended(self, stage: Stage, outermost: bool) -> None: ...
    def act_on_requests(self) -> None: ...
    def carry_on(self) -> None: ...
    def failed(self, error: BaseException, signal: str | None = None) -> None: ...


class _Count:
    __slots__ = ("batches", "batches_in_step", "code", "nth_step", "stage", "step", "was_in_batch", "write")

    def __init__(self, stage: Stage, writer: Writer) -> None:
        self.stage = stage
        self.code = STAGES.index(stage)
        self.write = writer.steps[stage].append
        self.step = self.nth_step = self.batches = self.batches_in_step = 0
        self.was_in_batch = False


class Driver:
    """Bridges call this on the training thread, in the order: stage, epoch, batch, phases."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        writer: Writer,
        scheduler: Scheduler,
        control: Control,
        pulse: Pulse,
        clock: Callable[[], float],
    ) -> None:
        self.bridge: Bridge | None = None
        """The bridge that is driving now."""
        self.in_batch = False
        self._lifecycle = lifecycle
        self._writer = writer
        self._scheduler = scheduler
        self._control = control
        self._pulse = pulse.values
        self._clock = clock
        self._counts = {stage: _Count(stage, writer) for stage in STAGES}
        self._count = self._counts["train"]
        self._open_stages: list[Stage] = []
        self._thread = threading.get_ident()
        self._phase = _OTHER
        self._since = self._step_began = clock()
        self._spent = [0.0] * len(PHASES)
        self._flags = 0
        self._tick = 0
        self._judged_tick = -1
        self._has_begun = self._counts_as_boundary = False
        self._rss = 0
        self._ring: list[bytes] = [b""] * RING
        self._steps_done = 0
        self._on_batch: Callable[..., object] | None = None
        self._on_step: Callable[..., object] | None = None
        self._phase_watchers: tuple[Callable[[Phase], object], ...] = ()

    def attach(self, bridge: Bridge) -> None:
        """Take over from any other bridge. Call it before the framework installs its signal handlers."""
        self.detach()
        self.bridge = bridge
        self._thread = threading.get_ident()
        self._lifecycle.bridge_changed(bridge)

    def detach(self) -> None:
        if self.bridge:
            self.bridge.settle()
        while self._open_stages:
            self.end_stage()
        if self.bridge:
            self.bridge = None
            self._lifecycle.bridge_changed(None)

    def resume(self, step: int, batches: int | None = None) -> None:
        """Say that this many training steps were completed before, as a checkpoint has it."""
        count = self._counts["train"]
        count.step, count.nth_step, count.batches_in_step = step, 0, 0
        count.batches = step if batches is None else batches
        self._scheduler.rejudge()

    def carry_on(self) -> None:
        """After a stop, the script has chosen to go on. The run can then be stopped again."""
        self._lifecycle.carry_on()

    def start_stage(self, stage: Stage) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._writer.event("first_step")
            self._since = self._step_began = self._clock()
            self._spent = [0.0] * len(PHASES)
        self._count.was_in_batch = self.in_batch  # a plain loop may validate in the middle of a step
        self._open_stages.append(stage)
        self._switch()
        self._lifecycle.stage_started(stage, len(self._open_stages) == 1)
        self.start_epoch()

    def end_stage(self) -> None:
        """End the innermost stage."""
        self.mark("fkat")
        if len(self._open_stages) == 1:
            self._scheduler.close_all()
        self._scheduler.change_stage()
        self._lifecycle.stage_ended(self._open_stages[-1], len(self._open_stages) == 1)
        self._open_stages.pop()
        self._switch()
        if self._open_stages and self._count.was_in_batch:
            self.in_batch = True
            self._pulse[_pulse.STEP] += 1
        self.mark("other")

    def start_epoch(self) -> None:
        """What has happened since the last step is not the next one's doing."""
        self.mark("other")
        if not self._count.batches_in_step:
            self._record_between()
        self._flags |= steps.FIRST_OF_EPOCH

    def end_evaluation_pass(self) -> None:
        """Call before the ranks combine their results, as some may have had fewer batches than others."""
        if self._counts_as_boundary:
            self._control.position = (self._control.position >> _BATCH_BITS) + 1 << _BATCH_BITS
            if self._control.attention:
                self._lifecycle.act_on_requests()

    def begin_batch(self, certain: bool = True) -> None:
        """The next batch is about to be fetched. If there may be none, windows wait for `batch_arrived`."""
        self.in_batch = True
        self._pulse[_pulse.STEP] = self._count.step + 1
        self.mark("input")
        if certain and (self._tick >= self._scheduler.wake_tick or self._since >= self._scheduler.wake_time):
            self._open_windows("input")

    def batch_arrived(self, phase: Phase = "forward") -> None:
        if not self.in_batch:
            self.begin_batch()
        self.mark(phase)
        if self._tick >= self._scheduler.wake_tick or self._since >= self._scheduler.wake_time:
            self._open_windows(phase)

    def cancel_batch(self) -> None:
        """The data has run out."""
        self.in_batch = False
        self._pulse[_pulse.STEP] = self._count.step
        self.mark("other")

    def mark(self, phase: Phase) -> None:
        """From now on, time is counted as this phase."""
        now = self._clock()
        self._spent[self._phase] += now - self._since
        pulse = self._pulse
        pulse[_pulse.PHASE] = self._phase = _PHASE_INDEX[phase]
        pulse[_pulse.SINCE] = self._since = now
        for watcher in self._phase_watchers:
            watcher(phase)

    def end_batch(self, updated: bool = True, batch: Any = None, loss: Any = None) -> None:
        """`updated` is false while gradients accumulate."""
        self.mark("fkat")
        count, scheduler = self._count, self._scheduler
        if self._on_batch:
            self._on_batch(batch, loss)
        done = self._next_batch() if scheduler.recording else None
        if done:
            self._flags |= steps.PROFILED
        self.in_batch = False
        self._tick += 1
        count.batches += 1
        count.batches_in_step += 1
        record = self._record_step() if updated else None
        if done:
            scheduler.after_batch(done, self._next_batch())
        if record:
            if self._on_step:
                self._on_step(steps.to_step(record))
            control = self._control
            if not count.code:
                control.position = (control.position >> _BATCH_BITS + _PASS_BITS) + 1 << _BATCH_BITS + _PASS_BITS
            elif self._counts_as_boundary:
                control.position += 1
            if control.attention and (not count.code or self._counts_as_boundary):
                self._lifecycle.act_on_requests()
        self.mark("other")

    def fail(self, error: BaseException, signal: str | None = None) -> None:
        """The job has raised. `signal` names the signal that the exception stands for, if it does."""
        self._lifecycle.failed(error, signal)

    @property
    def stage(self) -> Stage | None:
        return next(reversed(self._open_stages), None)

    @property
    def phase(self) -> Phase:
        return PHASES[self._phase]

    def _record_step(self) -> bytes:
        count, spent = self._count, self._spent
        count.step += 1
        count.nth_step += 1
        record = _pack(
            count.step & 0xFFFFFFFF,
            steps.MARK,
            self._flags | count.code,
            count.batches_in_step if count.batches_in_step < 0xFFFF else 0xFFFF,
            time.time(),
            self._since - self._step_began,
            *spent,
            self._rss,
        )
        count.write(record)
        self._ring[self._steps_done % RING] = record
        self._pulse[_pulse.STEPS_DONE] = self._steps_done = self._steps_done + 1
        self._spent = [0.0] * len(spent)
        self._step_began = self._since
        self._flags = count.batches_in_step = 0
        return record

    def _record_between(self) -> None:
        seconds = self._since - self._step_began
        if self._has_begun and seconds > 1e-4:
            record = _pack(self._counts["train"].step, steps.MARK, 0, 0, time.time(), seconds, *self._spent, self._rss)
            self._writer.steps[layout.BETWEEN].append(record)
        self._spent = [0.0] * len(PHASES)
        self._step_began = self._since

    def _switch(self) -> None:
        self.mark("fkat")
        self._scheduler.change_stage()
        self._record_between()
        stage, self.in_batch, self._judged_tick = self.stage, False, -1
        self._count = self._counts[stage or "train"]
        self._pulse[_pulse.STAGE] = self._count.code if stage else -1
        self._pulse[_pulse.STEP] = self._count.step
        # A plain loop may validate on rank 0 alone, which must not make ranks count differently.
        in_step = self.bridge is not None and self.bridge.validates_in_step
        self._counts_as_boundary = in_step or not self._counts["train"].nth_step or stage != "validation"

    def _abandon(self) -> None:
        """After a crash: close the windows and forget the stages."""
        if threading.get_ident() == self._thread:  # a profiler that is stopped on another thread segfaults
            interrupted = self._next_batch() if self.in_batch else None
            self.mark("fkat")
            self._scheduler.close_all(interrupted)
            self._open_stages.clear()
            self._count.batches_in_step = 0
            self._switch()
            self.mark("other")

    def _next_batch(self) -> Batch:
        count = self._count
        return Batch(
            count.stage,
            count.step + 1,
            count.nth_step + 1,
            count.batches + 1,
            not count.batches_in_step,
            self._tick,
            self._steps_done,
            self._counts["train"].nth_step > 0,
            self._since,
            self._rss,
        )

    def _open_windows(self, then: Phase) -> None:
        if self._judged_tick != self._tick:
            self._judged_tick = self._tick
            self.mark("fkat")
            self._scheduler.before_batch(self._next_batch())
            self.mark(then)

    def _activity(self) -> Activity:
        seconds = self._clock() - self._step_began
        step = self._count.step + self.in_batch
        return Activity(self.stage, step, self.phase, seconds, self._thread, self._scheduler.recording)


class StepFeed:
    """The steps completed since it was last read, for use on any one thread."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._read = max(driver._steps_done - RING, 0)

    def read(self, limit: int = RING) -> list[Step]:
        """At most the newest `limit`, of all stages, oldest first."""
        return [steps.to_step(record) for record in self._records(limit)]

    def table(self) -> steps.StepTable:
        """The same as columns, which costs far less when steps are many."""
        return steps.StepTable(b"".join(self._records(RING)))

    def _records(self, limit: int) -> list[bytes]:
        end = self._driver._steps_done
        start, self._read = max(self._read, end - min(limit, RING - 64)), end
        return [self._driver._ring[index % RING] for index in range(start, end)]
