"""Translates one call of `train`, `evaluate` or `predict` into calls on the run's driver."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from transformers import TrainerCallback

import fkat_core
from fkat_core import Driver, Phase, Run, SettingsError, Stage
from fkat_core.toolkit import Result, wrap
from fkat_torch.loaders import number_of_batches
from fkat_transformers._bridge import EvaluationStopped, TrainerBridge

Method = TypeVar("Method", bound=Callable[..., Any])


def _guarded(method: Method) -> Method:
    """Wrap a method so that it runs only while our bridge is attached. An error warns once and ends the recording."""

    @functools.wraps(method)
    def guarded(self: "Recording", *args: Any, **kwargs: Any) -> Any:
        if self._run is None or self._driver.bridge is not self._bridge:
            return None
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            fkat_core.bridge_failed("transformers", error)
            self._run = None
            with contextlib.suppress(Exception):
                self._driver.detach()
            return None

    return cast(Method, guarded)


def _end_stopped_evaluation(_: object, outcome: object) -> Result | None:
    return Result(None, handles_error=True) if type(outcome) is EvaluationStopped else None


class Recording(TrainerCallback):  # type: ignore[misc]
    """Drives the run during one outermost call of a Trainer, as a callback and through wrappers of its methods."""

    _bridge: TrainerBridge
    _driver: Driver

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._run: Run | None = None
        self._undo = contextlib.ExitStack()
        self._batch = None
        self._loss = None
        self._interrupted = (None, None)  # the training batch and its loss, while a callback evaluates
        self._batches_left = -1  # of an evaluation, or negative if that is not known
        self._first_step: int | None = None

    def open(self, is_training: bool) -> None:
        """Join the run and the Trainer, if the script has opted in."""
        trainer = self._trainer
        run = fkat_core.current_run()
        asked = [
            callback.fkat_settings
            for callback in trainer.callback_handler.callbacks
            if hasattr(callback, "fkat_settings")
        ]
        if not (asked or run or fkat_core.opted_in()):
            return
        if run and run.driver.in_batch and run.bridge.name != "loop":
            return  # this call is part of another driver's step
        if run and run.stage and run.bridge.trainer is not None:
            return  # or of another trainer's stage, as when a callback fits a probe
        try:
            self._bridge = TrainerBridge(trainer, is_training)
            self._run = fkat_core.script_run(self._bridge, asked[0] if asked else None)
            self._driver = self._run.driver
        except SettingsError:
            raise
        except Exception as error:
            fkat_core.bridge_failed("transformers", error)
        self._join_trainer()

    @_guarded
    def _join_trainer(self) -> None:
        """Wrap the instance's methods, so that overrides are timed too. Methods that a version lacks are skipped."""
        trainer = self._trainer
        handler = self._trainer.callback_handler
        handler.callbacks.append(self)  # last, so that we see what the others have decided
        self._undo.callback(self._leave_callbacks, handler)
        self._surround(trainer, "get_batch_samples", self._fetch_began, self._fetch_ended)
        self._surround(trainer, "training_step", self._batch_began, self._batch_computed)
        self._surround(trainer, "prediction_step", self._batch_began, None)
        self._surround(trainer.accelerator, "backward", self._backward_began, None)
        self._surround(trainer, "_save_checkpoint", self._save_began, self._save_ended)
        if hasattr(trainer, "_maybe_log_save_evaluate"):
            wrapper = wrap(trainer, "_maybe_log_save_evaluate", after=_end_stopped_evaluation)
            self._undo.enter_context(wrapper)

    def _leave_callbacks(self, handler: Any) -> None:
        if self in handler.callbacks:
            handler.callbacks.remove(self)

    def _surround(
        self,
        owner: Any,
        name: str,
        before: Callable[..., Any],
        after: Callable[[Any, Any], None] | None,
    ) -> None:
        """Wrap a method, if it exists. Unless it raises, `after` gets what `before` returned and the result."""

        def begin(args: Any, kwargs: Any) -> list[Any]:
            return [before(args, kwargs)]

        def end(begun: list[Any], outcome: Any) -> None:
            if after and not issubclass(type(outcome), BaseException):
                after(begun[0], outcome)

        if hasattr(owner, name):
            self._undo.enter_context(wrap(owner, name, begin, end if after else None))

    @_guarded
    def raised(self, error: BaseException, is_outermost: bool) -> None:
        if isinstance(error, EvaluationStopped):
            self._end_evaluation()
        elif is_outermost:
            self._driver.fail(error)

    def close(self) -> None:
        self._undo.close()
        self._detach()

    @_guarded
    def _detach(self) -> None:
        self._driver.detach()

    def exit_if_terminated(self) -> None:
        """Exit if a stop with an exit code is pending, as SIGTERM may come too late for ranks to agree on a step."""
        run = self._run
        if run and run.should_stop and run.stop_request and run.stop_request.exit_code:
            raise SystemExit(run.stop_request.exit_code)

    def _start_stage(self, stage: Stage) -> None:
        assert self._run
        if self._driver.stage is None and self._run.should_stop:
            self._driver.carry_on()
        self._bridge.model = self._trainer.model  # `model_init` may have replaced it
        self._driver.start_stage(stage)

    # Training

    @_guarded
    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        assert self._run
        if self._run.should_stop and not state.global_step:
            self._run.warn("the run was stopped, so the script ends before it trains again.")
            raise SystemExit(0)
        if self._first_step is not None:  # `auto_find_batch_size` is trying again
            self._driver.cancel_batch()
            self._end_stages()
            self._driver.resume(self._first_step)
        elif state.global_step or not self._run.step:
            batches = state.global_step * args.gradient_accumulation_steps
            self._driver.resume(state.global_step, batches)
        self._first_step = self._run.step
        self._start_stage("train")

    @_guarded
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._driver.start_epoch()

    @_guarded
    def _fetch_began(self, args: Any, kwargs: Any) -> None:
        self._driver.begin_batch()

    @_guarded
    def _fetch_ended(self, token: None, samples: Any) -> None:
        if not samples[0]:
            self._driver.cancel_batch()

    @_guarded
    def _batch_began(self, args: Any, kwargs: Any) -> None:
        if self._driver.stage:
            self._batch = args[1] if len(args) > 1 else kwargs.get("inputs")
            self._driver.batch_arrived()

    @_guarded
    def _backward_began(self, args: Any, kwargs: Any) -> None:
        self._driver.mark("backward")

    @_guarded
    def _batch_computed(self, token: None, loss: Any) -> None:
        self._loss = loss
        # Gradients are clipped before any callback says that the update has begun.
        self._driver.mark("optimizer" if self._trainer.accelerator.sync_gradients else "other")

    @_guarded
    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._end_batch(updated=False)

    @_guarded
    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end_batch(updated=True)

    def _end_batch(self, updated: bool) -> None:
        batch = self._batch
        loss = self._loss
        self._batch = None
        self._loss = None
        self._driver.end_batch(updated, batch, loss)

    @_guarded
    def on_log(self, *_: Any, logs: dict[str, Any] | None = None, **__: Any) -> None:
        self._driver.framework_logged(logs or {})

    @_guarded
    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._bridge.keep_halted()

    @_guarded
    def _save_began(self, args: Any, kwargs: Any) -> Phase:
        before = self._driver.phase
        self._driver.mark("checkpoint")
        return before

    @_guarded
    def _save_ended(self, before: Phase, result: None) -> None:
        self._driver.mark(before)

    @_guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end_stages()

    def _end_stages(self) -> None:
        self._bridge.is_evaluating = False
        while self._driver.stage:
            self._driver.end_stage()

    # Evaluation and prediction

    @_guarded
    def entered(self, method: str, args: Any, kwargs: Any) -> bool:
        """Handle the start of a Trainer's method, and return whether that has opened a stage.

        Subclasses may call `evaluation_loop` without `evaluate`, so either can open one.
        """
        opens_stage = method != "train" and not self._bridge.is_evaluating
        if opens_stage:
            description = args[1] if len(args) > 1 else kwargs.get("description")
            self._bridge.is_evaluating = True
            self._bridge.results = None
            self._interrupted = (self._batch, self._loss)
            self._loss = None
            is_prediction = method == "predict" or description == "Prediction"
            self._start_stage("predict" if is_prediction else "validation")
        if method == "evaluation_loop":
            length = number_of_batches(args[0] if args else kwargs.get("dataloader"))
            self._batches_left = -1 if length is None else length
            self._expect_evaluation_batch()
        return opens_stage

    def _expect_evaluation_batch(self) -> None:
        if self._batches_left:
            self._driver.begin_batch(certain=self._batches_left > 0)

    @_guarded
    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._bridge.is_evaluating:
            self._end_batch(updated=True)
            self._batches_left -= 1
            self._expect_evaluation_batch()

    @_guarded
    def left(self, method: str, has_opened_stage: bool, result: Any) -> None:
        if method == "evaluation_loop":
            self._driver.cancel_batch()
        if has_opened_stage:
            metrics = getattr(result, "metrics", result)
            self._bridge.results = dict(metrics) if isinstance(metrics, dict) else None
            self._end_evaluation()

    def _end_evaluation(self) -> None:
        if self._bridge.is_evaluating:
            self._bridge.is_evaluating = False
            self._driver.cancel_batch()
            self._driver.end_stage()
            self._batch, self._loss = self._interrupted
            self._interrupted = (None, None)
