"""Records a window with memray, and asks for the reports on its capture."""

import contextlib
import gc
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fkat_core import (
    Artifact,
    Bytes,
    Run,
    RunFolder,
    Section,
    StandAside,
    Window,
    hookimpl,
    hookspec,
    option,
)
from fkat_memray import _reports, _sources, _summary
from fkat_torch import profile_hook

_CAPTURE_SHARE = 0.3  # of a default window's allowance. A report takes many times a capture's size


class Hooks:
    """The hook through which other plugins learn what memray has found."""

    @hookspec
    def on_allocations(
        self,
        stage: str,
        last_step: int,
        steps: int,
        leaked: list[dict[str, Any]],
    ) -> None:
        """What outlived a window, by line: `location`, `function`, `source`, `bytes` and `allocations`."""


class Memray:
    """Records each host allocation in a window, CPU tensors included, with the Python line that made it."""

    exclusive = ("python profile hook",)

    @attrs.frozen
    class Options:
        """The settings of memray."""

        flamegraph: bool = option(True, "Make a flame graph: one HTML file that works offline, without memray")
        leaks: bool = option(False, "The flame graph shows what outlived the window, in place of the peak")
        compress: bool = option(True, "Compress the capture, in the way that memray itself reads")
        native_traces: bool = option(False, "Record C and C++ frames too, at about twice the cost")
        follow_fork: bool = option(False, "Record DataLoader workers that start during the window too")
        aggregate: bool = option(False, "Keep totals only: far smaller, but lost on SIGKILL")
        max_report_size: Bytes = option(2_000_000_000, "A larger capture is kept, but no report is made of it")
        tracker: dict[str, Any] = option({}, "Further arguments of memray.Tracker")

        def __attrs_post_init__(self) -> None:
            taken = {"file_name", "destination"}.intersection(self.tracker)
            if taken:
                raise ValueError(f"tracker cannot set {min(taken)}: use output_dir for a copy elsewhere")
            if self.aggregate and self.follow_fork:
                raise ValueError("aggregate leaves the files of follow_fork unreadable, so choose one")

    def __init__(self, options: Options) -> None:
        self._options = options

    @hookimpl
    def add_hookspecs(self) -> object:
        return Hooks

    @hookimpl(optionalhook=True)
    def allocation_profiler(self) -> str:
        return "memray"

    @hookimpl
    def on_artifact(self, run: Run, artifact: Artifact) -> None:
        if artifact.plugin != "memray" or not artifact.key.endswith(_reports.ALLOCATIONS):
            return
        report = json.loads(artifact.path.read_bytes())
        if not report["whole_steps"]:  # gradients and activations would pass for leaks
            return
        run.hook.on_allocations(
            stage=artifact.stage,
            last_step=artifact.step,
            steps=report["steps"],
            leaked=[line for line in report["leaked"] if line["location"]],
        )

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, run: Run, window: Window) -> Iterator[None]:
        profile_hook.stand_aside_if_unsafe(run, window)
        if sys.getprofile() is not None:
            raise StandAside("another profiler holds Python's profile hook, so this window is skipped.")
        _stand_aside_for_gc_callbacks()
        from fkat_memray._tracking import Tracking

        tracking = Tracking(window.folder / _reports.CAPTURE, self._arguments())
        limit = self._size_limit(window)
        try:
            tracking.start()
            if limit is not None:
                tracking.limit_size(limit, on_half_full=lambda: setattr(window, "is_full", True))
            yield
        finally:
            tracking.close()
        if tracking.was_displaced:
            run.warn("a profiler of the job's has started, so our window ends there.")
        if tracking.was_too_large:
            run.warn(
                "a batch made too many allocations for the default window, which ends early. "
                "`fkat profile memray` or FKAT_MEMRAY_SCHEDULE records whole steps, whatever that takes."
            )
        is_cut = tracking.was_displaced or tracking.was_too_large
        has_every_step = window.steps > window.last_step - window.first_step
        self._ask_for_reports(window, whole_steps=has_every_step and not is_cut)

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    def _size_limit(self, window: Window) -> int | None:
        """The capture's limit in bytes. Only a default window has one, and only if no option alters the recording."""
        options = self._options
        is_customized = options.native_traces or options.aggregate or options.tracker
        if not window.allowance or is_customized:
            return None
        return int(window.allowance * _CAPTURE_SHARE)

    def _ask_for_reports(self, window: Window, whole_steps: bool) -> None:
        options = self._options
        _sources.save(window.folder)
        window.report_with(
            _reports.largest_allocations,
            steps=window.steps,
            whole_steps=whole_steps,
            max_size=options.max_report_size,
        )
        if options.flamegraph:
            leaks = bool(window.hints.get("leaks", options.leaks))
            window.report_with(_reports.flame_graph, leaks=leaks, max_size=options.max_report_size)
        if options.compress:
            window.report_with(_reports.compress_capture)

    def _arguments(self) -> dict[str, Any]:
        import memray

        options = self._options
        arguments: dict[str, Any] = {
            "native_traces": options.native_traces,
            "follow_fork": options.follow_fork,
            "file_format": "aggregated_allocations" if options.aggregate else "all_allocations",
            **options.tracker,
        }
        if isinstance(arguments["file_format"], str):
            arguments["file_format"] = memray.FileFormat[arguments["file_format"].upper()]
        return arguments


def _stand_aside_for_gc_callbacks() -> None:
    for callback in gc.callbacks:
        if not inspect.isbuiltin(callback):
            module = getattr(callback, "__module__", "")
            name = getattr(callback, "__qualname__", callback)
            raise StandAside(f"memray can segfault beside the gc callback {module}.{name}, so this window is skipped.")
