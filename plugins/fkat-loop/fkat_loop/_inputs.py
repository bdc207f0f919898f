"""Decides from a loop's loaders and its model's mode which stage it is in, and where its epochs and batches begin."""

import torch

from fkat_loop._backwards import Backwards
from fkat_loop._call_sites import call_site
from fkat_loop._loaders import Loaders, Pass, Purpose
from fkat_loop._machine import LoopMachine
from fkat_loop._probes import probes
from fkat_loop._run_control import RunControl
from fkat_loop._states import IN_VALIDATION, TRAINED_ON, Stage, Step
from fkat_torch import models


class Inputs:
    """Moves the machine on when a loader is read, or the model changes its mode."""

    def __init__(
        self,
        machine: LoopMachine,
        run: RunControl,
        loaders: Loaders,
        backwards: Backwards,
    ) -> None:
        self.trains_in_train_mode = False
        """The model was in `train` mode at the last backward pass. If not, `eval` is no sign of validation."""
        self._has_just_called_eval = False
        self._evaluates_this_batch = False
        self._machine = machine
        self._run = run
        self._loaders = loaders
        self._backwards = backwards

    def begin_pass(self, source: Pass) -> bool:
        """Enter the stage of a new pass, and start an epoch if it begins one. Return False if it has no stage."""
        machine = self._machine
        if not self._enter_stage(source):
            return False
        if machine.stage not in IN_VALIDATION:
            has_fetched = machine.has_trained and machine.step is Step.FETCHED
            is_zipped = has_fetched and not machine.sources[0].is_over
            if not is_zipped:
                machine.close_batch()
            if not self._run.driver.in_batch:
                self._run.driver.start_epoch()
        return True

    def begin_fetch(self, source: Pass) -> bool:
        """End the last batch, unless this fetch adds to it, and begin the next. False if it belongs to no stage."""
        machine = self._machine
        is_settled = source.trains and machine.stage is Stage.TRAINING  # as on nearly every step
        if not (is_settled or self._enter_stage(source)):
            return False
        driver = self._run.driver
        if machine.stage in IN_VALIDATION:
            if source in machine.sources:
                machine.end_validation_batch()
        elif machine.step in TRAINED_ON:
            machine.close_batch()
        self._backwards.just_ended = False
        self._has_just_called_eval = False
        self._evaluates_this_batch = False
        driver.begin_batch(source.fetched != source.loader.length)
        return True

    def end_pass(self, source: Pass) -> None:
        """The data has run out."""
        machine = self._machine
        source.loader.length = source.fetched
        source.is_over = True
        self._evaluates_this_batch = False
        if source.is_ahead and machine.stage not in IN_VALIDATION:
            batch = source.held
            source.held = None
            source.is_ahead = False
            machine.add_batch(source, batch, replace=True)
            return
        machine.drop_batch()
        was_never_trained_on = not source.trains and source.loader.purpose is Purpose.UNKNOWN
        if machine.has_trained and source.uncounted and was_never_trained_on:
            self._recount_as_validation(source)
        self._loaders.doubtful = None

    def follow_mode(self, is_training: bool) -> None:
        """`model.eval()` between two steps begins an evaluation, and `model.train()` ends it.

        An evaluator may also switch to and fro for each of its loader's batches.
        """
        machine = self._machine
        if is_training:
            if machine.stage in IN_VALIDATION and not self._evaluates_this_batch:
                machine.leave_validation()
                machine.expect_batch()
            return
        probes.cover_loss_functions()
        if machine.step is Step.FETCHED:
            self._evaluates_this_batch = True
            for source in machine.sources:
                source.is_evaluated = True
            return
        self._has_just_called_eval = True
        if machine.stage in IN_VALIDATION:
            return
        if machine.step is Step.EMPTY or machine.is_step_complete():
            machine.presume_evaluation(call_site())

    def _enter_stage(self, source: Pass) -> bool:
        """Enter the stage that a pass belongs to. False for none, as with statistics taken before training."""
        machine = self._machine
        source.follows_eval |= self._has_just_called_eval
        if source.trains:
            machine.enter_training()
        elif not machine.has_trained:
            return self._guess_first_stage(source)
        elif not torch.is_grad_enabled() or self._is_read_in_eval_mode(source):
            self._validate_on(source)
        elif self._loaders.looks_like_validation(source):
            self._recount_as_validation(source)
        else:
            machine.enter_training()
        return True

    def _is_read_in_eval_mode(self, source: Pass) -> bool:
        """Whether the model is in `eval` mode, and the pass either followed `eval()` or is overdue for a backward pass.

        The mode alone is not enough: some trainers go back to `train` only once they have an epoch's first batch.
        """
        if not (self.trains_in_train_mode and _is_in_eval_mode(self._run.bridge.model)):
            return False
        return source.follows_eval or self._loaders.is_overdue(source)

    def _guess_first_stage(self, source: Pass) -> bool:
        machine = self._machine
        self._loaders.doubtful = None
        if not torch.is_grad_enabled():
            machine.prepare_stage()  # which finds the model
            if not _is_in_eval_mode(self._run.bridge.model):
                return False
            machine.enter_validation()
        elif self._loaders.is_overdue(source):
            machine.drop_batch()
            self._loaders.doubtful = source
            return False
        else:
            machine.enter_training()
        return True

    def _recount_as_validation(self, source: Pass) -> None:
        """Treat this pass as a validation, since no backward pass has followed its batches."""
        self._validate_on(source)
        self._loaders.doubtful = source
        if source.loader.purpose is Purpose.UNKNOWN:
            source.loader.purpose = Purpose.VALIDATION

    def _validate_on(self, source: Pass) -> None:
        """Enter validation, and count the batches that came before any sign of what they were for."""
        self._machine.enter_validation()
        for _ in range(source.uncounted):
            self._run.driver.batch_arrived()
            self._run.driver.end_batch()
        source.uncounted = 0


def _is_in_eval_mode(model: object) -> bool:
    return model is not None and not models.is_training(model)
