"""Records a window with VizTracer, and asks for the reports on its trace."""

import contextlib
import inspect
import json
import math
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from fkat_core import Run, Section, StandAside, Window, hookimpl, option
from fkat_core.toolkit import redacted_sources
from fkat_torch import profile_hook

_ENTRIES = 250_000
_ENTRY_SIZE = 80
_ENTRIES_STEP = 50_000  # a ring's size is rounded to this, so that a later window finds a tracer of its size to reuse
_RING_SHARE = 0.2  # of a default window's allowance, as the ring cannot be freed
_DEFAULT_SECONDS = 1.0  # of the training thread's CPU time, after which a default window takes no further batch
_FOR_PERFETTO = "The Python timeline with arguments and your own events, for `vizviewer FILE` or Perfetto."
_FILES = {
    "trace.html": "A timeline of every Python call, with its source. It opens in the browser.",
    "trace.json": _FOR_PERFETTO,
    "trace.json.gz": _FOR_PERFETTO,
    "trace.cvf": "The Python timeline, packed. `viztracer --decompress FILE -o trace.json` unpacks it.",
}


class VizTracer:
    """Records a timeline of every Python call in a window."""

    @attrs.frozen
    class Options:
        """The settings of viztracer."""

        formats: tuple[Literal["json", "html", "cvf"], ...] = option(("json", "html"), "The reports to make")
        compress: bool = option(True, "Gzip the JSON")
        entries: int | None = option(
            None,
            "The newest calls that are kept; by default 250,000, and fewer in a default window",
            minimum=100,
        )
        threads: bool = option(False, "Trace threads that start during the window too")
        patch: bool = option(False, "Trace Python child processes that start during the window too")
        tracer: dict[str, Any] = option({}, "Further arguments of viztracer.VizTracer")

        def __attrs_post_init__(self) -> None:
            if not self.formats:
                raise ValueError("formats must name at least one of json, html and cvf")
            taken = {"output_file", "pid_suffix"}.intersection(self.tracer)
            if taken:
                raise ValueError(f"tracer cannot set {min(taken)}: use output_dir for a copy elsewhere")
            includes = self.tracer.get("include_files") is not None
            excludes = self.tracer.get("exclude_files") is not None
            if includes and excludes:
                raise ValueError("tracer takes include_files or exclude_files, not both")
            if self.tracer:
                import viztracer

                valid = inspect.signature(viztracer.VizTracer).parameters
                unknown = self.tracer.keys() - valid
                if unknown:
                    choices = ", ".join(valid)
                    raise ValueError(f'tracer has no argument "{min(unknown)}". Choose from {choices}.')

    def __init__(self, options: Options) -> None:
        self._options = options
        self._arguments = {"verbose": 0, **options.tracer}
        for name in ("include_files", "exclude_files", "log_audit", "plugins"):
            if isinstance(self._arguments.get(name), str):  # from the environment
                self._arguments[name] = [self._arguments[name]]
        self._logs_torch = bool(self._arguments.get("log_torch"))

    @property
    def exclusive(self) -> tuple[str, ...]:
        return ("python profile hook", "kineto") if self._logs_torch else ("python profile hook",)

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, run: Run, window: Window) -> Iterator[None]:
        profile_hook.stand_aside_if_unsafe(run, window)
        from fkat_viztracer import _children, _reports, _tracing

        options = self._options
        folder = window.folder
        if _tracing.hook_is_taken():
            raise StandAside("another profiler holds Python's profile hook, so this window is skipped.")
        if self._logs_torch and _torch_is_profiling():
            raise StandAside("log_torch cannot run beside the job's own torch profiler, so this window is skipped.")
        entries = options.entries or _ENTRIES
        deadline = math.inf
        if window.allowance and not options.entries:
            entries = _entries_within(window.allowance)
            deadline = time.thread_time() + _DEFAULT_SECONDS

        def check_deadline(*_: object) -> None:
            window.is_full = time.thread_time() > deadline

        tracing = _tracing.Tracing(self._tracer_arguments(run, entries), options.threads)
        with _children.followed(tracing, folder if options.patch else None):
            unwatch = run.watch_batches(check_deadline)
            try:
                tracing.start()
                yield
            finally:  # one of the job's signal handlers may raise at any point
                unwatch()
                if not tracing.stop():
                    run.warn("another profiler took Python's profile hook during a window, so its trace ends early.")
        tracing.dump(folder / _reports.TRACE, torch_path=folder / _reports.TORCH_TRACE)
        self._ask_for_reports(window, tracing.base_time)

    @hookimpl
    def summary_sections(self, summary: Mapping[str, Any]) -> list[Section]:
        has_files = any(artifact["plugin"] == "viztracer" for artifact in summary["artifacts"])
        return [Section("Python calls", page_only=True, files=_FILES)] if has_files else []

    def _tracer_arguments(self, run: Run, entries: int) -> dict[str, Any]:
        arguments = {"tracer_entries": entries, **self._arguments}
        if arguments.get("include_files") is None:
            # The driver calls the plugins, whose work on a large model would push the job's calls out of the ring.
            excluded = arguments.get("exclude_files") or []
            arguments["exclude_files"] = [*excluded, inspect.getfile(type(run.driver))]
        return arguments

    def _ask_for_reports(self, window: Window, base_time: int) -> None:
        from fkat_viztracer import _reports

        with_sources = bool(self._arguments.get("file_info", True))
        if with_sources:
            (window.folder / _reports.SCRIPT).write_text(json.dumps(redacted_sources()))
        window.report_with(
            _reports.make_reports,
            formats=self._options.formats,
            with_sources=with_sources,
            base_time=base_time,
        )
        if self._options.compress:
            window.compress(_reports.TRACE)


def _torch_is_profiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].autograd._profiler_enabled()


def _entries_within(allowance: int) -> int:
    affordable = int(allowance * _RING_SHARE / _ENTRY_SIZE)
    rounded = affordable // _ENTRIES_STEP * _ENTRIES_STEP
    return min(_ENTRIES, rounded or _ENTRIES_STEP)
