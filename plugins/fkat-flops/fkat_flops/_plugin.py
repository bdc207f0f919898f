"""Counts one step's FLOPs in a window, and turns every batch's size and every step's time into rates."""

import contextlib
import json
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from fkat_core import Run, RunFolder, Section, Stage, StepFeed, Timer, Window, hookimpl
from fkat_flops import _gpt, _options, _summary
from fkat_flops._all_ranks import AllRanks
from fkat_flops._count import Count
from fkat_flops._meter import Meter, Traced, Work
from fkat_flops._peaks import blended_peak

if TYPE_CHECKING:
    from fkat_flops._compiled import CompiledCalls
    from fkat_flops._tracer import Tracer

_RETRIES = 3
_BATCHES_IN_A_RETRY = 4


class _Batch(NamedTuple):
    work: Work
    operators: Count


class _PartlyCounted(NamedTuple):
    """A step whose window closed before its last batch."""

    meter: Meter
    number: int
    work_before: Work
    feed: StepFeed


def _typical(batches: list[_Batch]) -> list[_Batch]:
    """Without a loader, a batch is seen to end only when the next backward begins, so the first has two forwards."""
    return batches[1:] or [batch for batch in batches if batch.work.samples]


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
        self._timer: Timer | None = None
        self._lock = threading.Lock()
        self._latest: dict[str, float] = {}
        self._ends: dict[str, int] = {}  # of each stage that has begun
        self._partly_counted: _PartlyCounted | None = None
        self._retries, self._retry = _RETRIES, False
        self._unfinished: dict[tuple[Stage, int], list[_Batch]] = {}
        self._window_batches: dict[int, list[_Batch]] | None = None  # by step, while a window is open
        self._tracer: Tracer | None = None
        self._compiled: CompiledCalls | None = None
        self._lingering: list[tuple[Tracer, Stage | None]] = []  # stopped, but still on torch's mode stack

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        meter = self._meters[stage]
        self._open_meters.append(meter)
        if "torch" not in sys.modules:
            return
        if self._timer is None:
            from fkat_flops._batches import size_of

            self._size_of = size_of
            self._feed, self._all_ranks = run.step_feed(), AllRanks(run, self._options.model_parallel)
            self._timer = run.every(self._options.interval, lambda: self._tick(run), own_thread=False)
        with self._lock:
            self._meter, meter.at_start = meter, meter.read()
            is_new, self._ends[stage] = stage not in self._ends, self._ends.get(stage, 0)
        if is_new and run.world_size > 1:
            self._timer.trigger()
        if self._options.peak_tflops:
            meter.peak = self._options.peak_tflops * 1e12
        if self._options.wants_formula and meter.gpt is None:
            try:
                sizes = {} if self._options.gpt_config else _gpt.sizes_in_model(run.bridge.model)
                meter.gpt = _gpt.build(sizes | self._options.sizes())
            except ValueError as problem:
                run.warn(f"{problem}.")

    @hookimpl
    def on_batch(self, run: Run, batch: Any) -> None:
        if (meter := self._meter) is None:
            return
        if self._partly_counted:
            self._report_if_ended(run, self._partly_counted)
        samples, tokens = self._size_of(batch)
        samples = self._batch_size or samples
        pairs = tokens and tokens * tokens // (samples or 1)
        batches, all_samples, all_tokens, all_pairs = meter.totals
        meter.totals = batches + 1, all_samples + samples, all_tokens + tokens, all_pairs + pairs
        if self._window_batches is not None:
            count = self._tracer.take() if self._tracer else Count()
            if self._compiled:
                count += self._compiled.take()
            if self._window.hints.get("retry") and self._window.batches + 1 >= _BATCHES_IN_A_RETRY:
                self._window.is_full = True
            if run.stage == self._window_stage:
                self._window_batches[run.activity().step].append(_Batch(Work(1, samples, tokens, pairs), count))
        elif self._lingering:
            self._remove_tracers(run)

    @hookimpl
    def on_schedule_fire(self, run: Run, window: Window) -> contextlib.AbstractContextManager[None] | None:
        if window.hints.get("retry"):
            is_needed, self._retry = self._retry, False
            if not is_needed:
                return None
        has_work = self._meter and (self._options.trace or self._options.wants_formula)
        return self._count(run, window) if has_work else None

    @hookimpl
    def on_stage_end(self, run: Run) -> None:
        meter = self._open_meters.pop()
        if self._timer is None:
            return
        self._remove_tracers(run)
        if self._partly_counted:
            self._report_if_ended(run, self._partly_counted)
        with self._lock:
            self._meter = self._open_meters[-1] if self._open_meters else None
            self._time_new_steps()
            meter.at_last_report = meter.read()
            self._log(run, meter.metrics(meter.at_start, meter.at_last_report))
            self._ends[meter.stage] = self._ends.get(meter.stage, 0) + 1
        if run.world_size > 1:
            self._timer.trigger()

    @hookimpl
    def on_crash(self) -> None:
        self._open_meters.clear()  # no on_stage_end follows, and the script may catch the error and go on
        self._partly_counted = None

    @hookimpl
    def on_finish(self, run: Run) -> None:
        self._remove_tracers(run)
        if self._timer and not run.crash:
            self._timer.cancel()  # or a tick might log after the last totals
            self._exchange(run, self._options.wait_for_ranks)

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    @contextlib.contextmanager
    def _count(self, run: Run, window: Window) -> Iterator[None]:
        feed, stage = run.step_feed(), window.stage
        meter, earlier = self._meters[stage], [step for step in feed.read(64) if step.stage == stage]
        work_before = Work(*meter.totals)
        # A validation may cut a step in two, and then the window opens again for the rest.
        batches = defaultdict(list, {window.first_step: self._unfinished.pop((stage, window.first_step), [])})
        rivals: list[object] = []
        with contextlib.ExitStack() as undo:
            if self._options.trace:
                self._start_tracer(run, window, undo)
            if self._tracer and (window.allowance or window.hints.get("retry")):
                undo.enter_context(self._tracer.giving_way_to_profilers(rivals))
            self._window, self._window_stage, self._window_batches = window, stage, batches
            undo.callback(setattr, self, "_window_batches", None)
            yield
        if rivals:
            batches.clear()
            run.warn("the job's own torch profiler was running, so a step is not counted. FKAT_FLOPS_SCHEDULE insists.")
        ended = [(step, batches.pop(step.number, [])) for step in feed.read() if step.stage == stage]
        if stage == "train":
            self._unfinished = {(stage, number): begun for number, begun in batches.items()}
        if whole := [seen for step, seen in ended if len(seen) == step.batches]:
            self._retry &= stage != "train"
            self._partly_counted = None if stage == "train" else self._partly_counted
            count, work = self._learn(run, meter, [batch for step in whole for batch in step])
            self._write_operators(window, meter, count, work, len(whole), count.flops.total() / len(whole))
            self._report_step(run, meter, Work(*(amount / len(whole) for amount in work)))
        elif (window.allowance or window.is_full) and not run.crash and (begun := _typical(batches[window.last_step])):
            # A default window ends after a few batches. The step's others are taken to cost as much for their size.
            self._retry &= stage != "train"
            count, work = self._learn(run, meter, begun)
            usual = earlier[-1].batches * count.flops.total() / work.batches if earlier else None
            self._write_operators(window, meter, count, work, 0, usual)
            self._partly_counted = _PartlyCounted(meter, window.last_step, work_before, feed)
        elif self._retries and stage == "train" and not (run.crash or self._retry):
            self._retries -= 1
            self._retry = run.request_window("flops", 1, {"retry": True})

    def _start_tracer(self, run: Run, window: Window, undo: contextlib.ExitStack) -> None:
        from fkat_flops import _eager
        from fkat_flops._tracer import Tracer
        from fkat_torch.dynamo import running_eagerly, would_notice_a_dispatch_mode

        is_unasked = window.allowance or window.hints.get("retry")
        if is_unasked and self._options.compiled != "eager" and would_notice_a_dispatch_mode():
            run.budget.leave_out("the count of operators, for which this version of torch would compile again.")
            return
        if self._options.compiled == "eager" and _eager.has_compiled_flex_attention():
            run.warn("the model uses flex attention, so it stays compiled, and the count misses its fused products.")
        elif self._options.compiled == "eager":
            undo.enter_context(running_eagerly())
        elif self._options.compiled == "graph" and "torch._dynamo" in sys.modules:
            from fkat_flops._compiled import CompiledCalls

            undo.callback(setattr, self, "_compiled", None)
            self._compiled = CompiledCalls()
            undo.enter_context(self._compiled.following())
        self._tracer = tracer = Tracer(self._compiled.seen_by_current_pass if self._compiled else None)
        undo.callback(self._remove_tracers, run)
        undo.callback(self._lingering.append, (tracer, run.stage))
        undo.callback(setattr, self, "_tracer", None)
        tracer.start()

    def _remove_tracers(self, run: Run) -> None:
        """A plain loop's validation may cut a window short from inside any `with` block, so the mode waits for it."""
        is_plain = run.bridge.trainer is None
        self._lingering[:] = [
            (tracer, stage)
            for tracer, stage in self._lingering
            if not tracer.stop(may_leave=not is_plain or run.stage in (stage, None))
        ]

    def _learn(self, run: Run, meter: Meter, batches: list[_Batch]) -> tuple[Count, Work]:
        """From now on, the stage's work is turned into FLOPs as these batches' was."""
        count, work = Count(), Work()
        for batch in batches:
            count, work = count + batch.operators, work.plus(batch.work)
        formula = meter.by_formula(work)
        if meter.gpt and not formula:
            run.warn("the formula found no tokens in the batch: set batch_size, and sequence_length in gpt.")
        if count.gaps:
            outcome = "the formula's figure is used" if formula else "products that the compiler has fused are missed"
            run.warn(f"a compiled graph cannot be counted, as it {min(count.gaps)}, so {outcome}.")
        traced = 0 if count.gaps and formula else count.flops.total()
        meter.last_count = Traced(traced, work) if traced else None
        meter.traced = meter.last_count or (None if count.gaps else meter.traced)
        if not self._options.peak_tflops:
            from fkat_flops._tracer import hardware_of_weights

            meter.peak = blended_peak(count.by_hardware or hardware_of_weights(run.bridge.model))
        return count, work

    def _report_if_ended(self, run: Run, partly: _PartlyCounted) -> None:
        for step in partly.feed.read():
            if (step.stage, step.number) == (partly.meter.stage, partly.number):
                self._partly_counted, work = None, Work(*partly.meter.totals).since(partly.work_before)
                self._report_step(run, partly.meter, Work(*(amount * step.batches / work.batches for amount in work)))

    def _report_step(self, run: Run, meter: Meter, work: Work) -> None:
        formula = meter.by_formula(work)
        per_step = meter.last_count.scaled_to(work) if meter.last_count else formula
        metrics = {meter.name("flops", "step"): per_step, meter.name("flops", "formula_step"): formula}
        if not self._meters["train"].totals[0]:  # a job that only evaluates has no other kind of step
            metrics["flops/step"] = per_step
        with self._lock:
            self._log(run, {name: value for name, value in metrics.items() if value})
        if self._timer and run.world_size > 1:
            self._timer.trigger()

    def _write_operators(
        self, window: Window, meter: Meter, count: Count, work: Work, steps: int, per_step: float | None
    ) -> None:
        if count.calls or count.gaps:
            heading = {"flops_per_step": per_step, "steps": steps, "batches": work.batches, "peak": meter.peak}
            (window.folder / _summary.OPERATORS).write_text(json.dumps(heading | count.table(), indent=1))

    def _tick(self, run: Run) -> None:
        with self._lock:
            self._time_new_steps()
            for meter in self._open_meters.copy():
                now, earlier = meter.read(), meter.at_last_report
                # While a profiler records every step there are no rates, but the totals still move.
                if now.timed_batches > earlier.timed_batches or now.work.batches > earlier.work.batches + 100:
                    self._log(run, meter.metrics(earlier, now))
                    meter.at_last_report = now
        self._exchange(run)

    def _exchange(self, run: Run, last_wait: float | None = None) -> None:
        with self._lock:
            latest, ends = dict(self._latest), dict(self._ends)
        if run.world_size > 1 and not run.bridge.single_process:
            self._all_ranks.exchange(latest, ends, last_wait)

    def _time_new_steps(self) -> None:
        table, meters = self._feed.table(), list(self._meters.values())
        columns = map(table.column, ("stage", "profiled", "batches", "seconds"))
        for stage, profiled, batches, seconds in zip(*columns, strict=True):
            meter = meters[stage]
            if meter.is_warm and not profiled:
                meter.timed_batches += batches
                meter.timed_seconds += seconds
            meter.is_warm = True  # a stage's first step loads kernels and compiles

    def _log(self, run: Run, metrics: dict[str, float]) -> None:
        self._latest |= metrics
        run.log_metrics(metrics, step=run.step)
