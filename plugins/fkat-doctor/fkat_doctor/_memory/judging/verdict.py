"""All the findings about memory that a record supports."""

from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core import Finding
from fkat_doctor._memory import facts
from fkat_doctor._memory.judging.growth import (
    Growth,
    has_outlived_a_pass,
    least_growth,
    steady_growth,
)
from fkat_doctor._memory.judging.leaks import SUBJECTS, leak
from fkat_doctor._memory.judging.limits import limit
from fkat_doctor._memory.judging.spikes import spike
from fkat_doctor._memory.judging.trials import leaks_between_trials

KINDS = ("memory_leak", "memory_spike", "resource_limit")


def judge_memory(evidence: Mapping[str, Any], rank: int, is_over: bool = True) -> list[Finding]:
    """The findings about memory. Until the run `is_over`, a growth that an epoch's end may undo is held back."""
    findings = [finding for finding in _verdicts(evidence, rank, is_over) if finding]
    # What leaks in each step adds up over the trials, and is not to be reported twice.
    if any(finding.kind == "memory_leak" for finding in findings):
        return findings
    starts = [facts.TrialStart.load(start) for start in evidence.get(facts.TRIAL_STARTS, [])]
    return [*findings, *leaks_between_trials(starts, rank)]


def judge_case(
    case: facts.Case,
    evidence: Mapping[str, Any],
    rank: int,
    is_over: bool = True,
) -> Finding | None:
    growth = steady_growth(case.readings)
    if growth is None or growth.size < least_growth(case.gauge):
        return None
    if not is_over and _may_be_given_back(case, growth):
        return None
    if case.gauge in SUBJECTS:
        return leak(case, growth, rank, evidence.get(facts.PROFILER))
    return limit(case, growth, rank, evidence)


def _may_be_given_back(case: facts.Case, growth: Growth) -> bool:
    """Whether to hold a growth back, because the end of the epoch may still free the memory.

    The epoch's length is unknown, so the wait ends once the growth has taken more than is left.
    """
    if case.gauge not in (facts.HOST, facts.CUDA):
        return False
    has_room = growth.size < case.room.left
    return has_room and not has_outlived_a_pass(growth, case.readings)


def _verdicts(evidence: Mapping[str, Any], rank: int, is_over: bool) -> Iterator[Finding | None]:
    # Closed cases come last: a gauge's later finding replaces the earlier, and a whole life says more than a start.
    for case in facts.open_cases(evidence):
        yield judge_case(case, evidence, rank, is_over)
    for case in facts.closed_cases(evidence):
        yield judge_case(case, evidence, rank)
    if facts.PEAK in evidence:
        yield spike(facts.Peak.load(evidence[facts.PEAK]), rank)
