"""Makes the moves of `Stage` and `Step` (see `_states`), and tells the driver of each."""

from typing import Any, Literal

from fkat_loop._backwards import Backwards
from fkat_loop._discovery import ModelFinder
from fkat_loop._evaluation import Evaluation
from fkat_loop._held_out import HeldOutData
from fkat_loop._listener import UNKNOWN_LOSS
from fkat_loop._loaders import Loaders, Pass
from fkat_loop._losses.training import TrainingLosses
from fkat_loop._losses.validation import Data
from fkat_loop._optimizers import Optimizers
from fkat_loop._probes import probes
from fkat_loop._run_control import RunControl
from fkat_loop._states import (
    IN_VALIDATION,
    STAGE_AFTER,
    STEP_AFTER,
    TRAINED_ON,
    TRAINING_IS_OPEN,
    Stage,
    StageEvent,
    Step,
    StepEvent,
)
from fkat_loop._threads import TrainingThread
from fkat_loop._trials import TrialFinder

_SHORTEST_VALIDATION = 1e-4  # seconds. In less, no model has run between `eval()` and `train()`


class LoopMachine:
    """The stage and the step that the loop is in. Others read its attributes, and change them only by its methods."""

    def __init__(
        self,
        run: RunControl,
        thread: TrainingThread,
        loaders: Loaders,
        optimizers: Optimizers,
        backwards: Backwards,
        finder: ModelFinder,
        losses: TrainingLosses,
    ) -> None:
        self.stage = Stage.IDLE
        self.step = Step.EMPTY
        self.steps_done = 0
        self.sources: list[Pass] = []
        """Where the open batch came from: several passes, as with `zip`, or none."""
        self.has_trained = False
        """There has been a backward pass or an update. Until then, the training stage is a guess."""
        self.step_has_fetched = False
        self.losses = losses
        self.evaluation = Evaluation()
        self.trials = TrialFinder(run, optimizers)
        self._last_step_fetched = False
        self._batch: Any = None
        self._loss: Any = None
        self._run = run
        self._thread = thread
        self._loaders = loaders
        self._optimizers = optimizers
        self._backwards = backwards
        self._finder = finder
        self._held_out = HeldOutData()
        self._presumed_at: float | None = None
        self._presumed_from: int | None = None
        self._sites_of_validation: set[int | None] = set()

    # Stages

    def prepare_stage(self) -> None:
        if self._run.driver.stage is None:
            self._run.attach()  # the process may have learnt its rank since the run began
            self._finder.refresh(self._run.bridge, self.steps_done)

    def enter_training(self) -> None:
        if self.stage in IN_VALIDATION:
            self.leave_validation()
        if self.stage not in TRAINING_IS_OPEN:
            self.prepare_stage()
            self._notice_resume()
            self.stage = STAGE_AFTER[StageEvent.TRAIN][self.stage]
            self._run.driver.start_stage("train")

    def enter_validation(self) -> None:
        """Open the validation stage, or relabel an open `predict` stage as validation.

        Call it when a loader's batches are not trained on, or a loss has been computed in `eval` mode.
        """
        if self.stage not in IN_VALIDATION:
            self._open_evaluation("validation")
        elif self._run.driver.stage == "predict":
            self._sites_of_validation.add(self._presumed_from)
            self._run.driver.replace_stage("validation")

    def presume_evaluation(self, site: int) -> None:
        """Open a stage because the job has called `eval()` at this call site.

        That may as well be for rollouts or sampling, so the stage is `predict` unless a validation has followed this
        site before. With no loader, the whole stage is one batch.
        """
        if site in self._sites_of_validation:
            self._open_evaluation("validation")
        else:
            self._open_evaluation("predict")
            self._held_out.evaluation_begins(site)
        self._run.driver.batch_arrived()
        self._presumed_at = self._run.run.activity().seconds
        self._presumed_from = site
        self.evaluation.expect_losses(Data())

    def _open_evaluation(self, stage: Literal["validation", "predict"]) -> None:
        self.close_batch()
        self.prepare_stage()
        self.stage = STAGE_AFTER[StageEvent.VALIDATE][self.stage]
        self._run.driver.start_stage(stage)

    def leave_validation(self) -> None:
        """End the open validation or `predict` stage, if any, and report a validation's losses.

        Do not call this when the data runs out: the metrics are still to come, and perhaps the last batch.
        """
        if self.stage not in IN_VALIDATION:
            return
        has_same_data = self._held_out.evaluation_ends()
        if has_same_data or self.evaluation.has_losses:
            self.enter_validation()
        presumed_at = self._presumed_at
        self._presumed_at = None
        if presumed_at is not None and self._has_evaluated_nothing_since(presumed_at):
            self.drop_batch()
        if self._run.driver.in_batch:
            self._run.driver.end_batch(True, self._batch)
        self._clear_batch(StepEvent.END_BATCH)
        self.stage = STAGE_AFTER[StageEvent.END_VALIDATION][self.stage]
        self._loaders.doubtful = None
        self.evaluation.report_losses(self._run.run, self.losses.operation)
        self._run.driver.end_stage()

    def _has_evaluated_nothing_since(self, began: float) -> bool:
        if self.sources or self.evaluation.has_losses:
            return False
        return self._run.run.activity().seconds - began < _SHORTEST_VALIDATION

    def confirm_training(self, loss: Any = None) -> None:
        """Enter training and open a batch if need be, as a backward pass on `loss` or an update (None) has come.

        This corrects any earlier guess that the loop was doing something else.
        """
        run = self._run
        loaders = self._loaders
        if probes.wants_losses and (loaders.doubtful or self.stage is Stage.TRAINING):
            self.evaluation.forget_losses()
        if self._optimizers.new:
            self.review_trial()
        if loaders.doubtful:
            self._recount_as_training(loaders.doubtful)
        if not self.has_trained:
            self._notice_resume()
        if self.stage is not Stage.TRAINING:
            self.enter_training()
        if not run.driver.in_batch:
            run.driver.batch_arrived()
        for source in self.sources:
            if not source.trains:
                loaders.learn_training(source, is_first=not self.has_trained)
            source.unused = 0
            source.uncounted = 0
        if self._finder.is_stale and self.steps_done >= self._finder.next_search:
            run.driver.mark("fkat")
            self._finder.refresh(run.bridge, self.steps_done)
        self.has_trained = True
        if loss is not None:
            self.step = STEP_AFTER[StepEvent.BACKWARD][self.step]
            self._loss = None if loss is UNKNOWN_LOSS else loss

    def _recount_as_training(self, source: Pass) -> None:
        """Treat a loader's pass as training after all, since a backward pass has followed its batches."""
        source.mark_training()
        self._loaders.doubtful = None
        self.drop_batch()
        self._run.driver.start_epoch()
        self.step_has_fetched = True

    def _notice_resume(self) -> None:
        """Go on from the step count in an optimizer's state. Before the first update, only a loaded state has one."""
        if self.has_trained or self._run.run.step:
            return
        step = self._optimizers.steps_in_state()
        if step:
            self._run.driver.resume(step)

    def review_trial(self) -> None:
        """If the new optimizers begin a trial, training ends and starts again, as it does between two fits."""
        steps_done = self.steps_done + 1 if self.is_step_complete() else self.steps_done
        if not self.trials.review(steps_done):
            return
        run = self._run
        self.leave_validation()
        if self.step in TRAINED_ON:
            self.close_batch()
        run.run.trials.start()
        self.losses.names.start_again()
        run.bridge.model = None
        if self.stage is Stage.TRAINING and self.trials.may_restart_stage():
            self._thread.muted = True
            run.driver.end_stage()
            run.driver.mark("fkat")
            self._finder.refresh(run.bridge, self.steps_done)
            run.driver.start_stage("train")
            self._thread.muted = False

    def reset(self) -> None:
        """Forget the stage and the open batch. The run is no longer ours, so the driver is told nothing."""
        self.stage = STAGE_AFTER[StageEvent.RESET][self.stage]
        self.step_has_fetched = False
        self._loaders.doubtful = None
        self.evaluation.start_again()
        self._held_out.evaluation_ends()
        self._clear_batch(StepEvent.END_STEP)

    # A step's progress

    def add_batch(self, source: Pass, batch: Any, replace: bool = False) -> None:
        """Add a fetched batch to the open one. Plugins get the first loader's part, or this one with `replace`."""
        self.step = STEP_AFTER[StepEvent.FETCH][self.step]
        if replace or not self.sources:
            self._batch = batch
        if source not in self.sources:
            self.sources.append(source)
        if self.stage not in IN_VALIDATION:
            self.step_has_fetched = True
        if not source.trains:
            self._add_unproven_batch(source)
        self._run.driver.batch_arrived()

    def _add_unproven_batch(self, source: Pass) -> None:
        """Count a batch of a pass that has not been trained on, and listen for losses, which may be a validation's."""
        is_validating = self.stage in IN_VALIDATION
        if not is_validating:
            source.uncounted += 1
        source.data.batches += 1
        self.evaluation.expect_losses(source.data)
        if is_validating or (self.has_trained and not source.data.is_trained_on):
            probes.cover_loss_functions()

    def add_update(self) -> None:
        self.step = STEP_AFTER[StepEvent.UPDATE][self.step]

    def is_step_complete(self) -> bool:
        """Whether the step is over if the loop goes on to something else now."""
        if self.step is Step.HAS_LOSS:
            # With no optimizer, the loop has updated its weights by hand.
            return not self._optimizers.any_seen
        return self.step is Step.UPDATED

    def close_batch(self) -> None:
        """End the training batch if it was trained on, and otherwise drop it."""
        if self.is_step_complete():
            self.end_step()
        elif self.step is Step.HAS_LOSS:  # gradients accumulate
            self._run.driver.end_batch(False, self._batch, self._loss)
            self._clear_batch(StepEvent.END_BATCH)
        else:
            self.drop_batch()

    def drop_batch(self) -> None:
        if self._run.driver.in_batch:
            self._run.driver.cancel_batch()
        self._clear_batch(StepEvent.END_BATCH)

    def end_validation_batch(self) -> None:
        self._run.driver.end_batch(True, self._batch)
        self._clear_batch(StepEvent.END_BATCH)

    def end_step(self, expect_next: bool = False) -> None:
        """End the training step. With `expect_next`, a loop without a loader begins its next batch at once.

        Set that when the step ends with its own update, and not because something else began.
        """
        self._thread.muted = True
        try:
            self._run.driver.end_batch(True, self._batch, self._loss)
        finally:
            self._thread.muted = False
        self._clear_batch(StepEvent.END_STEP)
        self._optimizers.next_step()
        self._backwards.next_step()
        self._last_step_fetched = self.step_has_fetched
        self.step_has_fetched = False
        self.steps_done += 1
        if expect_next and not self._last_step_fetched:
            self.expect_batch()

    def expect_batch(self) -> None:
        """Begin the next training batch now if the last step used no loader, as no fetch will announce it."""
        if not self._last_step_fetched and self.stage in TRAINING_IS_OPEN:
            self._run.driver.batch_arrived()

    def _clear_batch(self, event: StepEvent) -> None:
        self.step = STEP_AFTER[event][self.step]
        self._batch = None
        self._loss = None
        self.sources = []
