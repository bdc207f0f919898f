"""Compares the ranks' own work in each step, and names the one that the others wait for."""

import re
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from fkat_core import (
    Explanation,
    Phase,
    Run,
    Seconds,
    Stage,
    StandAside,
    hookimpl,
    hookspec,
    option,
)
from fkat_core.toolkit import before_teardown, device_of
from fkat_dpsync._groups import STRATEGIES, group_of
from fkat_dpsync._kinds import EXPLANATIONS
from fkat_torch.pipelines import Pipeline
from fkat_torch.ranks import Posts

if TYPE_CHECKING:
    from fkat_dpsync._comparison import Comparison

_FIRST_EXCHANGE = 2.0
_PATIENCE = 3.0  # the seconds for which rank 0 waits for the others' last figures
_STEPS_SEARCHED = 2  # a script may move its model only once its loop has begun

# How far a rank was when it posted its figures.
_TRAINING = 0
_ENDED = 1
_FINISHED = 2
_UNMEASURED = (
    "the job runs on {device}, where the host's clock says little, so the ranks' times are not compared. "
    "That takes the plugin fkat-device, and a device that has streams and events."
)


class Hooks:
    """The hooks that other plugins may implement for this one."""

    @hookspec(firstresult=True)
    def names_host_stragglers(self) -> bool | None:
        """Return True if this plugin makes the finding for a rank whose host is slow, so that it is made once."""


class DpSync:
    """Finds the rank that the others wait for, and the phase in which it is slow."""

    @attrs.frozen
    class Options:
        """How ranks are grouped, and how much slower one has to be before it is named."""

        groups: str = option(
            "auto",
            "Where data-parallel groups come from: auto, distributed, env, megatron or the dotted path of your own",
        )
        size: int | None = option(
            None, "Consecutive ranks in a group, for distributed and env; by default all", minimum=1
        )
        interval: Seconds = option(10.0, "Time between comparisons", minimum=0.05)
        warmup: int = option(3, "Steps to ignore at the start of training", minimum=0)
        min_delay: Seconds = option(
            0.005,
            "A rank is named only if it holds up a step by more than this",
        )
        min_share: float = option(0.1, "And by more than this fraction of the step", minimum=0)

        def __attrs_post_init__(self) -> None:
            is_path = re.fullmatch(r"\w+([.:]\w+)+", self.groups)
            if not is_path and self.groups.lower() not in STRATEGIES:
                raise ValueError(
                    f'groups is "{self.groups}". Choose from {", ".join(STRATEGIES)}, or give a dotted path.'
                )
            if self.size and (is_path or self.groups.lower() == "megatron"):
                raise ValueError(f'size has no meaning when groups is "{self.groups}"')
            if self.min_share >= 1:
                raise ValueError(f"min_share is a fraction of the step, such as 0.1, not {self.min_share:g}")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._waits: Any = None  # set while training
        self._steps: Any = None
        self._is_timed = False  # some plugin times steps on the device
        self._exchanging = threading.Lock()
        self._comparison: Comparison | None = None

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.world_size == 1:
            raise StandAside
        self._run = run
        self._posts = Posts(run, "dpsync")
        first_interval = min(self._options.interval, _FIRST_EXCHANGE)
        self._timer = run.every(first_interval, self._exchange, own_thread=False)

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if stage != "train" or run.bridge.single_process:
            return
        distributed = sys.modules.get("torch.distributed")
        if not distributed or not distributed.is_available():
            return
        from fkat_dpsync._comparison import Comparison
        from fkat_dpsync._steps import Steps

        self._remove_marks()
        options = self._options
        strategy = options.groups
        if strategy.lower() in STRATEGIES:
            strategy = strategy.lower()
        self._group = group_of(strategy, options.size, run.rank)
        self._steps = Steps(run, options.warmup)
        if self._comparison is None:
            self._comparison = Comparison(run, options.min_delay, options.min_share)
        self._comparison.training_starts()
        self._posts.begin_round()
        self._mark_waits()
        self._search_for_device()

    @hookimpl(optionalhook=True)
    def on_device(self) -> None:
        self._is_timed = True
        self._look_for_device()

    @hookimpl(optionalhook=True)
    def on_device_step(
        self,
        step: int,
        phases: Mapping[Phase, float],
        idle: Mapping[Phase, float],
    ) -> None:
        if self._steps:
            self._steps.add_from_device(step, phases, idle)

    @hookimpl
    def on_stage_end(self, stage: Stage) -> None:
        if stage == "train":
            self._conclude()

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    # A device lags behind its host, so its last steps come in another plugin's on_finish.
    @hookimpl(trylast=True)
    def on_finish(self, run: Run) -> None:
        self._remove_marks()
        if self._is_timed and self._steps and not run.crash:
            with self._exchanging:
                self._compare_at(_FINISHED)

    def _mark_waits(self) -> None:
        from fkat_dpsync._waits import Waits
        from fkat_torch.models import optimized_by, parameters_of

        run = self._run
        model = run.bridge.model
        trained = [optimized_by(optimizer) for optimizer in run.bridge.optimizers]
        if not trained and model is not None:
            trained = [parameters_of(model)]
        if not trained:
            run.warn("the wait for the all-reduce counts as backward, as the model is not known. Pass Run(model=...).")
        self._waits = Waits(run.driver)
        self._waits.mark_collectives()
        self._pipeline = Pipeline()
        self._waits.undo.callback(self._pipeline.close)
        self._waits.mark_all_reduce(trained)
        self._waits.undo.enter_context(before_teardown(run, self._conclude_before_teardown))

    def _search_for_device(self) -> None:
        """Look for the device now and after each of the first steps. Only the training thread knows the current one."""
        last = self._run.step + _STEPS_SEARCHED

        def look(phase: Phase) -> None:
            if phase == "fkat" and (self._look_for_device() or self._run.step >= last):
                stop()

        if not self._look_for_device():
            stop = self._run.watch_phases(look)

    def _look_for_device(self) -> bool:
        if not self._waits:
            return False
        device = device_of(self._run.bridge.model)
        if device is None:
            return False
        self._steps.device = device
        if self._is_timed:
            self._waits.mark_streams(device)
        return True

    def _remove_marks(self) -> None:
        waits = self._waits
        self._waits = None
        if waits:
            waits.remove()

    def _exchange(self) -> None:
        with self._exchanging:
            if self._waits and self._post(_TRAINING):
                self._timer.interval = self._options.interval
                if self._run.rank == 0:
                    self._judge(self._posts.collect(), is_last=False)

    def _conclude_before_teardown(self) -> None:
        if self._is_timed:  # no figures can be exchanged after this
            self._steps.await_device(self._run.step)
        self._conclude()

    def _conclude(self) -> None:
        with self._exchanging:
            if self._waits:
                self._remove_marks()
                self._compare_at(_ENDED)

    def _compare_at(self, point: int) -> None:
        if self._post(point) and self._run.rank == 0:
            # A rank that is on its way out with an exception waits for no one.
            patience = 0 if sys.exception() else _PATIENCE
            posts = self._posts.collect_when(lambda post: post["point"] >= point, patience)
            self._judge(posts, is_last=True)

    def _post(self, point: int) -> bool:
        """Post this rank's figures. Returns False while it has too few steps to say anything."""
        run = self._run
        steps = self._steps
        is_unmeasured = steps.device is not None and not self._is_timed
        if is_unmeasured and run.rank == 0 and run.step >= steps.first:
            run.warn(_UNMEASURED.format(device=steps.device.type))
        figures = steps.figures()
        if figures or point != _TRAINING:
            post = {
                "group": self._group,
                "stages": self._pipeline.stages,
                "figures": figures,
                "point": point,
            }
            self._posts.post(post)
        return figures is not None

    def _judge(self, posts: dict[int, Any], is_last: bool) -> None:
        if self._comparison:
            self._comparison.compare(posts, is_last)
