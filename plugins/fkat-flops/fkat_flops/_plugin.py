"""Counts one step's FLOPs in a window, and turns every batch's size and every step's time into rates."""

import contextlib
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from fkat_core import Run, RunFolder, Section, Stage, StepFeed, Window, hookimpl
from fkat_flops import _gpt, _options, _summary
from fkat_flops._count import Count
from fkat_flops._counting import OperatorCounter
from fkat_flops._meter import Meter, Traced, Work
from fkat_flops._peaks import blended_peak
from fkat_flops._reporting import Reporter

_RETRIES = 3
_BATCHES_IN_A_RETRY = 4


class _Counted(NamedTuple):
    """The size of one batch or of several, and the operators that ran for it."""

    work: Work
    operators: Count


class _Recording(NamedTuple):
    """A window, with what it has counted and what was known when it opened."""

    window: Window
    meter: Meter
    batches: dict[int, list[_Counted]]
    """The batches of each step, by the step's number."""
    feed: StepFeed
    work_before: Work
    batches_in_last_step: int | None


class _PartlyCounted(NamedTuple):
    """A step whose window closed before its last batch."""

    number: int
    meter: Meter
    feed: StepFeed
    work_before: Work


class Flops:
    """Reports FLOPs for a step, FLOP/s and MFU, and samples and tokens a second."""

    exclusive = ("dispatch mode", "kineto")  # under our mode, a profiler would see each operator twice
    # A schedule counts the steps of the stages that it names.
    default_schedule = (
        "cycle wait=1 active=1 repeat=1 and (stage train or stage validation or stage test or stage predict)"
    )

    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._batch_size = options.batch_size
        self._meters = {stage: Meter(stage, options.model_parallel) for stage in get_args(Stage)}
        self._open_meters: list[Meter] = []
        self._meter: Meter | None = None  # None in a job without torch
        self._reporter: Reporter | None = None  # likewise
        self._counter = OperatorCounter(options.compiled)
        self._recording: _Recording | None = None
        self._partly_counted: _PartlyCounted | None = None
        self._unfinished: dict[tuple[Stage, int], list[_Counted]] = {}
        self._retries_left = _RETRIES
        self._awaits_retry = False

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        meter = self._meters[stage]
        self._open_meters.append(meter)
        if "torch" not in sys.modules:
            return
        if self._reporter is None:
            from fkat_flops._batches import size_of

            self._size_of = size_of
            self._reporter = Reporter(run, self._options, self._meters, self._open_meters)
        self._meter = meter
        self._reporter.start_stage(meter)
        if self._options.peak_tflops:
            meter.peak = self._options.peak_tflops * 1e12
        if self._options.wants_formula and meter.gpt is None:
            meter.gpt = self._formula(run)

    @hookimpl
    def on_batch(self, run: Run, batch: Any) -> None:
        meter = self._meter
        if meter is None:
            return
        if self._partly_counted:
            self._report_if_ended(self._partly_counted)

        samples, tokens = self._size_of(batch)
        samples = self._batch_size or samples
        pairs = tokens * tokens // (samples or 1)
        batches, all_samples, all_tokens, all_pairs = meter.totals
        meter.totals = (batches + 1, all_samples + samples, all_tokens + tokens, all_pairs + pairs)

        if self._recording is not None:
            self._record_batch(run, self._recording, Work(1, samples, tokens, pairs))
        elif self._counter.lingering:
            self._counter.remove_lingering(run)

    @hookimpl
    def on_schedule_fire(
        self,
        run: Run,
        window: Window,
    ) -> contextlib.AbstractContextManager[None] | None:
        if window.hints.get("retry"):
            if not self._awaits_retry:
                return None
            self._awaits_retry = False
        if window.allowance and self._is_running_freely(run, window.stage):
            return None
        if self._meter and (self._options.trace or self._options.wants_formula):
            return self._count(run, window)
        return None

    @hookimpl
    def on_stage_end(self, run: Run) -> None:
        meter = self._open_meters.pop()
        if self._reporter is None:
            return
        self._counter.remove_lingering(run)
        if self._partly_counted:
            self._report_if_ended(self._partly_counted)
        self._meter = self._open_meters[-1] if self._open_meters else None
        self._reporter.end_stage(meter)

    @hookimpl
    def on_crash(self) -> None:
        self._open_meters.clear()  # no on_stage_end follows, and the script may catch the error and go on
        self._partly_counted = None

    @hookimpl
    def on_finish(self, run: Run) -> None:
        self._counter.remove_lingering(run)
        if self._reporter and not run.crash:
            self._reporter.finish()

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    def _is_running_freely(self, run: Run, stage: Stage) -> bool:
        """Whether a plain loop calls its model with no batches, as in a rollout. A step may have a million calls."""
        has_batches = Work(*self._meters[stage].totals).samples > 0
        return stage == "predict" and run.bridge.name == "loop" and not has_batches

    def _formula(self, run: Run) -> _gpt.Gpt | None:
        try:
            sizes = {} if self._options.gpt_config else _gpt.sizes_in_model(run.bridge.model)
            return _gpt.build(sizes | self._options.sizes())
        except ValueError as problem:
            run.warn(f"{problem}.")
            return None

    @contextlib.contextmanager
    def _count(self, run: Run, window: Window) -> Iterator[None]:
        recording = self._new_recording(run, window)
        is_unasked = bool(window.allowance or window.hints.get("retry"))
        other_profilers: list[object] = []
        with contextlib.ExitStack() as undo:
            if self._options.trace:
                self._counter.start(run, is_unasked, undo)
            if self._counter.tracer and is_unasked:
                undo.enter_context(self._counter.tracer.giving_way_to_profilers(other_profilers))
            self._recording = recording
            undo.callback(setattr, self, "_recording", None)
            yield
        if other_profilers:
            recording.batches.clear()
            run.warn("the job's own torch profiler was running, so a step is not counted. FKAT_FLOPS_SCHEDULE insists.")
        self._conclude(run, recording)

    def _new_recording(self, run: Run, window: Window) -> _Recording:
        meter = self._meters[window.stage]
        feed = run.step_feed()
        earlier = [step for step in feed.read(64) if step.stage == meter.stage]
        batches_in_last_step = earlier[-1].batches if earlier else None
        batches: dict[int, list[_Counted]] = defaultdict(list)
        # A validation may cut a step in two, and then the window opens again for the rest.
        batches[window.first_step] = self._unfinished.pop((meter.stage, window.first_step), [])
        return _Recording(window, meter, batches, feed, Work(*meter.totals), batches_in_last_step)

    def _record_batch(self, run: Run, recording: _Recording, work: Work) -> None:
        operators = self._counter.take()
        window = recording.window
        if window.hints.get("retry") and window.batches + 1 >= _BATCHES_IN_A_RETRY:
            window.is_full = True
        if run.stage == recording.meter.stage:
            recording.batches[run.activity().step].append(_Counted(work, operators))

    def _conclude(self, run: Run, recording: _Recording) -> None:
        """Report what a window has counted, or ask for another if that is too little."""
        window = recording.window
        stage = recording.meter.stage
        whole_steps = _take_whole_steps(recording)
        if stage == "train":
            self._unfinished = {(stage, step): begun for step, begun in recording.batches.items()}

        if whole_steps:
            self._report_whole_steps(run, recording, whole_steps)
            return
        if (window.allowance or window.is_full) and not run.crash:
            batches = _typical(recording.batches[window.last_step])
            if batches:
                self._report_part_of_a_step(run, recording, batches)
                return
        if self._retries_left and stage == "train" and not (run.crash or self._awaits_retry):
            self._retries_left -= 1
            self._awaits_retry = run.request_window("flops", 1, {"retry": True})

    def _report_whole_steps(
        self,
        run: Run,
        recording: _Recording,
        steps: list[list[_Counted]],
    ) -> None:
        meter = recording.meter
        if meter.stage == "train":
            self._awaits_retry = False
            self._partly_counted = None
        counted = _sum(itertools.chain.from_iterable(steps))
        self._learn(run, meter, counted)
        per_step = counted.operators.flops.total() / len(steps)
        _write_operators(recording, counted, len(steps), per_step)
        self._report_step(meter, counted.work.scaled(1, len(steps)))

    def _report_part_of_a_step(
        self,
        run: Run,
        recording: _Recording,
        batches: list[_Counted],
    ) -> None:
        """Report a step whose window ended after a few batches. Its others are taken to cost as much for their size."""
        meter = recording.meter
        if meter.stage == "train":
            self._awaits_retry = False
        counted = _sum(batches)
        self._learn(run, meter, counted)
        per_step = None
        if recording.batches_in_last_step is not None:
            flops = counted.operators.flops.total()
            per_step = recording.batches_in_last_step * flops / counted.work.batches
        _write_operators(recording, counted, 0, per_step)
        step = recording.window.last_step
        self._partly_counted = _PartlyCounted(step, meter, recording.feed, recording.work_before)

    def _learn(self, run: Run, meter: Meter, counted: _Counted) -> None:
        """Store the count and the device's peak in the meter, which scales them to the stage's later work."""
        work, operators = counted
        formula = meter.by_formula(work)
        if meter.gpt and not formula:
            run.warn("the formula found no tokens in the batch: set batch_size, and sequence_length in gpt.")
        if operators.gaps:
            _warn_of_a_gap(run, min(operators.gaps), has_formula=bool(formula))

        flops = 0 if operators.gaps and formula else operators.flops.total()
        meter.last_count = Traced(flops, work) if flops else None
        if meter.last_count or operators.gaps:
            meter.traced = meter.last_count
        if not self._options.peak_tflops:
            from fkat_flops._tracer import hardware_of_weights

            hardware = operators.by_hardware or hardware_of_weights(run.bridge.model)
            meter.peak = blended_peak(hardware)

    def _report_if_ended(self, partly: _PartlyCounted) -> None:
        meter = partly.meter
        for step in partly.feed.read():
            if step.stage == meter.stage and step.number == partly.number:
                self._partly_counted = None
                work = Work(*meter.totals).since(partly.work_before)
                self._report_step(meter, work.scaled(step.batches, work.batches))

    def _report_step(self, meter: Meter, work: Work) -> None:
        if self._reporter:
            self._reporter.report_step(meter, work)


def _take_whole_steps(recording: _Recording) -> list[list[_Counted]]:
    """Remove the steps that have ended, and return the batches of those that were counted from start to end."""
    whole_steps = []
    for step in recording.feed.read():
        if step.stage == recording.meter.stage:
            batches = recording.batches.pop(step.number, [])
            if len(batches) == step.batches:
                whole_steps.append(batches)
    return whole_steps


def _typical(batches: list[_Counted]) -> list[_Counted]:
    """The batches to extrapolate from: all but the first, or a lone one if it has samples.

    Without a loader, a batch is seen to end only when the next backward begins, so the first has two forwards.
    """
    return batches[1:] or [batch for batch in batches if batch.work.samples]


def _sum(batches: Iterable[_Counted]) -> _Counted:
    work = Work()
    operators = Count()
    for batch in batches:
        work = work.plus(batch.work)
        operators += batch.operators
    return _Counted(work, operators)


def _warn_of_a_gap(run: Run, reason: str, has_formula: bool) -> None:
    outcome = "products that the compiler has fused are missed"
    if has_formula:
        outcome = "the formula's figure is used"
    run.warn(f"a compiled graph cannot be counted, as it {reason}, so {outcome}.")


def _write_operators(
    recording: _Recording,
    counted: _Counted,
    steps: int,
    per_step: float | None,
) -> None:
    if not counted.operators.calls and not counted.operators.gaps:
        return
    report = {
        "flops_per_step": per_step,
        "steps": steps,
        "batches": counted.work.batches,
        "peak": recording.meter.peak,
        **counted.operators.table(),
    }
    (recording.window.folder / _summary.OPERATORS).write_text(json.dumps(report, indent=1))
