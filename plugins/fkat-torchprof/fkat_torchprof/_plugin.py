"""Records a window with torch.profiler, and asks for the reports on its trace."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fkat_core import Phase, Run, RunFolder, Section, StandAside, Window, format_bytes, hookimpl
from fkat_torchprof import _files, _options, _phases, _summary
from fkat_torchprof._forecast import Forecast

if TYPE_CHECKING:
    from fkat_torchprof._budget import Budget
    from fkat_torchprof._capture import Capture
    from fkat_torchprof._cupti import Cupti

_HOW_TO_ASK = "`fkat profile torchprof` or FKAT_TORCHPROF_SCHEDULE records whole steps, whatever that takes."


class _Bounded(NamedTuple):
    """An open default window, and the budget that keeps it small."""

    window: Window
    budget: "Budget"


class _Times(NamedTuple):
    """When a window's recording began and ended, and each phase and step within it."""

    began: float
    ended: float
    marks: list[_phases.Mark]
    step_ends: list[tuple[int, float]]


class TorchProfiler:
    """Records each operator and kernel in a window: a trace, a table of operators and folded stacks."""

    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._with_stack = bool(options.arguments.get("with_stack"))
        self._cupti: Cupti | None = None
        self._forecast = Forecast()
        self._bounded: _Bounded | None = None
        self._unwatch: list[Callable[[], None]] = []

    @property
    def exclusive(self) -> tuple[str, ...]:
        return ("kineto", "python profile hook") if self._with_stack else ("kineto",)

    @hookimpl
    def on_stage_start(self, run: Run) -> None:
        self._forecast.start()
        self._watch(run)

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, run: Run, window: Window) -> Iterator[None]:
        if "torch.profiler" not in sys.modules:
            is_requested = window.reason == "request"
            raise StandAside("the job has not imported torch." if is_requested else "")
        from fkat_torchprof import _budget, _capture, _cupti, _rivals

        if _rivals.is_profiling(may_search=window.is_asked_for):
            raise StandAside("the job's own torch profiler is running, so ours gives way.")
        if self._with_stack and sys.getprofile() is not None:
            raise StandAside("another profiler holds Python's profile hook, so this window is skipped.")
        self._cupti = self._cupti or _cupti.Cupti(self._options.teardown_cupti)
        capture = _capture.Capture(run, window, self._options, self._cupti)
        budget = self._budget(run, window, capture.expects_kernels)
        feed = run.step_feed()
        feed.read(0)
        marks = [_phases.mark(run.driver.phase)]
        stop_marking = run.watch_phases(lambda phase: marks.append(_phases.mark(phase)))
        try:
            capture.start(budget)
            self._bounded = _Bounded(window, budget) if budget else None
            self._watch(run)
            began = time.time()
            yield
            ended = time.time()
        finally:  # one of the job's signal handlers may raise at any point
            self._bounded = None
            stop_marking()
            capture.stop()
        if window.reason != "continuous":
            _budget.release_memory()
        if (budget and budget.was_cut) or capture.was_too_large:
            _warn_of_too_many_operators(run, capture)
        if capture.is_exported:
            step_ends = [(step.number, step.time) for step in feed.read()]
            times = _Times(began, ended, marks, step_ends)
            was_paused = budget is not None and budget.was_paused
            self._ask_for_reports(window, times, capture.expects_kernels, was_paused)

    @hookimpl
    def on_finish(self) -> None:
        if self._cupti:
            self._cupti.settle()

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    def _watch(self, run: Run) -> None:
        if not self._unwatch:
            self._unwatch = [run.watch_phases(self._on_phase), run.watch_batches(self._on_batch)]

    def _on_batch(self, batch: object, loss: object) -> None:
        if self._forecast.batches_left:
            self._forecast.end_batch(batch)
        if self._bounded:
            window, budget = self._bounded
            window.is_full = not budget.has_room_after_batch(window.steps)
        while self._unwatch and not (self._bounded or self._forecast.batches_left):
            self._unwatch.pop()()

    def _on_phase(self, phase: Phase) -> None:
        if self._forecast.batches_left:
            self._forecast.end_phase()
        if self._bounded:
            self._bounded.budget.begin_phase(phase)

    def _budget(self, run: Run, window: Window, has_device: bool) -> "Budget | None":
        from fkat_torchprof._budget import Budget

        if window.allowance is None or self._options.records_more:
            return None
        budget = Budget(run, window.allowance, self._forecast.batch_bytes, has_device)
        needed = budget.bytes_for(self._forecast.nodes)
        if needed > window.allowance:
            raise StandAside(
                f"the default window is skipped, as one step has so many operators that recording it would "
                f"take about {format_bytes(needed)} of memory. {_HOW_TO_ASK}"
            )
        return budget

    def _ask_for_reports(
        self,
        window: Window,
        times: _Times,
        expects_kernels: bool,
        was_paused: bool,
    ) -> None:
        from fkat_torchprof import _reports, _timeline

        options = self._options
        step_ends = times.step_ends
        note = ""
        ends_inside_a_step = was_paused or window.steps <= window.last_step - window.first_step
        if ends_inside_a_step:
            note = f"The recording ends in the middle of step {window.last_step}. {_HOW_TO_ASK}\n"
            if window.last_step not in dict(step_ends):
                step_ends = [*step_ends, (window.last_step, times.ended)]

        window.report_with(
            _reports.summarize_trace,
            sort_by=options.sort_by.replace("cuda", "device"),
            row_limit=options.row_limit,
            by_shape=options.group_by_input_shape,
            stack_depth=options.group_by_stack_n,
            note=note,
            expects_kernels=expects_kernels,
            marks=times.marks,
            was_paused=was_paused,
        )
        if options.memory_timeline:
            window.report_with(_timeline.collect_categories)
            window.report_with(_timeline.draw_timeline)
        if step_ends:
            window.report_with(
                _reports.mark_steps,
                began=times.began,
                ends=step_ends,
                pid=os.getpid(),
                tid=threading.get_native_id(),
            )
        if options.compress:
            window.compress(_files.TRACE, _files.EXECUTION_TRACE)


def _warn_of_too_many_operators(run: Run, capture: "Capture") -> None:
    outcome = "ends early" if capture.is_exported else "is dropped"
    run.warn(f"a batch ran too many operators for the default window, which {outcome}. {_HOW_TO_ASK}")
