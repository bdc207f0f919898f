"""Opens a VizTracer window, and says what is to be made of it."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from fkat_core import Run, StandAside, Window, hookimpl, option


class VizTracer:
    """Records a timeline of every Python call in a window."""

    @attrs.frozen
    class Options:
        formats: tuple[Literal["json", "html", "cvf"], ...] = option(("json", "html"), "The reports to make")
        compress: bool = option(True, "Gzip the JSON and the HTML")
        entries: int = option(250_000, "The newest calls that are kept, at about 80 bytes each", minimum=100)
        threads: bool = option(False, "Trace threads that start during the window too")
        patch: bool = option(False, "Trace Python child processes that start during the window too")
        tracer: dict[str, Any] = option({}, "Further arguments of viztracer.VizTracer")

        def __attrs_post_init__(self) -> None:
            if not self.formats:
                raise ValueError("formats must name at least one of json, html and cvf")
            if taken := {"output_file", "pid_suffix"}.intersection(self.tracer):
                raise ValueError(f"tracer cannot set {min(taken)}: use output_dir for a copy elsewhere")
            if self.tracer.get("include_files") is not None and self.tracer.get("exclude_files") is not None:
                raise ValueError("tracer takes include_files or exclude_files, not both")
            if self.tracer:
                import viztracer

                valid = inspect.signature(viztracer.VizTracer).parameters
                if unknown := self.tracer.keys() - valid:
                    raise ValueError(f'tracer has no argument "{min(unknown)}". Choose from {", ".join(valid)}.')

    def __init__(self, options: Options) -> None:
        self._options = options
        self._arguments = {"tracer_entries": options.entries, "verbose": 0, **options.tracer}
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
        from fkat_viztracer import _children, _reports, _tracing

        options, folder = self._options, window.folder
        if _tracing.hook_is_taken():
            raise StandAside("another profiler holds Python's profile hook, so this window is skipped.")
        if self._logs_torch and "torch" in sys.modules and sys.modules["torch"].autograd._profiler_enabled():
            raise StandAside("log_torch cannot run beside the job's own torch profiler, so this window is skipped.")
        tracing = _tracing.Tracing(self._arguments, options.threads)
        with _children.followed(tracing, folder if options.patch else None):
            tracing.start()
            yield
            if not tracing.stop():
                run.warn("another profiler took Python's profile hook during a window, so its trace ends early.")
        tracing.dump(folder / _reports.TRACE, torch_path=folder / _reports.TORCH_TRACE)
        window.report_with(
            _reports.make_reports,
            formats=options.formats,
            with_sources=bool(self._arguments.get("file_info", True)),
            base_time=tracing.base_time,
        )
        if options.compress:
            window.compress(_reports.TRACE, _reports.PAGE)
