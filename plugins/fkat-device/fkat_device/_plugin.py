"""The plugin's options and hooks, and those that it offers to other plugins."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from fkat_core import Phase, Run, RunFolder, Seconds, Section, Stage, hookimpl, hookspec, option
from fkat_core.toolkit import device_of, is_capturing
from fkat_device import _summary

if TYPE_CHECKING:
    from fkat_device._accelerator import State
    from fkat_device._monitor import Monitor

_STEPS_SEARCHED = 2  # a script may move its model only once its loop has begun


class Hooks:
    """The hooks through which other plugins hear of the device."""

    @hookspec
    def on_device(self, state: Callable[[], "State | None"]) -> None:
        """The job's device has been found. `state` says what it is doing, and is for threads other than the job's.

        It is "idle" with no work queued, "behind" while it works on an earlier phase or stage than the host, "level"
        on the same phase, "busy" if that is not known, and None while it may not be asked.
        """

    @hookspec
    def on_device_step(
        self,
        step: int,
        phases: Mapping[Phase, float],
        idle: Mapping[Phase, float],
    ) -> None:
        """The device has finished a training step that was timed. Called on a thread of fkat's.

        `phases` has the seconds that it took to get through each, and `idle` an estimate of the part without work.
        """


class Device:
    """Times steps on the accelerator, and tells when it idles."""

    @attrs.frozen
    class Options:
        """The plugin's settings."""

        interval: Seconds = option(10.0, "Time between two sets of metrics", minimum=0.05)

    def __init__(self, options: Options) -> None:
        self._options = options
        self._monitor: Monitor | None = None
        self._stop_searching: Callable[[], None] | None = None

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if self._monitor and stage == "train":
            self._monitor.start_training()
        elif self._monitor:
            self._monitor.accelerator.stage_begins()
        elif not self._find(run) and stage == "train" and not self._stop_searching:
            last = run.step + _STEPS_SEARCHED
            self._stop_searching = run.watch_phases(lambda phase: self._search(run, phase, last))

    @hookimpl
    def on_finish(self) -> None:
        if self._monitor:
            self._monitor.close()

    @hookimpl
    def summary_parts(self, folder: RunFolder) -> dict[str, object]:
        return _summary.parts(folder)

    @hookimpl
    def summary_sections(self, summary: Mapping[str, Any]) -> list[Section]:
        device = summary.get("device")
        return [_summary.section(device)] if device else []

    def _search(self, run: Run, phase: Phase, last: int) -> None:
        """Look for the device between steps, until it is found or the `last` step has come."""
        if phase != "fkat":
            return
        is_over = self._monitor or self._find(run) or run.step >= last
        if is_over and self._stop_searching:
            self._stop_searching()
            self._stop_searching = None

    def _find(self, run: Run) -> bool:
        device = None if is_capturing() else device_of(run.bridge.model)
        if device is None:
            return False
        from fkat_device._accelerator import Accelerator, has_streams
        from fkat_device._monitor import Monitor

        if not has_streams(device):
            return False
        self._monitor = Monitor(run, Accelerator(device), self._options.interval)
        run.hook.on_device(state=self._monitor.accelerator.state)
        return True
