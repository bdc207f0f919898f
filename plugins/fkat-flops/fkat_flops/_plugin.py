"""Counts one step's FLOPs in a window, and turns every batch's size and every step's time into rates."""

import contextlib
import json
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import attrs

from fkat_core import Run, Seconds, Stage, Timer, Window, hookimpl, option
from fkat_flops import _gpt
from fkat_flops._all_ranks import AllRanks
from fkat_flops._batches import size_of
from fkat_flops._count import Count
from fkat_flops._meter import Meter, Traced, Work
from fkat_flops._peaks import blended_peak

if TYPE_CHECKING:
    from fkat_flops._tracer import Tracer

_RETRIES = 3
_PATIENCE = 1.5  # for the other ranks' last figures


class _Batch(NamedTuple):
    work: Work
    operators: Count


class Flops:
    """Reports FLOPs for a step, FLOP/s and MFU, and samples and tokens a second."""

    exclusive = ("dispatch mode",)
    # A schedule counts the steps of the stages that it names.
    default_schedule = (
        "cycle wait=1 active=1 repeat=1 and (stage train or stage validation or stage test or stage predict)"
    )

    @attrs.frozen
    class Options:
        trace: bool = option(True, "Count the operators of the window's steps")
        compiled: Literal["eager", "compiled"] = option(
            "eager", "How compiled code runs while it is counted. Left compiled, its fused products are missed"
        )
        formula: bool = option(False, "Apply the GPT formula, with sizes from the model's config")
        gpt: dict[str, Any] = option({}, "Sizes for the formula: layers, hidden, heads, vocab, kv_heads, ffn, ...")
        gpt_config: Path | None = option(None, "A Hugging Face or Megatron config in JSON, for the formula")
        peak_tflops: float | None = option(None, "One device's dense peak in TFLOP/s, for MFU", minimum=1e-9)
        model_parallel: int = option(1, "How many ranks share one copy of the model and its batches", minimum=1)
        batch_size: int | None = option(None, "The samples in a batch, if its shapes do not tell", minimum=1)
        interval: Seconds = option(10.0, "How often rates are reported", minimum=0.01)

        def __attrs_post_init__(self) -> None:
            self.sizes()
            if not (self.trace or self.wants_formula) and self.peak_tflops:
                raise ValueError("peak_tflops needs a count of FLOPs, so turn on trace or formula")

        @property
        def wants_formula(self) -> bool:
            return bool(self.formula or self.gpt or self.gpt_config)

        def sizes(self) -> dict[str, Any]:
            return (_gpt.sizes_in_file(self.gpt_config) if self.gpt_config else {}) | _gpt.checked_sizes(self.gpt)

    def __init__(self, options: Options) -> None:
        self._options = options
        self._batch_size = options.batch_size
        self._meters = {stage: Meter(stage, options.model_parallel) for stage in get_args(Stage)}
        self._open_meters: list[Meter] = []
        self._meter: Meter | None = None  # None in a job without torch
        self._timer: Timer | None = None
        self._lock = threading.Lock()
        self._latest: dict[str, float] = {}
        self._stages_ended = self._stages_exchanged = 0
        self._retries, self._retry = _RETRIES, False
        self._unfinished: dict[tuple[Stage, int], list[_Batch]] = {}
        self._window_batches: dict[int, list[_Batch]] | None = None  # by step, while a window is open
        self._tracer: Tracer | None = None
        self._lingering: list[tuple[Tracer, Stage | None]] = []  # stopped, but still on torch's mode stack

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        meter = self._meters[stage]
        self._open_meters.append(meter)
        if "torch" not in sys.modules:
            return
        if self._timer is None:
            self._feed, self._all_ranks = run.step_feed(), AllRanks(run, self._options.model_parallel)
            self._timer = run.every(self._options.interval, lambda: self._tick(run))
        with self._lock:
            self._meter, meter.at_start = meter, meter.read()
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
        samples, tokens = size_of(batch)
        samples = self._batch_size or samples
        pairs = tokens and tokens * tokens // (samples or 1)
        batches, all_samples, all_tokens, all_pairs = meter.totals
        meter.totals = batches + 1, all_samples + samples, all_tokens + tokens, all_pairs + pairs
        if self._window_batches is not None:
            count = self._tracer.take() if self._tracer else Count()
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
        with self._lock:
            self._meter = self._open_meters[-1] if self._open_meters else None
            self._time_new_steps()
            meter.at_last_report = meter.read()
            self._log(run, meter.metrics(meter.at_start, meter.at_last_report))
            self._stages_ended += not self._open_meters
        if run.world_size > 1:
            self._timer.trigger()

    @hookimpl
    def on_crash(self) -> None:
        self._open_meters.clear()  # no on_stage_end follows, and the script may catch the error and go on

    @hookimpl
    def on_finish(self, run: Run) -> None:
        self._remove_tracers(run)
        if self._timer and not run.crash and self._stages_exchanged < self._stages_ended:
            self._exchange(run)

    @contextlib.contextmanager
    def _count(self, run: Run, window: Window) -> Iterator[None]:
        feed, stage = run.step_feed(), window.stage
        feed.read(0)
        # A validation may cut a step in two, and then the window opens again for the rest.
        batches = defaultdict(list, {window.first_step: self._unfinished.pop((stage, window.first_step), [])})
        with contextlib.ExitStack() as undo:
            if self._options.trace:
                self._start_tracer(run, undo)
            self._window_batches, self._window_stage = batches, stage
            undo.callback(setattr, self, "_window_batches", None)
            yield
        ended = [(step, batches.pop(step.number, [])) for step in feed.read() if step.stage == stage]
        if stage == "train":
            self._unfinished = {(stage, number): begun for number, begun in batches.items()}
        if whole := [seen for step, seen in ended if len(seen) == step.batches]:
            self._retry &= stage != "train"
            self._report_count(run, window, [batch for step in whole for batch in step], len(whole))
        elif self._retries and stage == "train" and not (run.crash or self._retry):
            self._retries -= 1
            self._retry = run.request_window("flops", 1, {"retry": True})

    def _start_tracer(self, run: Run, undo: contextlib.ExitStack) -> None:
        from fkat_flops import _eager
        from fkat_flops._tracer import Tracer

        if self._options.compiled == "eager" and _eager.has_compiled_flex_attention():
            run.warn("the model uses flex attention, so it stays compiled, and the count misses its fused products.")
        elif self._options.compiled == "eager":
            undo.enter_context(_eager.compiled_code_runs_eagerly())
        self._tracer = tracer = Tracer()
        tracer.start()
        undo.callback(self._remove_tracers, run)
        undo.callback(self._lingering.append, (tracer, run.stage))
        undo.callback(setattr, self, "_tracer", None)

    def _remove_tracers(self, run: Run) -> None:
        """A plain loop's validation may cut a window short from inside any `with` block, so the mode waits for it."""
        is_plain = run.bridge.trainer is None
        self._lingering[:] = [
            (tracer, stage)
            for tracer, stage in self._lingering
            if not tracer.stop(may_leave=not is_plain or run.stage in (stage, None))
        ]

    def _report_count(self, run: Run, window: Window, batches: list[_Batch], steps: int) -> None:
        meter, count, work = self._meters[self._window_stage], Count(), Work()
        for batch in batches:
            count, work = count + batch.operators, work.plus(batch.work)
        traced, formula = count.flops.total(), meter.by_formula(work)
        if meter.gpt and not formula:
            run.warn("the formula found no tokens in the batch: set batch_size, and sequence_length in gpt.")
        if traced:
            meter.traced = Traced(traced, work)
        if not self._options.peak_tflops:
            from fkat_flops._tracer import hardware_of_weights

            meter.peak = blended_peak(count.by_hardware or hardware_of_weights(run.bridge.model))
        per_step = (traced or formula) / steps
        metrics = {meter.name("flops", "step"): per_step, meter.name("flops", "formula_step"): formula / steps}
        if not self._meters["train"].totals[0]:  # a job that only evaluates has no other kind of step
            metrics["flops/step"] = per_step
        with self._lock:
            self._log(run, {name: value for name, value in metrics.items() if value})
        if count.calls:
            heading = {"flops_per_step": traced / steps, "steps": steps, "batches": work.batches, "peak": meter.peak}
            (window.folder / "operators.json").write_text(json.dumps(heading | count.table(), indent=1))
        if self._timer and run.world_size > 1:
            self._timer.trigger()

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

    def _exchange(self, run: Run) -> None:
        with self._lock:
            latest, ended = dict(self._latest), self._stages_ended
        if run.world_size > 1 and latest and not run.bridge.single_process:
            self._all_ranks.exchange(latest, ended, _PATIENCE if ended > self._stages_exchanged else 0)
        self._stages_exchanged = ended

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
