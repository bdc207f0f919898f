"""Applies the rules about time in order. Each second is explained once, so that one fault gives one finding."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from fkat_core import Finding
from fkat_doctor._limits import FEWEST_STEPS
from fkat_doctor._record import training
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.training import Training
from fkat_doctor._rules.account import Account, Claim
from fkat_doctor._rules.busy_thread import busy_thread
from fkat_doctor._rules.cpu_starved import suspended, throttled
from fkat_doctor._rules.idle_device import host_bound, slow_copy
from fkat_doctor._rules.input_bound import input_bound
from fkat_doctor._rules.lockstep import uneven_or_talkative
from fkat_doctor._rules.routines import checkpoint_bound, epoch_start, validation_bound
from fkat_doctor._rules.slow_line import slow_lines
from fkat_doctor._rules.slow_setting import slow_settings
from fkat_doctor._rules.slow_step import slow_steps
from fkat_doctor._rules.slowdown import slowdowns
from fkat_doctor._rules.straggler import stragglers
from fkat_doctor._rules.uneven_stages import uneven_stages

_YOUNG = 10.0
"""For this many seconds a running job gets only findings about pauses, as its first steps say little of the rest."""


@attrs.frozen
class Judged:
    """The process whose evidence is being judged."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    is_over: bool = True


def judge_time(evidence: Mapping[str, Any], process: Judged, min_pause: float) -> list[Finding]:
    findings = []
    for of_earlier_model in evidence.get(training.CONCLUDED, []):
        findings += [Finding(**fields) for fields in of_earlier_model]
    findings += judge_latest_model(evidence, process)
    if not process.local_rank:  # the first rank of a node speaks for it
        findings += suspended(evidence, process.rank, min_pause)
    return findings


def judge_latest_model(evidence: Mapping[str, Any], process: Judged) -> list[Finding]:
    if not evidence.get(training.KEY):
        return []
    recorded = Training.read(evidence[training.KEY])
    is_young = not process.is_over and recorded.age < _YOUNG
    if recorded.setup.device == "unmeasured" or (is_young and not recorded.pauses):
        return []
    account = Account(recorded, process.rank, process.world_size)
    findings = _unexplained(_claims(account, evidence, process), account.costs)
    if is_young:
        findings = (finding for finding in findings if finding.kind == "slow_step")
    return [attrs.evolve(finding, trial=recorded.trial) for finding in findings]


def _claims(account: Account, evidence: Mapping[str, Any], process: Judged) -> Iterator[Claim]:
    """Run the rules, with causes before their symptoms.

    Ranks run the same code, so what every step costs is judged only on rank 0, or on the first rank of each node.
    """
    has_habits = account.steps > FEWEST_STEPS and account.seconds > 0
    for_job = has_habits and process.rank == 0
    for_node = has_habits and process.local_rank == 0
    if for_node:
        yield from throttled(account, evidence)
        yield from busy_thread(account, evidence)
    yield from slowdowns(account)
    if for_job:
        yield from slow_settings(account)
        yield from _about_ranks(account)
        yield from slow_copy(account)
        yield from input_bound(account)
        yield from epoch_start(account)
    yield from slow_steps(account)
    if for_job:
        yield from validation_bound(account)
        yield from checkpoint_bound(account)
        yield from host_bound(account)
    if for_node:
        yield from slow_lines(account, evidence)


def _about_ranks(account: Account) -> list[Claim]:
    """The claims that compare ranks. A pipeline's stages take turns, so there it is no fault that all ranks wait."""
    if account.is_a_pipeline:
        return [*stragglers(account), *uneven_stages(account)]
    return list(stragglers(account)) or list(uneven_or_talkative(account))


def _unexplained(claims: Iterable[Claim], costs: Costs) -> Iterator[Finding]:
    """Yield each claim's finding, unless earlier ones have explained most of its seconds."""
    claimed = Costs()
    for finding, its_costs in claims:
        explained = 0.0
        for place, cost in its_costs.items():
            if place in claimed:
                total = costs[place].seconds if place in costs else 0.0
                left = max(total - claimed[place].seconds, 0.0)
                explained += max(cost.seconds - left, 0.0)
        if explained <= its_costs.seconds / 2:
            claimed.add_all(its_costs)
            yield finding
