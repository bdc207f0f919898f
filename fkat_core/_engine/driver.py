"""The step path: what a bridge calls as training goes on. Every step pays for what is here."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fkat_core._bridge import Bridge
from fkat_core._engine.marks import Marks
from fkat_core._engine.outcome import Outcome
from fkat_core._engine.progress import Interrupted, Progress
from fkat_core._engine.requests import Requests
from fkat_core._engine.scheduler import Scheduler
from fkat_core._engine.slot import Batch
from fkat_core._engine.stopwatch import Interlude, Stopwatch
from fkat_core._events import Crash, Phase, Stage
from fkat_core._plugins.manager import Plugins
from fkat_core._store import steps
from fkat_core._store.writer import Writer
from fkat_core._system.collector import collections_put_off
from fkat_core._system.shared_state import IDLE, STAGE, STEP, SharedState
from fkat_core._system.torch_library import warn_of_unsupported_torch

_NO_STAGE = -1  # as the watcher reads it


class Driver:
    """Follows training and times its steps.

    Bridges call it on the training thread, in the order: stage, epoch, batch, phases.
    """

    def __init__(
        self,
        progress: Progress,
        writer: Writer,
        shared: SharedState,
        plugins: Plugins,
        scheduler: Scheduler,
        requests: Requests,
        outcome: Outcome,
    ) -> None:
        self._progress = progress
        self._writer = writer
        self._shared = shared
        self._plugins = plugins
        self._scheduler = scheduler
        self._requests = requests
        self._outcome = outcome
        self._stopwatch = Stopwatch(progress, writer, shared)
        self._scheduled_batch: int | None = None  # the serial of the last batch that the scheduler was asked about
        self._all_ranks_run_stage = False

    @property
    def bridge(self) -> Bridge | None:
        """The bridge that is driving now."""
        return self._progress.bridge

    @property
    def in_batch(self) -> bool:
        """A batch has begun and not ended."""
        return self._progress.in_batch

    @property
    def between_epochs(self) -> bool:
        """A pass over the data has ended, or its first batch has yet to arrive."""
        return self._progress.between_epochs

    @property
    def epochs_ended(self) -> int:
        """How often the training data has run out in this process."""
        return self._progress.training.epochs_ended

    @property
    def batches_begun(self) -> int:
        """How many training batches have begun, counting on from a resumed checkpoint.

        A batch that is still being fetched is left out, as it may turn out not to exist.
        """
        progress = self._progress
        is_at_work = progress.in_batch and progress.stage == "train" and progress.phase != "input"
        return progress.training.batches + int(is_at_work)

    @property
    def batches_at_last_epoch_end(self) -> int:
        """How many training batches had been completed when the data last ran out, or when the run resumed."""
        return self._progress.training.batches_before_epoch

    @property
    def stage(self) -> Stage | None:
        """The innermost stage that is open."""
        return self._progress.stage

    @property
    def phase(self) -> Phase:
        """The phase that was marked last."""
        return self._progress.phase

    def keep_marks(self) -> Marks:
        """From now on, remember when each phase began. That costs a step about two microseconds."""
        if self._stopwatch.marks is None:
            self._stopwatch.marks = Marks(self._progress)
        return self._stopwatch.marks

    def attach(self, bridge: Bridge) -> None:
        """Take over from any other bridge."""
        self.detach()
        self._progress.bridge = bridge
        self._progress.thread = threading.get_ident()
        self._requests.driven_by(bridge)

    def detach(self) -> None:
        """End the open stages, and let go of the bridge."""
        if self.bridge:
            self.bridge.settle()
        while self._progress.open_stages:
            self.end_stage()
        self._progress.bridge = None

    def resume(self, step: int, batches: int | None = None) -> None:
        """Count on from a checkpoint that has completed `step` steps and `batches` batches (by default, as many)."""
        self._progress.training.resume_at(step, step if batches is None else batches)
        self._scheduler.rejudge()
        self._writer.event("resume", step=step)

    def carry_on(self) -> None:
        """Forget a stop, as the script has chosen to go on after it. The run can then be stopped again."""
        self._outcome.carry_on()

    def start_stage(self, stage: Stage) -> None:
        """Begin a stage, and its first epoch. It may lie inside another, as validation does in training."""
        progress = self._progress
        if not progress.has_begun:
            progress.has_begun = True
            self._writer.event("first_step")
            warn_of_unsupported_torch(self._writer.warn)
            self._stopwatch.start()
        if progress.open_stages:
            self._interrupt_stage()
        progress.open_stages.append(stage)
        self._shared.values[IDLE] = False
        self._enter_innermost_stage()
        self._outcome.stage_started(stage)
        with collections_put_off():
            self._plugins.call("on_stage_start", stage=stage)
        self.start_epoch()

    def end_stage(self) -> None:
        """End the innermost stage."""
        progress = self._progress
        is_outermost = len(progress.open_stages) == 1
        self.mark("fkat")
        if is_outermost:
            self._scheduler.close_all()
        self._scheduler.change_stage()
        self._plugins.call("on_stage_end", stage=progress.stage)
        if is_outermost:
            self._outcome.stages_ended()

        progress.open_stages.pop()
        self._enter_innermost_stage()
        if progress.open_stages and progress.count.interrupted:
            self._resume_stage(progress.count.interrupted)
        self.mark("other")

    def replace_stage(self, stage: Stage) -> None:
        """End the innermost stage and begin `stage`, when a bridge finds that it took one for the other.

        The open batch moves to the new stage, with its time so far.
        """
        self.mark("fkat")
        spent = self._stopwatch.set_step_aside()
        self.cancel_batch()
        self.end_stage()
        self.start_stage(stage)
        self._stopwatch.take_step_up(spent)
        self.batch_arrived()

    def start_epoch(self) -> None:
        """Begin a pass over the data. The time since the last step is not counted as the next one's."""
        count = self._progress.count
        self.mark("other")
        if not count.batches_in_step:
            self._stopwatch.record_time_between_steps()
        self._stopwatch.flags |= steps.FIRST_OF_EPOCH
        count.end_epoch()
        self._progress.between_epochs = True

    def end_evaluation_pass(self) -> None:
        """Let the ranks act on pending requests, such as a stop, at the end of a pass over evaluation data.

        Call it before the ranks combine their results, as some may have had fewer batches than others.
        """
        if self._all_ranks_run_stage:
            self._requests.agreement.advance_to_next_pass()
            self._act_on_requests()

    def begin_batch(self, certain: bool = True) -> None:
        """Say that the next batch is about to be fetched.

        Pass `certain=False` if the data may have run out. Windows then do not open until `batch_arrived`.
        """
        self._enter_batch()
        self.mark("input")
        if certain:
            self._open_due_windows(then="input")

    def batch_arrived(self, phase: Phase = "forward") -> None:
        """The wait for input is over, and this phase begins."""
        if not self._progress.in_batch:  # no wait was seen, so no time is booked as `input`
            self._enter_batch()
        self._progress.between_epochs = False
        self.mark(phase)
        self._open_due_windows(then=phase)

    def cancel_batch(self) -> None:
        """Take back `begin_batch` and end the epoch, as the data has run out."""
        progress = self._progress
        progress.in_batch = False
        progress.between_epochs = True
        progress.count.end_epoch()
        self._shared.values[STEP] = progress.count.step
        # With no trainer to end the stage, this may be the end of training, after which nothing is a hang.
        self._shared.values[IDLE] = getattr(self.bridge, "trainer", None) is None
        self.mark("other")

    def mark(self, phase: Phase) -> None:
        """From now on, time is counted as this phase."""
        self._stopwatch.switch_to(phase)
        if phase == "optimizer":
            self._plugins.on_update.call(self._stopwatch.since)
        if self._plugins.on_phase.all:
            self._plugins.on_phase.call(self._stopwatch.since, phase)

    def own_work(self) -> AbstractContextManager[None]:
        """Count the block's time as `fkat`, though it lies inside a phase of the job. `watch_phases` is not told."""
        return Interlude(self._stopwatch, self._progress.phase)

    def backdate(self, phase: Phase, seconds: float) -> None:
        """Like `mark`, for a phase that began so many seconds ago, though no earlier than the last mark."""
        self._stopwatch.backdate(phase, seconds)
        self.mark(phase)

    def end_batch(self, updated: bool = True, batch: Any = None, loss: Any = None) -> None:
        """End the batch and its step. While gradients accumulate, pass `updated=False` to keep the step open."""
        progress = self._progress
        self.mark("fkat")
        self._plugins.on_batch.call(self._stopwatch.since, batch, loss, updated)

        profiled_batch = self._current_batch() if progress.profiled else None
        if profiled_batch:
            self._stopwatch.flags |= steps.PROFILED
        progress.in_batch = False
        progress.batches_done += 1
        progress.count.complete_batch()
        record = self._stopwatch.record_step() if updated else None

        if profiled_batch:
            with collections_put_off():
                self._scheduler.after_batch(profiled_batch, following=self._current_batch())
        if record:
            self._after_step(record)
        self.mark("other")

    def framework_logged(self, values: Mapping[str, Any], is_routine: bool = False) -> None:
        """Pass on the values that the framework has logged, so that they are recorded.

        `is_routine` means that they come on every step. Those on a device are then read only now and then.
        """
        self._plugins.on_framework_log.call(self._stopwatch.since, values, is_routine)

    def fail(self, error: BaseException | Crash, signal: str | None = None) -> None:
        """Record that the job has failed with this exception or crash, and call `on_crash`.

        An exit that is no failure only closes the stages. If a signal caused the exception, `signal` is its name.
        """
        outcome = self._outcome
        if outcome.crash or outcome.closing:
            return
        crash = error if isinstance(error, Crash) else outcome.crash_from(error, signal)
        if crash is None:  # an exit that is no failure
            self.abandon()
            return
        outcome.record_crash(crash)
        self.abandon()
        self._requests.signals.disarm()
        self._plugins.call("on_crash", crash=outcome.crash)

    def abandon(self) -> None:
        """Close the windows and forget the open stages, with no `on_stage_end`. `fail` calls this.

        It does nothing unless it is called on the training thread.
        """
        progress = self._progress
        if threading.get_ident() != progress.thread:
            return  # a profiler that is stopped on another thread segfaults
        interrupted = self._current_batch() if progress.in_batch else None
        self.mark("fkat")
        self._scheduler.close_all(interrupted)
        progress.open_stages.clear()
        progress.count.batches_in_step = 0
        self._enter_innermost_stage()
        self.mark("other")

    # Stages

    def _enter_innermost_stage(self) -> None:
        """Switch to the counters of the stage that is now innermost, after one has begun or ended."""
        progress = self._progress
        self.mark("fkat")
        self._scheduler.change_stage()
        self._stopwatch.record_time_between_steps()

        stage = progress.stage
        progress.in_batch = False
        progress.count = progress.counts[stage or "train"]
        self._scheduled_batch = None
        self._shared.values[STAGE] = progress.count.code if stage else _NO_STAGE
        self._shared.values[STEP] = progress.count.step

        # A plain loop may validate on rank 0 alone, which must not make ranks count differently.
        bridge = progress.bridge or Bridge
        is_for_all = bridge.validates_in_step or stage not in bridge.stages_of_one_rank
        has_trained = progress.training.nth_step > 0
        self._all_ranks_run_stage = is_for_all or not has_trained

    def _interrupt_stage(self) -> None:
        progress = self._progress
        spent = None
        if progress.in_batch or progress.count.batches_in_step:
            self.mark("fkat")
            spent = self._stopwatch.set_step_aside()
        progress.count.interrupted = Interrupted(
            in_batch=progress.in_batch,
            between_epochs=progress.between_epochs,
            spent=spent,
            flags=self._stopwatch.flags,
        )

    def _resume_stage(self, interrupted: Interrupted) -> None:
        self._progress.between_epochs = interrupted.between_epochs
        self._stopwatch.flags = interrupted.flags
        if interrupted.spent:
            self._stopwatch.take_step_up(interrupted.spent)
        if interrupted.in_batch:
            self._enter_batch()

    # Batches and steps

    def _enter_batch(self) -> None:
        self._progress.in_batch = True
        self._shared.values[STEP] = self._progress.count.step + 1
        self._shared.values[IDLE] = False

    def _current_batch(self) -> Batch:
        """The batch in progress or, between two, the next one."""
        count = self._progress.count
        return Batch(
            stage=count.stage,
            step=count.step + 1,
            nth_step=count.nth_step + 1,
            batch=count.batches + 1,
            starts_step=count.batches_in_step == 0,
            serial=self._progress.batches_done,
            now=self._stopwatch.since,
        )

    def _open_due_windows(self, then: Phase) -> None:
        serial = self._progress.batches_done
        if serial == self._scheduled_batch or not self._scheduler.is_due(serial, self._stopwatch.since):
            return
        self._scheduled_batch = serial
        self.mark("fkat")
        with collections_put_off():
            self._scheduler.before_batch(self._current_batch())
        self.mark(then)

    def _after_step(self, record: bytes) -> None:
        if self._plugins.on_step.all:
            self._plugins.on_step.call(self._stopwatch.since, steps.to_step(record))
        if self._progress.count.is_training:
            self._requests.agreement.advance_to_next_step()
            self._act_on_requests()
        elif self._all_ranks_run_stage:
            self._requests.agreement.advance_to_next_batch()
            self._act_on_requests()

    def _act_on_requests(self) -> None:
        """Act on pending requests. Call it only where every rank passes, so that all act after the same step."""
        if not self._requests.agreement.attention:
            return
        self.mark("wait")
        stop = self._requests.act()
        self.mark("fkat")
        if stop:
            self._outcome.obey(stop)
