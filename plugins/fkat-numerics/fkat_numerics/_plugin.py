"""The options and hooks."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from fkat_core import (
    Crash,
    Explanation,
    Finding,
    ProcessRecord,
    Run,
    Stage,
    Window,
    hookimpl,
    hookspec,
    option,
)
from fkat_numerics._kinds import EXPLANATIONS

if TYPE_CHECKING:
    from fkat_numerics._monitor import Monitor
    from fkat_torch.samples import Feed

_MOST_RANKS_TO_READ = 128  # several may ask at once, which a large job's filesystem should be spared


class Hooks:
    """The hook that this plugin offers to others."""

    @hookspec(firstresult=True)
    def explain_non_finite_loss(self, finding: Finding) -> Finding | bool | None:
        """If the finding's cause is known by now, return one to report in its place, or True if you have done so."""


class Numerics:
    """Finds a loss that jumps or diverges, and the first NaN or infinity: its step, rank, samples and modules."""

    default_schedule = "never"
    exclusive = ()

    @attrs.frozen
    class Options:
        """What a user can set, as with FKAT_NUMERICS_BUDGET."""

        budget: float = option(0.003, "The share of a batch's time that reading the model may take", minimum=0)
        trace_recurring: bool = option(True, "Ask for a window when a fault that the weights survive comes back")
        keep_batch: bool = option(False, "Save the tensors of a batch that is not finite or makes the loss jump")

        def __attrs_post_init__(self) -> None:
            if self.budget > 1:
                raise ValueError("budget is a share of a batch's time, so 0.01 means 1%")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._monitor: Monitor | None = None
        self._feed: Feed | None = None
        self._undo = contextlib.ExitStack()
        self._is_training = False
        self._stop_reading: Callable[[], None] | None = None  # set while batches are training batches
        self._inner_stages = 0  # such as a validation in the middle of training
        self._trial = 0

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks

    @hookimpl
    def on_start(self, run: Run) -> None:
        if hasattr(sys.modules.get("torch"), "compile"):  # a trainer starts its loaders before its first stage
            self._follow_loaders(run)

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if self._is_training:
            self._inner_stages += 1
            self._pause()
        elif stage == "train" and "torch" in sys.modules:
            self._start(run)

    @hookimpl
    def on_non_finite_loss(self) -> None:
        if self._monitor:
            self._monitor.watch.is_alert = True

    @hookimpl
    def on_schedule_fire(self, window: Window) -> contextlib.AbstractContextManager[None] | None:
        if self._monitor is None or self._stop_reading is None or self._monitor.is_over:
            return None
        return self._monitor.tracing(window)

    @hookimpl
    def on_stage_end(self, run: Run) -> None:
        if not self._inner_stages:
            self._stop(wait=True)
        elif self._monitor:
            self._inner_stages -= 1
            if not self._inner_stages:
                self._stop_reading = run.watch_batches(self._monitor.watch.on_batch)

    @hookimpl
    def on_crash(self, crash: Crash) -> None:
        if not crash.stuck:  # otherwise this is not the training thread
            with contextlib.suppress(RuntimeError):  # the device may be what has failed
                self._stop(wait=False)

    @hookimpl
    def judge(self, record: ProcessRecord) -> list[Finding]:
        if not record.evidence:
            return []
        from fkat_numerics._curve.verdict import follows_another_rank, judge_curves

        findings = list(judge_curves(record.evidence, record.rank, record.is_over))
        if not findings or not 1 < record.world_size <= _MOST_RANKS_TO_READ:
            return findings
        theirs: list[Finding] = []
        for peer in record.ranks.values():
            if peer.rank != record.rank:
                theirs += judge_curves(peer.evidence, peer.rank, is_over=True)
        return [finding for finding in findings if not follows_another_rank(finding, theirs)]

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl(tryfirst=True)  # so that our findings are final when `explain_non_finite_loss` is called
    def on_finish(self, run: Run) -> None:
        self._undo.close()
        if self._monitor:
            if not (run.crash and run.crash.stuck):
                with contextlib.suppress(RuntimeError):
                    self._stop(wait=False)
            self._monitor.finish()

    @hookimpl
    def explain_non_finite_loss(self, finding: Finding) -> bool | None:
        if self._monitor and self._monitor.reporter.take_over(finding):
            return True
        return None

    def _start(self, run: Run) -> None:
        from fkat_numerics._monitor import Monitor

        is_new_trial = self._trial != run.trials.number
        if self._monitor and is_new_trial:  # another model has a first NaN of its own
            self._monitor.finish()
            self._monitor = None
        self._trial = run.trials.number
        if self._monitor is None:
            self._monitor = Monitor(
                run,
                self._follow_loaders(run),
                share=self._options.budget,
                asks_for_windows=self._options.trace_recurring,
                keeps_batches=self._options.keep_batch,
            )
        if not self._monitor.is_over:
            self._monitor.start()
            self._stop_reading = run.watch_batches(self._monitor.watch.on_batch)
            self._is_training = True

    def _follow_loaders(self, run: Run) -> "Feed":
        from fkat_torch import samples

        self._feed = self._feed or samples.follow(run, self._undo)
        return self._feed

    def _pause(self) -> None:
        stop = self._stop_reading
        self._stop_reading = None
        if stop:
            stop()

    def _stop(self, wait: bool) -> None:
        self._pause()
        was_training = self._is_training
        self._is_training = False
        self._inner_stages = 0
        if was_training and self._monitor:
            self._monitor.stop(wait)
