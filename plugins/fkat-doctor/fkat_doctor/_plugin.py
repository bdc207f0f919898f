"""The doctor's options and hooks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from fkat_core import (
    Explanation,
    Finding,
    Phase,
    ProcessRecord,
    Run,
    RunFolder,
    Seconds,
    Section,
    Stage,
    hookimpl,
    hookspec,
    option,
)
from fkat_doctor import _summary
from fkat_doctor._evidence.device import Device
from fkat_doctor._kinds import EXPLANATIONS
from fkat_doctor._record.places import DeviceState, line_of

if TYPE_CHECKING:
    from fkat_doctor._loss_watch import LossWatch
    from fkat_doctor._memory.watch import MemoryWatch
    from fkat_doctor._time_watch import TimeWatch


class Hooks:
    """The hooks that other plugins may implement for this one."""

    @hookspec(firstresult=True)
    def allocation_profiler(self) -> str | None:
        """Return this plugin's name if its windows end in a call of `on_allocations`."""


class Doctor:
    """Watches step times, memory and the loss, and names the line of your code behind what it finds."""

    @attrs.frozen
    class Options:
        """The doctor's settings."""

        budget: float = option(
            0.01,
            "The share of wall time for dense sampling and memray windows, after the first",
            minimum=0,
        )
        min_pause: Seconds = option(0.25, "A shorter pause is not a finding", minimum=0.05)

        def __attrs_post_init__(self) -> None:
            if self.budget > 1:
                raise ValueError("budget is a share of wall time, so 0.01 means 1%")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._device = Device()
        self._time: TimeWatch | None = None
        self._memory: MemoryWatch | None = None
        self._losses: LossWatch | None = None

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks

    @hookimpl(optionalhook=True)
    def names_host_stragglers(self) -> bool:
        return True

    @hookimpl
    def on_start(self, run: Run) -> None:
        from fkat_doctor._memory.watch import MemoryWatch
        from fkat_doctor._time_watch import TimeWatch

        line_of.cache_clear()  # a notebook's cell gets a new name each time that it is run
        self._memory = MemoryWatch(run, self._options.budget)
        self._time = TimeWatch(run, self._device, self._options.budget, self._options.min_pause)

    @hookimpl
    def on_stage_start(self, stage: Stage) -> None:
        if self._memory:
            self._memory.stage_starts(stage)
        if self._time:
            self._time.stage_starts(stage)
        if self._losses and stage == "train":
            self._losses.decide()

    @hookimpl
    def on_non_finite_loss(
        self,
        run: Run,
        step: int,
        loss: float,
        last_finite: float | None,
    ) -> None:
        from fkat_doctor._loss_watch import LossWatch

        if self._losses is None:
            self._losses = LossWatch(run)
        self._losses.note(step, loss, last_finite)

    @hookimpl
    def on_stage_end(self, stage: Stage) -> None:
        if self._time:
            self._time.stage_ends(stage)
        if self._losses and stage == "train":  # while the other ranks can still be reached
            self._losses.decide()

    @hookimpl(optionalhook=True)
    def on_allocations(
        self,
        stage: Stage,
        last_step: int,
        steps: int,
        leaked: list[dict[str, Any]],
    ) -> None:
        if self._memory:
            self._memory.add_window(stage, last_step, steps, leaked)

    @hookimpl
    def on_profiling(self) -> None:
        if self._memory:
            self._memory.profiling_changes()

    @hookimpl(optionalhook=True)
    def on_device(self, state: Callable[[], DeviceState | None]) -> None:
        self._device.ask = state

    @hookimpl(optionalhook=True)
    def on_device_step(
        self,
        step: int,
        phases: Mapping[Phase, float],
        idle: Mapping[Phase, float],
    ) -> None:
        if self._time:
            self._time.add_device_step(step, phases, idle)

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl
    def on_finish(self) -> None:
        try:
            if self._memory:
                self._memory.finish()
            if self._losses:
                self._losses.decide(is_last=True)
        finally:
            if self._time:
                self._time.finish()

    @hookimpl
    def judge(self, record: ProcessRecord) -> list[Finding]:
        from fkat_doctor._memory.judging.verdict import judge_memory
        from fkat_doctor._rules.non_finite_loss import judge_losses
        from fkat_doctor._rules.verdict import Judged, judge_time

        process = Judged(record.rank, record.process.local_rank, record.world_size, record.is_over)
        return [
            *judge_time(record.evidence, process, self._options.min_pause),
            *judge_memory(record.evidence, record.rank, record.is_over),
            *judge_losses(record.evidence, record.rank),
        ]

    @hookimpl
    def summary_time(self, folder: RunFolder) -> dict[str, dict[str, float]]:
        return _summary.time_moves(folder)

    @hookimpl
    def summary_parts(self, folder: RunFolder, summary: Mapping[str, Any]) -> dict[str, object]:
        parts: dict[str, object] = {"hotspots": _summary.hotspots(folder, summary)}
        blamed = _summary.blamed_hotspots(folder, summary)
        if blamed:
            parts["blamed_hotspots"] = blamed
        return parts

    @hookimpl
    def summary_sections(self, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(summary)
