"""Translates Lightning's hooks into calls on the run's driver."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import fkat_core
from fkat_core import Driver, Phase, Place, Run, SettingsError, Stage
from fkat_core.toolkit import patch
from fkat_lightning._bridge import LightningBridge
from fkat_lightning._joins import join
from fkat_lightning._logged import Logged
from fkat_lightning._packages import PACKAGES, Callback, callback_classes

Hook = TypeVar("Hook", bound=Callable[..., None])


def _guarded(hook: Hook) -> Hook:
    """Wrap a hook so that our error, as with a changed Lightning, ends the recording and not the job."""

    @functools.wraps(hook)
    def guarded(self: "FkatCallback", *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except SettingsError:
            raise
        except Exception as error:
            self._stand_down(error)

    return cast(Hook, guarded)


class FkatCallback(Callback):
    """Records the Trainer's work in the script's run.

    It takes the settings that `fkat_core.Run` takes: `FkatCallback(plugins="memray", memray={"schedule": ...})`.
    For LightningCLI, which needs named arguments, the plugins' tables can also go under `options`.
    """

    def __init__(
        self,
        plugins: str | list[str] | None = None,
        dir: str | None = None,
        run_id: str | None = None,
        config: str | None = None,
        options: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        # The script may have imported the other package since, and Lightning 2.4 refuses a foreign callback.
        Callback.__bases__ = callback_classes()
        named = {"plugins": plugins, "dir": dir, "run_id": run_id, "config": config}
        self._settings = {**named, **(options or {}), **settings}
        self._is_automatic = False
        self._proposed_id = fkat_core.script_id()  # now, so that spawned ranks inherit it
        self._forget()

    def _forget(self) -> None:
        self._run: Run | None = None
        self._bridge: LightningBridge | None = None
        self._driver: Driver | None = None  # set while a stage is open, so not in the sanity check
        self._mark: Callable[[Phase], None] = _ignore
        self._undo = contextlib.ExitStack()
        self._logged = Logged(None)
        self._is_manual = False
        self._has_updated = False
        # This is followed only under a strategy that accumulates gradients itself.
        self._global_step: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_settings", "_is_automatic", "_proposed_id")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @functools.cached_property
    def state_key(self) -> str:
        # The other Lightning package takes us for stateful, and refuses two with one key. Nothing is saved.
        return f"FkatCallback-{id(self)}"

    @_guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self is not _keep_one_of_ours(trainer):
            return
        self._release()
        if _is_inside_another_trainers_stage(trainer):
            return
        self._bridge = LightningBridge(trainer, pl_module)
        place = Place(trainer.global_rank, trainer.local_rank, trainer.world_size)
        self._run = fkat_core.script_run(self._bridge, self._settings, place, self._proposed_id)

    @_guarded
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run = self._run
        bridge = self._bridge
        self._release()
        if run and bridge:
            run.driver.detach()
            if run.should_stop and run.stop_request and run.stop_request.exit_code:
                raise SystemExit(bridge.exit_code(run.stop_request))

    @_guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        run = self._run
        self._release()
        if run:
            is_sigterm = type(exception).__name__ == "SIGTERMException"
            run.driver.fail(exception, "SIGTERM" if is_sigterm else None)
            run.driver.detach()

    def _release(self) -> None:
        self._undo.close()
        if self._bridge:
            self._bridge.restore()
        self._forget()

    def _stand_down(self, error: Exception) -> None:
        """Report an error of ours, and stop recording. The job goes on."""
        fkat_core.bridge_failed("lightning", error)
        run = self._run
        with contextlib.suppress(Exception):
            self._release()
            if run:
                run.driver.detach()
        self._forget()

    # Training

    @_guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (self._run and self._bridge):
            return
        driver = self._run.driver
        if self._run.should_stop and trainer.ckpt_path is None:
            self._run.warn("the run was stopped, so the script ends before its next fit.")
            raise SystemExit(0)
        if trainer.ckpt_path is not None or not self._run.step:
            driver.resume(*self._bridge.completed())
        self._start_stage("train")
        fit_loop = trainer.fit_loop
        self._time_fetches(fit_loop.epoch_loop, "_on_before_fetch", "_on_after_fetch", fit_loop)
        self._is_manual = not pl_module.automatic_optimization
        if self._is_manual:
            self._follow_manual_optimization(trainer, driver)
        elif trainer.strategy.handles_gradient_accumulation:
            self._global_step = trainer.global_step
        if type(self) is FkatCallback:
            self._spare_hooks(trainer, driver)

    def _spare_hooks(self, trainer: Any, driver: Driver) -> None:
        """Set our hooks to None, which Lightning skips, where they do nothing or a cheaper `join` can stand in."""
        precision = trainer.precision_plugin
        spared = ["on_before_zero_grad"]
        joins: dict[str, tuple[Any, str, Callable[[], None]]] = {}
        if not self._is_manual:
            spared.append("on_after_backward")
            progress = getattr(trainer.fit_loop.epoch_loop, "batch_progress", None)
            joins["on_train_batch_start"] = progress, "increment_ready", self._batch_is_ready
        # Another package's precision plugin may call the hooks from elsewhere.
        if not self._is_manual and type(precision).__module__.startswith(PACKAGES):
            backward_begins = functools.partial(driver.mark, "backward")
            joins["on_before_backward"] = precision, "pre_backward", backward_begins
            joins["on_before_optimizer_step"] = precision, "_after_closure", self._update_begins
        for hook, (owner, name, ours) in joins.items():
            if hasattr(owner, name):
                self._undo.enter_context(join(owner, name, ours))
                spared.append(hook)
        for hook in spared:
            self._undo.enter_context(patch(self, hook, None))

    @_guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._driver:
            self._driver.start_epoch()

    def on_train_batch_start(
        self,
        trainer: Any,
        pl_module: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._batch_is_ready()

    def _batch_is_ready(self) -> None:
        if self._driver:
            if self._logged.latest:
                self._logged.pass_on(self._driver, is_routine=not self._driver.between_epochs)
            self._driver.batch_arrived()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._mark("backward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._is_manual:
            self._mark("forward")

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._update_begins()

    def _update_begins(self) -> None:
        self._has_updated = True
        self._mark("optimizer")

    def on_train_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if not self._driver:
            return
        updated = self._has_updated or (self._is_manual and not trainer.optimizers)
        self._has_updated = False
        if self._global_step is not None:  # such a strategy is asked to update after every batch
            updated = trainer.global_step > self._global_step
            self._global_step = trainer.global_step
        try:  # the decorator would cost every step a call
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            if self._bridge and trainer.accumulate_grad_batches > 1:
                self._bridge.loss_of_step.add(loss)
            self._driver.end_batch(updated, batch, loss)
        except Exception as error:
            self._stand_down(error)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._driver:
            self._driver.cancel_batch()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run:
            # No hook follows the write, so this phase lasts until the next batch.
            self._run.driver.mark("checkpoint")

    @_guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage()

    def _follow_manual_optimization(self, trainer: Any, driver: Driver) -> None:
        """Notice updates under manual optimization, and keep our marks out of compiled code.

        Our hooks then run inside `training_step`, which may be compiled and may step bare optimizers.
        """
        if "torch._dynamo" in sys.modules:
            self._mark = sys.modules["torch"].compiler.disable(driver.mark)

        def after_update(*_: object) -> None:
            self._has_updated = True
            self._mark("forward")

        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._undo.callback(optimizer.register_step_post_hook(after_update).remove)

    # Validation, testing and prediction

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._start_evaluation("validation", trainer)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_evaluation("test", trainer)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_evaluation("predict", trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._driver:
            self._driver.batch_arrived()

    @_guarded
    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._driver:
            self._driver.end_batch(True, batch)

    @_guarded
    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._driver:
            self._driver.cancel_batch()
            self._driver.end_evaluation_pass()

    @_guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_stage()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    on_predict_batch_start = on_validation_batch_start
    on_predict_batch_end = on_validation_batch_end
    on_predict_epoch_end = on_validation_epoch_end
    on_predict_end = on_validation_end

    @_guarded
    def _start_evaluation(self, stage: Stage, trainer: Any) -> None:
        self._start_stage(stage)
        is_fitting = trainer.state.fn == "fit"
        loop = trainer.fit_loop.epoch_loop.val_loop if is_fitting else trainer._active_loop
        # The loop makes a new fetcher for each pass, so there is nothing to undo.
        fetcher = getattr(loop, "_data_fetcher", None)
        self._time_fetches(fetcher, "_start_profiler", "_stop_profiler", loop, undo=False)

    def _start_stage(self, stage: Stage) -> None:
        if not self._run:
            return
        if self._driver is None:
            if self._run.should_stop:
                self._run.driver.carry_on()
            self._driver = self._run.driver
            self._mark = self._driver.mark
            self._logged = Logged(self._run.bridge.trainer)
        self._logged.pass_on(self._driver)
        self._driver.start_stage(stage)

    def _end_stage(self) -> None:
        if self._driver:
            self._logged.pass_on(self._driver)
            self._driver.end_stage()
            if self._driver.stage is None:
                self._driver = None
                self._mark = _ignore

    def _time_fetches(
        self,
        owner: Any,
        before: str,
        after: str,
        loop: Any,
        undo: bool = True,
    ) -> None:
        """Time fetches by wrapping the methods that Lightning's profiler uses. Without them, the wait is "other"."""
        driver = self._driver
        if driver is None or not (hasattr(owner, before) and hasattr(owner, after)):
            return
        joins: dict[str, Callable[[], None]] = {before: driver.begin_batch}
        fetcher = getattr(loop, "_data_fetcher", None)
        if "DataLoaderIter" in type(fetcher).__name__:  # the step itself fetches
            joins[after] = driver.batch_arrived
        for name, ours in joins.items():
            restore = join(owner, name, ours)
            if undo:
                self._undo.enter_context(restore)


def _is_inside_another_trainers_stage(trainer: Any) -> bool:
    """Whether another Trainer is at work, as when its callback fits a probe. This one's time is then part of that."""
    run = fkat_core.current_run()
    if run is None or run.stage is None:
        return False
    return run.bridge.trainer is not None and run.bridge.trainer is not trainer


def _keep_one_of_ours(trainer: Any) -> FkatCallback | None:
    """Leave the Trainer one FkatCallback, and return it. The script's own wins over the automatic one."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, FkatCallback)]
    chosen = min(ours, key=lambda callback: callback._is_automatic, default=None)
    if len(ours) > 1:
        kept = []  # a new list, as Lightning is going through the old one
        for callback in trainer.callbacks:
            if callback is chosen or not isinstance(callback, FkatCallback):
                kept.append(callback)
        trainer.callbacks = kept
        while trainer.callbacks.count(chosen) > 1:
            trainer.callbacks.remove(chosen)
    return chosen


def _ignore(*_: object) -> None:
    pass
