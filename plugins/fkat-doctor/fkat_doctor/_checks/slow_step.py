"""slow_step: a step that stood still at one place."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from fkat_core import Finding, Frame, Phase, Step, format_seconds
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, top_lines, typical_of
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.stacks import ROUTINE
from fkat_doctor._evidence.statistics import quantile
from fkat_doctor._evidence.steps import OWN_PHASES

# The steps that a long one is compared with.
_BEFORE, _AFTER = 24, 8
_JUST_BEFORE, _FEWEST_NEIGHBOURS, _ENOUGH_NEIGHBOURS = 3, 3, 16
_WAIT_SECONDS, _WAIT_STEPS = 5, 16  # how long those after it are waited for, the latter in its own length
_SPREAD_QUANTILE, _TIMES_THE_SPREAD = 0.7, 3

# Shares of the excess, which is what the step took beyond the usual.
_GC_SHARE = 0.5
_AT_LINE_SHARE, _AT_WORKER_LINE_SHARE = 0.5, 0.25
_WORKERS_BUSY_SHARE = 0.5
_BOTH_PASSES_SHARE = 0.15

# In multiples of `min_pause`. The net excess leaves out what the machine is to blame for.
_LEAST_OWN_EXCESS = 0.8  # without routine work and waits for other ranks; also in multiples of the usual step
_LEAST_NET_EXCESS = 0.4
_WORKER_EXCESS_WITHOUT_A_LINE = 3
_GC_MARGIN = 0.5
_EPOCH_START_MARGIN = 3

# What is put down to the machine.
_QUEUE_MARGIN = 1.25
_MOST_WORKER_QUEUE_SHARE = 0.9
_BUSY_MACHINE = 0.2  # the share of the time spent waiting for a core
_DISCOUNT_WHEN_QUIET, _DISCOUNT_WHEN_BUSY = 4, 12  # divisors, for a pause inside a library or over many lines

# What is usual.
_USUAL_COLLECTION = 0.5  # with torch and a trainer imported, any job has a full collection this long now and then
_TIMES_EARLIER_EPOCH_STARTS = 3
_INPUT_QUANTILE, _INPUT_QUANTILE_WITH_WORKERS = 0.8, 1.0
_COMMON_WAIT_SHARE = 1 / 3  # of this step's wait for input

# From pauses to findings.
_MOST_LINES, _MOST_STEPS_LISTED = 12, 10
_TIMES_TO_REPLACE = 2  # how much longer a pause must be to displace a line, or to become a line's example
_LEAST_RUN_SHARE = 0.001
_FEWEST_REPEATS, _REPEATS_RUN_SHARE = 3, 0.1  # for pauses of which none convinces by itself

_CAUSES = {"gc": " for garbage collection", "compile": " for recompilation", "workers": " for a DataLoader worker"}
_ADVICE = {
    "gc": "Call gc.freeze() once the data and the model are loaded, keep fewer Python objects alive, and drop "
    "any gc.collect() from the loop.",
    "compile": "Run with TORCH_LOGS=recompiles to see which guard failed. Pad batches to a few shapes, or compile "
    "with dynamic=True.",
    "workers": "Find out what is special about this sample or file. A larger prefetch_factor hides short stalls.",
    "": "Move this work off the training thread, or do it less often.",
}


class _Pause(NamedTuple):
    step: int
    seconds: float
    phase: Phase
    cause: str
    line: Frame | None
    details: list[str]
    convincing: bool
    """It deserves a finding even if it never happens again."""


class _PausesAtLine:
    def __init__(self, first: _Pause) -> None:
        self.first = first
        self.steps: list[int] = []
        self.count = 0
        self.seconds = 0.0
        self.is_reported = False


class SlowStep(Check):
    order = 50
    needs = ("input_bound",)

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._waiting: list[Step] = []
        self._by_line: dict[object, _PausesAtLine] = {}

    def check(self, final: bool, earlier: Results) -> Result:
        """A step is judged once some have followed it, as it may be the first of a slowdown."""
        findings, input_bound = [], earlier["input_bound"].suspected_phase == "input"
        self._waiting += self.evidence.new_long_steps
        while self._waiting:
            step = self._waiting[0]
            before, after = self.evidence.steps.around(step.time, _BEFORE, _AFTER)
            enough = len(after) == _AFTER and len(before) + len(after) >= _ENOUGH_NEIGHBOURS
            if not (final or enough or time.monotonic() - step.time > _WAIT_SECONDS + _WAIT_STEPS * step.seconds):
                break
            if not final and self.evidence.sampler.until < step.time:
                if step.seconds > 2 * self.evidence.usual_step:
                    self.evidence.sampler.hurry()
                break
            del self._waiting[0]
            if (pause := self._explain(step, before, after, input_bound)) and (finding := self._count(pause)):
                findings.append(finding)
        if final:  # with the step that the summary will show
            findings = [self._finding(known) for known in self._by_line.values() if known.is_reported]
        return Result(findings)

    def _median_step(self) -> float:
        """With its waits for other ranks, as at the head of the summary."""
        return quantile(self.evidence.steps.recent["seconds"])

    def _explain(self, step: Step, before: range, after: range, input_bound: bool) -> _Pause | None:
        evidence, steps, min_pause = self.evidence, self.evidence.steps, self.evidence.min_pause
        neighbours = [*before, *after]
        if len(neighbours) < _FEWEST_NEIGHBOURS:
            return None
        long_enough = [side for side in (before, before[-_JUST_BEFORE:], after) if len(side) >= _FEWEST_NEIGHBOURS]
        sides: Sequence[Sequence[int]] = long_enough or [neighbours]
        usual = max(quantile(map(steps.own_seconds, side)) for side in sides)
        ignored = self._ignored_phases(step, neighbours, input_bound)
        grown = {
            phase: step.phases[phase] - quantile(steps.recent[phase][index] for index in neighbours)
            for phase in OWN_PHASES
            if phase not in ignored
        }
        excess = min(sum(grown.values()), sum(step.phases[phase] for phase in OWN_PHASES) - usual)
        spread = quantile(map(steps.own_seconds, neighbours), _SPREAD_QUANTILE) - usual
        if excess < max(min_pause, usual, self._median_step(), _TIMES_THE_SPREAD * spread):
            return None
        start = step.time - step.seconds
        samples = [sample for sample in self._samples(start, step.time) if sample.phase in grown]
        suspects = [
            sample for sample in samples if sample.site.doing not in ROUTINE and not evidence.is_waiting(sample)
        ]
        excess -= seconds_of(samples) - seconds_of(suspects)
        if evidence.device.is_in_use:  # which may have had work for some of the pause, or all of it
            suspects = [sample for sample in suspects if not sample.is_hidden]
            excess, usual = min(excess, seconds_of(suspects)), max(usual, evidence.device.usual_step())
        lines = by_line(suspects)
        line, at_line = hottest(lines)
        if excess < _LEAST_OWN_EXCESS * max(min_pause, usual) or not (sample := typical_of(suspects, line)):
            return None

        lost = evidence.contention.between(start, step.time)
        collecting = seconds_of(sample for sample in suspects if sample.site.doing == "gc")
        cause = sample.site.doing if sample.site.doing in _CAUSES else ""
        cause = "gc" if collecting > excess * _GC_SHARE and cause != "compile" else cause
        net = excess - min(lost.queued, excess * lost.share * _QUEUE_MARGIN)
        if cause == "workers":
            profile = evidence.workers.between(start, step.time)
            in_worker, at_line = hottest(profile.lines)
            busy_seconds = profile.busy * profile.seconds
            was_busy = busy_seconds > excess * _WORKERS_BUSY_SHARE if profile.seconds else len(before) == _BEFORE
            if at_line > excess * _AT_WORKER_LINE_SHARE:
                line, lines = in_worker, profile.lines
            elif excess < _WORKER_EXCESS_WITHOUT_A_LINE * min_pause or not was_busy:
                return None  # a worker that was still starting, or had no core
            net -= min(profile.queued * profile.seconds, _MOST_WORKER_QUEUE_SHARE * net)
        elif not cause:
            if _is_more_work(grown, excess):
                return None
            if not sample.site.direct or at_line < excess * _AT_LINE_SHARE:  # which is more often the machine's doing
                net -= collecting + lost.to_fkat / (1 - lost.share)
                net /= _DISCOUNT_WHEN_QUIET if lost.share < _BUSY_MACHINE else _DISCOUNT_WHEN_BUSY
        if net < _LEAST_NET_EXCESS * min_pause:
            return None
        automatic = cause == "gc" and not (line and "collect(" in line.source)
        details = [f"The step took {format_seconds(step.seconds)}", *top_lines(lines, "the sampled time")]
        if cause == "gc":
            details.append(f"Full garbage collections took about {format_seconds(collecting)} of it")
        convincing = not automatic or net > _USUAL_COLLECTION + _GC_MARGIN * min_pause
        return _Pause(sample.step, excess, sample.phase, cause, line, details, convincing)

    def _ignored_phases(self, step: Step, neighbours: list[int], input_bound: bool) -> tuple[Phase, ...]:
        steps = self.evidence.steps
        if step.first_of_epoch:  # workers start, buffers fill and hooks run, though for no longer than the last time
            earlier = [seconds for ended, seconds in steps.epoch_starts if ended < step.time]
            allowed = _TIMES_EARLIER_EPOCH_STARTS * max(earlier, default=math.inf)
            if step.phases["input"] + step.phases["other"] < allowed + _EPOCH_START_MARGIN * self.evidence.min_pause:
                return ("input", "other") if step.phases["forward"] else ("input",)
        # With N workers that cannot keep up, it is every Nth step that waits.
        share = _INPUT_QUANTILE_WITH_WORKERS if self.evidence.workers.most else _INPUT_QUANTILE
        common_wait = quantile((steps.recent["input"][index] for index in neighbours), share)
        return ("input",) if input_bound and common_wait > step.phases["input"] * _COMMON_WAIT_SHARE else ()

    def _samples(self, start: float, end: float) -> list[Sample]:
        samples = self.evidence.samples.between(start, end)
        return [sample._replace(seconds=min(sample.seconds, end - start)) for sample in samples]

    def _count(self, pause: _Pause) -> Finding | None:
        # A collection strikes at whichever line happens to allocate.
        key = "gc" if pause.cause == "gc" else pause.line and (pause.line.file, pause.line.line)
        if key not in self._by_line and len(self._by_line) >= _MOST_LINES:
            cheapest = min(self._by_line, key=lambda known: self._by_line[known].seconds)
            if self._by_line[cheapest].seconds > pause.seconds / _TIMES_TO_REPLACE:
                return None
            del self._by_line[cheapest]
        known = self._by_line.setdefault(key, _PausesAtLine(pause))
        if pause.seconds > _TIMES_TO_REPLACE * known.first.seconds and not known.first.convincing:
            known.first = pause
        known.count, known.seconds = known.count + 1, known.seconds + pause.seconds
        known.steps = [*known.steps[: _MOST_STEPS_LISTED - 1], pause.step]
        share = known.seconds / (time.monotonic() - self.evidence.began)
        first = known.first
        is_habit = known.count >= _FEWEST_REPEATS and share > _REPEATS_RUN_SHARE
        if share < _LEAST_RUN_SHARE or not (first.convincing or pause.convincing or is_habit):
            return None
        known.is_reported = True
        return self._finding(known)

    def _finding(self, known: _PausesAtLine) -> Finding:
        first = known.first
        usual = self.evidence.device.usual_step() or self._median_step()
        message = (
            f"Step {first.step} paused for {format_seconds(first.seconds)}{_CAUSES.get(first.cause, '')}, "
            f"where a step takes {format_seconds(usual)}."
        )
        details = first.details
        if known.count > 1:
            message += f" {known.count} such pauses have cost {format_seconds(known.seconds)}."
            details = [*details, f"It happened at steps {', '.join(map(str, known.steps))}"]
        return Finding(
            "slow_step",
            message,
            self.evidence.run.rank,
            first.step,
            phase=first.phase,
            advice=_ADVICE[first.cause],
            evidence=details,
            cost=known.seconds,
            key="garbage collection" if first.cause == "gc" else None,
            **location_fields(first.line),
        )


def _is_more_work(grown: dict[Phase, float], excess: float) -> bool:
    """A large batch, like a slow moment of the machine, lengthens both passes."""
    return min(grown.get("forward", 0), grown.get("backward", 0)) > _BOTH_PASSES_SHARE * excess
