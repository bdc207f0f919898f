"""Opens a torch.profiler window, and says what is to be made of it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fkat_core import Run, StandAside, Step, Window, hookimpl
from fkat_torchprof import _files, _options

if TYPE_CHECKING:
    from fkat_torchprof._cupti import Cupti


class TorchProfiler:
    """Records each operator and kernel in a window: a trace, a table of operators and folded stacks."""

    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._with_stack = bool(options.arguments.get("with_stack"))
        self._cupti: Cupti | None = None

    @property
    def exclusive(self) -> tuple[str, ...]:
        return ("kineto", "python profile hook") if self._with_stack else ("kineto",)

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, run: Run, window: Window) -> Iterator[None]:
        if "torch.profiler" not in sys.modules:
            raise StandAside("the job has not imported torch." if window.reason == "request" else "")
        from fkat_torchprof import _capture, _cupti, _rivals

        if _rivals.is_profiling():
            raise StandAside("the job's own torch profiler is running, so ours stands aside.")
        if self._with_stack and sys.getprofile() is not None:
            raise StandAside("another profiler holds Python's profile hook, so this window is skipped.")
        self._cupti = self._cupti or _cupti.Cupti(self._options.teardown_cupti)
        capture = _capture.Capture(run, window, self._options, self._cupti)
        feed = run.step_feed()
        feed.read(0)
        capture.start()
        began = time.time()
        yield
        capture.stop()
        if capture.is_exported:
            self._ask_for_reports(window, began, feed.read(), capture.expects_kernels)

    @hookimpl
    def on_finish(self) -> None:
        if self._cupti:
            self._cupti.settle()

    def _ask_for_reports(self, window: Window, began: float, steps: list[Step], expects_kernels: bool) -> None:
        from fkat_torchprof import _reports, _timeline

        options = self._options
        window.report_with(
            _reports.summarize_trace,
            sort_by=options.sort_by.replace("cuda", "device"),
            row_limit=options.row_limit,
            by_shape=options.group_by_input_shape,
            stack_depth=options.group_by_stack_n,
            expects_kernels=expects_kernels,
        )
        if options.memory_timeline:
            window.report_with(_timeline.collect_categories)
            window.report_with(_timeline.draw_timeline)
        if steps:
            ends = [(step.number, step.time) for step in steps]
            window.report_with(
                _reports.mark_steps, began=began, ends=ends, pid=os.getpid(), tid=threading.get_native_id()
            )
        if options.compress:
            window.compress(_files.TRACE, _files.EXECUTION_TRACE)
