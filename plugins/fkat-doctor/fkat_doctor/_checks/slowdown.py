"""slowdown: steps that have become slower and stay so.

A busy machine slows everything alike, while a fault in the code grows one phase and one line. So growth that
is spread out has to be large, and on a quiet machine, to count.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fkat_core import Finding, Frame, Phase, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling
from fkat_doctor._analysis.onset import find_onset, stands_above
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.lines import (
    by_line,
    hottest,
    location_fields,
    seconds_of,
    top_lines,
    typical_of,
)
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.stacks import ROUTINE
from fkat_doctor._evidence.statistics import mean, quantile
from fkat_doctor._evidence.steps import OWN_PHASES, Bucket

# The buckets of steps that are compared. A "part" of 8 is an eighth of them.
_FEWEST_BEFORE, _FEWEST_AFTER = 4, 6
_EARLY_PART, _EARLY_QUANTILE = 8, 0.3
_GRADUAL_BEFORE_PART, _GRADUAL_AFTER_PART = 10, 3  # of all, and of those that rise
_SLOWEST_PART = 10  # which is left out of the means
_PAUSE_QUANTILE, _PAUSE_RATIO = 0.85, 2  # a bucket this much slower than that quantile holds a pause
_LEAD_STEPS_PER_WORKER = 4
_RECENT_WAITS = 12

# Profiled steps count as the time before, if enough of them were this much quicker than the first ordinary ones.
_FIRST_BUCKETS, _FIRST_QUANTILE = 8, 0.6
_FEWEST_PROFILED, _PROFILED_RATIO = 3, 0.5

# The growth of a step, and what it has cost the run.
_LEAST_GROWTH, _LEAST_RATIO = 0.002, 1.3
_MOST_COST_PER_STEP = 2  # in multiples of the growth, so that pauses do not count
_LISTED_PHASE_SHARE = 0.1

# What is put down to the machine. Net ratios leave out the time spent waiting for a core.
_BUSY_MACHINE = 0.2  # the share of the time spent in that wait
_GOT_BUSIER = 0.8  # the share of the time outside it, after against before
_MOST_FKAT_SHARE = 0.1
_LEAST_OTHER_PHASES_SHARE, _ASSUMED_DRIFT = 0.1, 1.3  # the drift is assumed if the other phases are too short to tell

# For growth at one line.
_FEWEST_SAMPLES = 6
_UNEXPLAINED_SHARE = 0.5  # of the growth, that the machine does not explain
_AT_LINE_SHARE = 1 / 3  # of that
_STEP_SHARE_DIRECT, _STEP_SHARE_IN_LIBRARY = 0.25, 1.0
_NET_RATIO_DIRECT, _NET_RATIO_IN_LIBRARY = 1.2, 2

# For growth in the DataLoader's workers, and for growth that is spread out.
_LEAST_WORKERS_BUSY, _LEAST_WORKER_GROWTH, _WORKER_GROWTH_SHARE = 0.5, 0.005, 0.25
_LEAST_SPREAD_GROWTH, _LEAST_SPREAD_RATIO = 0.005, 3.0

_CAUSES = {"gc": ", in garbage collection", "compile": ", in recompilation"}


class _Period(NamedTuple):
    start: float
    end: float
    phases: dict[Phase, float]
    queued: float
    on_cpu: float
    """Both are shares of the time."""
    samples: list[Sample]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def lines(self, samples: list[Sample]) -> dict[Frame, float]:
        """Seconds a step, for some of the samples."""
        return by_line(samples, self.seconds / (seconds_of(self.samples) or 1))


class Slowdown(Check):
    """Suspects the phase that seems to have grown, before it has the line or the cost for a finding."""

    order = 10
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        buckets = self._history()
        if len(buckets) < _FEWEST_BEFORE + _FEWEST_AFTER:
            return Result()
        early, lately = buckets[: max(_FEWEST_BEFORE, len(buckets) // _EARLY_PART)], buckets[-_FEWEST_AFTER:]
        at_first = quantile((bucket.seconds for bucket in early), _EARLY_QUANTILE)
        if mean([bucket.seconds for bucket in lately]) < max(at_first * _LEAST_RATIO, at_first + _LEAST_GROWTH):
            return Result()
        before_phases, after_phases = _typical_phases(early), _typical_phases(lately)
        phase = max(OWN_PHASES, key=lambda name: after_phases[name] - before_phases[name])
        index = OWN_PHASES.index(phase)
        values = [bucket.phases[index] / bucket.steps for bucket in buckets]
        onset, gradual = find_onset(values)
        rising = len(values) - onset
        before_ends = max(onset, _FEWEST_BEFORE, len(values) // _GRADUAL_BEFORE_PART) if gradual else onset
        after_starts = len(values) - max(rising // _GRADUAL_AFTER_PART, _FEWEST_AFTER) if gradual else onset
        if before_ends < _FEWEST_BEFORE or rising < _FEWEST_AFTER or after_starts < before_ends:
            return Result()
        # Workers get ahead during start-up and profiled steps, and the steps that use up their lead are quick.
        workers = self.evidence.workers.most
        ordinary_before = buckets[onset].first - self.evidence.steps.buckets[0].first
        if phase == "input" and workers and ordinary_before < _LEAD_STEPS_PER_WORKER * (workers + 1):
            return Result()
        if not stands_above(values[after_starts:], values[:before_ends]):
            return Result()
        before, after = self._period(buckets[:before_ends]), self._period(buckets[after_starts:])
        growth = after.seconds - before.seconds
        waits = quantile(self.evidence.steps.recent["wait"][-_RECENT_WAITS:])  # which would take up the growth
        if growth < max(_LEAST_GROWTH, (before.seconds + waits) * (_LEAST_RATIO - 1)):
            return Result()
        self.evidence.sampler.capture(f"slowdown in {phase}")
        most = _MOST_COST_PER_STEP * growth
        cost = sum(min(bucket.seconds - before.seconds, most) * bucket.steps for bucket in buckets[onset:])
        is_cheap = not is_worth_telling(cost * (1 - after.queued), final)
        if is_cheap or not (lines := self._grown_lines(before, after, phase)):
            return Result(suspected_phase=phase)
        first, how = buckets[onset].first, "have grown steadily" if gradual else "jumped"
        was, now, by = before.seconds, after.seconds, after.phases[phase] - before.phases[phase]
        if (device := self.evidence.device).usual_step(before=first):  # it hid part of the growth
            was, now = device.usual_step(before=first), device.usual_step()
            if now < was * _LEAST_RATIO:
                return Result(suspected_phase=phase)
            cost *= min((now - was) / growth, 1)
        line = hottest(lines)[0]
        sample = typical_of(after.samples, line)
        cause = _CAUSES.get(sample.site.doing, "") if sample else ""
        grown = "Other work in the step" if phase == "other" else f"The {phase} phase"
        finding = Finding(
            "slowdown",
            f"From step {first}, steps {how} from {format_seconds(was)} to {format_seconds(now)}. "
            f"{grown} grew by {format_seconds(by)}{' on the host' * device.is_in_use}{cause}.",
            self.evidence.run.rank,
            first,
            phase=phase,
            advice="Look for something that this line works through and that grows with every step, such as a list."
            if gradual
            else f"Look for what changes for this line at step {first}: a schedule, a branch, or other data.",
            evidence=[
                *(
                    f"{name}: {format_seconds(before.phases[name])}, then {format_seconds(after.phases[name])}"
                    for name in OWN_PHASES
                    if after.phases[name] - before.phases[name] > growth * _LISTED_PHASE_SHARE
                ),
                *top_lines(lines, "the growth"),
            ],
            cost=cost,
            key="slowdown",
            **location_fields(line),
        )
        return Result([finding], suspected_phase=phase)

    def _history(self) -> list[Bucket]:
        """A slowdown that begins with the profilers' first windows barely over has only those to be compared with."""
        steps = self.evidence.steps
        at_first = quantile((bucket.seconds for bucket in steps.buckets[:_FIRST_BUCKETS]), _FIRST_QUANTILE)
        faster = [bucket for bucket in steps.profiled_early if bucket.seconds < at_first * _PROFILED_RATIO]
        return faster + steps.buckets if len(faster) >= _FEWEST_PROFILED else steps.buckets

    def _period(self, buckets: Sequence[Bucket]) -> _Period:
        start, end, phases = buckets[0].start, buckets[-1].end, _typical_phases(buckets)
        usual = quantile((bucket.seconds for bucket in buckets), _PAUSE_QUANTILE)
        pauses = [bucket for bucket in buckets if bucket.seconds > _PAUSE_RATIO * usual]
        samples = [
            sample
            for sample in self.evidence.samples.between(start, end)
            if sample.phase in phases
            and not sample.profiled
            and sample.site.doing not in ROUTINE
            and not any(pause.start < sample.time <= pause.end for pause in pauses)
        ]
        lost = self.evidence.contention.between(start, end)
        return _Period(start, end, phases, lost.share, lost.cpu / (lost.within or 1), samples)

    def _grown_lines(self, before: _Period, after: _Period, phase: Phase) -> dict[Frame, float]:
        """Seconds added to a step, by line. Empty unless this rank's code is the cause."""
        evidence, growth = self.evidence, after.seconds - before.seconds
        own = [sample for sample in after.samples if evidence.is_at_fault(sample)]
        if len(own) < _FEWEST_SAMPLES:
            return {}
        # The other phases show how much slower the machine has become.
        rest_before, rest_after = (period.seconds - period.phases[phase] for period in (before, after))
        has_rest = rest_before > _LEAST_OTHER_PHASES_SHARE * before.seconds
        assumed = (1 - before.queued) / (1 - after.queued) * _ASSUMED_DRIFT
        drift = max(rest_after / rest_before if has_rest else assumed, 1.0)
        unexplained = after.phases[phase] - drift * before.phases[phase]
        suspects = [sample for sample in own if sample.phase == phase]
        earlier = before.lines([sample for sample in before.samples if sample.phase == phase])
        lines = {line: cost - drift * earlier.get(line, 0.0) for line, cost in after.lines(suspects).items()}
        line, at_line = hottest(lines)
        if not (sample := typical_of(suspects, line)):
            return {}
        net_ratio = after.seconds * (1 - after.queued) / (before.seconds * (1 - before.queued))
        got_busier = 1 - after.queued < _GOT_BUSIER * (1 - before.queued)
        if sample.site.doing == "workers":
            profile = evidence.workers.between(after.start, after.end)
            least = max(_LEAST_WORKER_GROWTH, growth * _WORKER_GROWTH_SHARE)
            if evidence.sampler.is_approximate:
                return lines if unexplained * (1 - after.queued) > least else {}
            is_slow = profile.busy > _LEAST_WORKERS_BUSY and unexplained * (1 - profile.queued) > least
            return profile.lines if is_slow else {}
        # Inside a library, and above all in its thread pools, a busy machine does not slow everything alike.
        doubtful = not sample.site.direct and sample.site.doing not in ("gc", "compile")
        step_share = _STEP_SHARE_IN_LIBRARY if doubtful else _STEP_SHARE_DIRECT
        least = max(growth * _UNEXPLAINED_SHARE, _LEAST_GROWTH, (after.seconds - unexplained) * step_share)
        least_ratio = _NET_RATIO_IN_LIBRARY if doubtful else _NET_RATIO_DIRECT
        if unexplained > least and at_line > unexplained * _AT_LINE_SHARE and net_ratio > least_ratio:
            stands_out = sample.site.doing == "work" and net_ratio > _LEAST_SPREAD_RATIO * (1 + got_busier)
            return lines if not doubtful or stands_out or not (got_busier or after.queued > _BUSY_MACHINE) else {}
        own_share = seconds_of(own) / seconds_of(after.samples)
        lost = evidence.contention.between(after.start, after.end)
        is_quiet = not got_busier and after.queued < _BUSY_MACHINE and lost.to_fkat < _MOST_FKAT_SHARE * lost.within
        more_work = after.seconds * after.on_cpu / (before.seconds * before.on_cpu) if before.on_cpu else net_ratio
        if is_quiet and min(net_ratio, more_work) * own_share > _LEAST_SPREAD_RATIO and growth > _LEAST_SPREAD_GROWTH:
            return {line: cost - earlier.get(line, 0.0) for line, cost in after.lines(suspects).items()}
        return {}


def _typical_phases(buckets: Sequence[Bucket]) -> dict[Phase, float]:
    """Means, without the slowest buckets."""
    kept = sorted(buckets, key=lambda bucket: bucket.seconds)[: -max(len(buckets) // _SLOWEST_PART, 1)]
    return {
        phase: mean([bucket.phases[index] / bucket.steps for bucket in kept]) for index, phase in enumerate(OWN_PHASES)
    }
