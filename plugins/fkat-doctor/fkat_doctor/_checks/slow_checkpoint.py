"""slow_step: a checkpoint that took far longer than the job's others. It may fall within a step or between two."""

import time
from collections import deque
from typing import NamedTuple

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, top_lines, typical_of
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.statistics import quantile

_TOO_SHORT_TO_SAMPLE = 0.05  # so its time is taken from the step's record
_CHECKPOINTS_KEPT = 32
_FEWEST_TO_COMPARE = 4

# In multiples of `min_pause`: the checkpoint's length, and its excess over the others.
_SHORTEST = 2
_EXCESS_DIRECT, _EXCESS_IN_LIBRARY = 1.5, 4

_TIMES_THE_OTHERS, _TIMES_A_STEP = 4, 2
_ONLY_ONE_TIMES_A_STEP, _ONLY_ONE_RUN_SHARE = 20, 0.1  # where there is no other to compare it with


class _Checkpoint(NamedTuple):
    step: int
    seconds: float
    net: float
    """The seconds that were not spent waiting for a core."""
    lines: dict[Frame, float]
    direct: bool


class SlowCheckpoint(Check):
    order = 60

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._read_until = evidence.began
        self._current: list[Sample] = []
        self._durations: deque[float] = deque(maxlen=_CHECKPOINTS_KEPT)
        self._suspects: deque[_Checkpoint] = deque(maxlen=_CHECKPOINTS_KEPT)
        self._cost = 0.0

    def check(self, final: bool, earlier: Results) -> Result:
        recorded = self.evidence.new_steps.column("checkpoint")
        self._durations.extend(s for s in filter(None, recorded) if s < _TOO_SHORT_TO_SAMPLE)
        for sample in self.evidence.samples.between(self._read_until, time.monotonic()):
            self._read_until = sample.time
            if self._current and (sample.site.doing != "checkpoint" or sample.step != self._current[0].step):
                self._complete()
            if sample.site.doing == "checkpoint" and not sample.profiled:
                self._current.append(sample)
        if final and self._current:
            self._complete()
        findings = []
        while self._suspects and (final or len(self._durations) >= _FEWEST_TO_COMPARE):
            if finding := self._judge(self._suspects.popleft()):
                findings.append(finding)
        return Result(findings, seconds_explained=self._cost)

    def _complete(self) -> None:
        samples, self._current = self._current, []
        samples = [sample for sample in samples if not sample.is_hidden]
        seconds, lines = seconds_of(samples), by_line(samples)
        self._durations.append(seconds)
        if seconds > _SHORTEST * self.evidence.min_pause and (sample := typical_of(samples, hottest(lines)[0])):
            lost = self.evidence.contention.between(samples[-1].time - seconds, samples[-1].time)
            net = seconds * (1 - lost.share)
            self._suspects.append(_Checkpoint(sample.step, seconds, net, lines, sample.site.direct))

    def _judge(self, one: _Checkpoint) -> Finding | None:
        evidence, others = self.evidence, list(self._durations)
        if one.seconds in others:
            others.remove(one.seconds)
        usual, step = quantile(others), quantile(evidence.steps.recent["seconds"])
        least_excess = evidence.min_pause * (_EXCESS_DIRECT if one.direct else _EXCESS_IN_LIBRARY)
        if one.net - usual < least_excess or one.seconds < max(_TIMES_THE_OTHERS * usual, _TIMES_A_STEP * step):
            return None
        if others:
            comparison = f"where the others take {format_seconds(usual)}"
        else:  # with nothing to compare it with, only one that held up much of the run stands out
            shortest = max(_ONLY_ONE_TIMES_A_STEP * step, _ONLY_ONE_RUN_SHARE * (time.monotonic() - evidence.began))
            held_up = one.seconds > shortest and one.step < evidence.run.step
            if not (held_up or one.direct):
                return None
            comparison = f"where a step takes {format_seconds(step)}"
        self._cost += one.seconds - usual
        return Finding(
            "slow_step",
            f"Step {one.step} paused for {format_seconds(one.seconds)} for a checkpoint, {comparison}.",
            evidence.run.rank,
            one.step,
            phase="checkpoint",
            advice="Save less, save to a local disk and copy afterwards, or save in the background.",
            evidence=top_lines(one.lines, "the checkpoint's time"),
            cost=self._cost,
            key="checkpoint",
            **location_fields(hottest(one.lines)[0]),
        )
