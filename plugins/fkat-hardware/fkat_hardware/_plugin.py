"""The plugin's options and hooks, which decide when to sample and what."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from fkat_core import Crash, Explanation, Process, Run, RunFolder, Seconds, Section, Stage, hookimpl, option
from fkat_hardware import _before_crash
from fkat_hardware._gpu import Gpu
from fkat_hardware._kinds import EXPLANATIONS
from fkat_hardware._peaks import Peak, host_usage

if TYPE_CHECKING:
    from fkat_hardware._nvtx import PhaseRanges

_SECONDS_IN_ADVANCE = 0.05


class Hardware:
    """Samples each node's CPU and memory, each rank's processes and each rank's GPU, and reports a GPU's faults.

    It samples on a clock, after validations as the budget allows, at the end and on a crash. A schedule adds samples.
    """

    default_schedule = "never"

    @attrs.frozen
    class Options:
        """The plugin's settings."""

        interval: Seconds = option(10.0, "Between samples", minimum=0.01)
        gpu: bool = option(True, "Read the GPU's use, clocks and errors through NVML")
        throttle_patience: Seconds = option(
            30.0,
            "Heat or a power brake that lasts so long is a fault",
            minimum=0,
        )
        nvtx: bool = option(False, "Give each phase an NVTX range, for Nsight Systems")
        root: Path = option(Path("/"), "Where proc and sys are mounted, for the container's limits")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._gpu: Gpu | None = None
        self._ranges: PhaseRanges | None = None
        self._sources: list[Callable[[], dict[str, float]]] | None = None
        self._lock = threading.Lock()
        self._peaks: dict[str, Peak] = {}
        self._peaks_lock = threading.Lock()  # `_lock` is held while workers and NVML are read
        self._has_begun = False
        self._awaits_second_step = False

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._peaks["process_peak_rss_bytes"] = Peak(host_usage)
        self._peaks["gpu_peak_bytes"] = Peak(self._open_gpu(run).usage)
        if self._options.nvtx:
            from fkat_hardware import _nvtx  # which imports torch

            self._ranges = _nvtx.PhaseRanges(run)
        self._feed = run.step_feed()
        self._account = run.budget.account("hardware", advance=_SECONDS_IN_ADVANCE)
        self._timer = run.every(self._options.interval, lambda: self._on_timer(run), own_thread=False)
        self._timer.trigger()  # CPU use is a difference, which needs a first reading

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if self._open_gpu(run).note_device():
            self._timer.trigger()  # faults are watched for from the first sample of the right GPU
        if stage == "train" and not self._has_begun:
            self._has_begun = True
            self._awaits_second_step = True
            with self._peaks_lock:
                for peak in self._peaks.values():
                    peak.steps_begin()

    @hookimpl
    def on_schedule_fire(self) -> None:
        self._timer.trigger()

    @hookimpl
    def on_stage_end(self, stage: Stage) -> None:
        if stage == "validation" and self._account.has_time:
            self._timer.trigger()

    @hookimpl
    def on_crash(self, run: Run, crash: Crash) -> None:
        if crash.cause == "exception":
            self._open_gpu(run).await_xids()
        self._sample(run)

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl
    def on_finish(self, run: Run) -> None:
        try:
            if not run.crash:
                self._sample(run)
        finally:
            if self._ranges:
                self._ranges.close()
            if self._gpu:
                self._gpu.close()

    @hookimpl
    def explain_crash(
        self,
        processes: Sequence[Process],
        crashes: Sequence[Crash],
    ) -> list[Crash] | None:
        return _before_crash.blame_the_gpu(processes, crashes)

    @hookimpl
    def summary_parts(
        self,
        folder: RunFolder,
        summary: Mapping[str, Any],
    ) -> dict[str, object] | None:
        events = _before_crash.events(folder, summary["crash"]) if summary["crash"] else None
        return None if events is None else {_before_crash.KEY: events}

    @hookimpl
    def summary_sections(self, summary: Mapping[str, Any]) -> list[Section]:
        if _before_crash.KEY not in summary:
            return []
        return [_before_crash.section(summary[_before_crash.KEY])]

    @hookimpl
    def on_profiling(self, is_on: bool) -> None:
        plain_stages = [step.stage for step in self._feed.read(64) if not step.profiled]
        training_steps = plain_stages.count("train")
        plain_steps = training_steps if self._has_begun else len(plain_stages)
        follows_first_step = self._awaits_second_step and training_steps == 1
        if training_steps:
            self._awaits_second_step = False
        with self._peaks_lock:
            for peak in self._peaks.values():
                if is_on:
                    peak.window_opened(plain_steps, follows_first_step)
                else:
                    peak.window_closed()

    def _read_peaks(self) -> dict[str, float]:
        with self._peaks_lock:
            peaks = {name: peak.read() for name, peak in self._peaks.items()}
        return {name: value for name, value in peaks.items() if value is not None}

    def _on_timer(self, run: Run) -> None:
        began = time.thread_time()
        self._sample(run)
        self._account.spend(time.thread_time() - began)

    def _sample(self, run: Run) -> None:
        with self._lock:
            if self._sources is None:
                self._sources = self._open(run)
            values: dict[str, float] = {}
            for read in self._sources:
                values |= read()
            run.log_metrics({f"hardware/{name}": value for name, value in values.items()})

    def _open_gpu(self, run: Run) -> Gpu:
        """The `Gpu`, made on first use, as an instance that acts for a dead rank gets no `on_start`."""
        self._gpu = self._gpu or Gpu(run, self._options.gpu, self._options.throttle_patience)
        return self._gpu

    def _open(self, run: Run) -> list[Callable[[], dict[str, float]]]:
        from fkat_hardware._host import Node, ProcessTree

        sources: list[Callable[[], dict[str, float]]] = [self._open_gpu(run).read, self._read_peaks]
        if not run.reopened:  # or this would measure the watcher process
            sources.append(ProcessTree().read)
        if run.local_rank == 0:
            node = Node(self._options.root)
            sources.append(node.read)
            if run.rank == 0 and not run.reopened:
                origins = node.sources().items()
                run.set_tags({f"hardware/{name}_source": origin for name, origin in origins})
        return sources
