"""Divides the ranks' waiting into that for the slowest of each step, and that for the collectives themselves.

The first is a straggler that moves, as with sequences of uneven length. The second is communication_bound.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, cast

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._limits import (
    CONSIDERABLE,
    FEWEST_STEPS,
    LASTING_COST,
    NOTICEABLE,
    SHORTEST,
    SLIGHTEST,
)
from fkat_doctor._record.places import location_fields
from fkat_doctor._record.statistics import mean
from fkat_doctor._record.training import RankProfile
from fkat_doctor._rules.account import Account, Claim

_MUCH_COMMUNICATION = 0.35
# Seconds a step on a machine with no free core, as a collective needs several threads of each rank to get one.
_DELAY_WHEN_SATURATED = 0.1
_MOST_ACCUMULATED = 16


class _RankStep(NamedTuple):
    """One step on one rank: its length, its own work and its wait for the others."""

    seconds: float
    own: float
    wait: float


class _Lockstep(NamedTuple):
    """How the ranks keep in step with each other, in seconds of the mean step."""

    seconds: float
    imbalance: float
    """What the slowest rank's own work takes beyond the ranks' mean."""
    communication: float
    """What even the last rank to arrive waits."""
    queued: float
    """The largest share of its time that a rank waited for a core."""
    slowest: Counter[int]
    """For each rank, the number of steps in which it was the slowest."""


def uneven_or_talkative(account: Account) -> Iterator[Claim]:
    steps = _lockstep(account)
    if steps is None:
        return
    finding = _moving_straggler(account, steps) or _communication_bound(account, steps)
    if finding:
        yield Claim(finding, account.habit(account.may_wait))


def _lockstep(account: Account) -> _Lockstep | None:
    """Compare the ranks step by step, without the slowest few steps. None if too few steps or ranks are known."""
    profiles = {rank: profile for rank, profile in account.training.ranks.items() if profile.latest}
    steps = _common_steps(profiles)
    if len(profiles) < 2 or len(steps) < 2 * FEWEST_STEPS:
        return None
    steps.sort(key=lambda step: max(times.seconds for times in step.values()))
    left_out = max(len(steps) // 20, 1)

    lengths = []
    imbalances = []
    least_waits = []
    slowest: Counter[int] = Counter()
    for step in steps[:-left_out]:
        work = {rank: times.own for rank, times in step.items()}
        lengths += [times.seconds for times in step.values()]
        imbalances.append(max(work.values()) - mean(list(work.values())))
        least_waits.append(min(times.wait for times in step.values()))
        slowest[max(work, key=work.__getitem__)] += 1
    queued = max(1 - profile.usual.sampled.own_share for profile in profiles.values())
    return _Lockstep(mean(lengths), mean(imbalances), mean(least_waits), queued, slowest)


def _common_steps(profiles: dict[int, RankProfile]) -> list[dict[int, _RankStep]]:
    """The steps that all of these ranks have posted, each by rank."""
    by_number: dict[float, dict[int, _RankStep]] = {}
    for rank, profile in profiles.items():
        for number, *times in profile.latest:
            by_number.setdefault(number, {})[rank] = _RankStep(*times)
    return [step for step in by_number.values() if len(step) == len(profiles)]


def _moving_straggler(account: Account, steps: _Lockstep) -> Finding | None:
    """The finding that each step waits for its slowest rank, which is not always the same one. Or None.

    Waiting for a core falls on the ranks unevenly, so half of that wait is not counted as imbalance.
    """
    beyond_queue = steps.imbalance - steps.queued * (steps.seconds / 2 + _DELAY_WHEN_SATURATED / 4)
    rank, times = steps.slowest.most_common(1)[0]
    count = steps.slowest.total()
    cost = steps.imbalance * account.steps
    is_noticeable = beyond_queue >= SLIGHTEST + NOTICEABLE * steps.seconds
    is_always_one_rank = times > (1 - NOTICEABLE) * count
    if not is_noticeable or is_always_one_rank or cost < LASTING_COST:
        return None

    work = account.own_work(account.training.ranks[rank].usual)
    place = work.where(lambda place: place.part != "backward").hottest()
    how = "a sampler that groups samples by length"
    if account.setup.trainer == "TrainingArguments":
        how = "group_by_length"
    evidence = []
    for slow_rank, its_steps in steps.slowest.most_common(4):
        evidence.append(f"Rank {slow_rank} was the slowest in {its_steps} of {count} steps")
    return Finding(
        "straggler",
        f"Each step waits {format_seconds(steps.imbalance)} for its slowest rank "
        f"({steps.imbalance / steps.seconds:.0%} of the step), which is another from step to step.",
        phase=cast(Phase, place.part) if place else None,
        advice=f"Give all ranks as much work in a step, with {how}, or by packing sequences. {account.saving(cost)}",
        evidence=evidence,
        cost=cost,
        key="moving straggler",
        **location_fields(place.line if place else None),
    )


def _communication_bound(account: Account, steps: _Lockstep) -> Finding | None:
    setup = account.setup
    wait = steps.communication
    waiting = account.habit(lambda place: place.is_waiting_for_ranks)
    called = waiting.doing("collective")
    is_called = called.is_most_of(waiting)
    batches = round(account.batches / account.steps)
    lacks_no_sync = batches > 1 and not (is_called or setup.trainer or setup.has_no_sync)
    has_a_free_cure = lacks_no_sync and setup.has_ddp  # under FSDP, no_sync costs memory
    least_share = CONSIDERABLE if has_a_free_cure else _MUCH_COMMUNICATION
    is_long = wait * (1 - steps.queued) > 2 * SHORTEST + steps.queued * _DELAY_WHEN_SATURATED
    if not is_long or wait < least_share * steps.seconds or wait * account.steps < LASTING_COST:
        return None

    times_as_rare = _times_as_rare(wait, steps.seconds)
    if is_called:
        advice = f"Call this collective once in {times_as_rare} steps, or send all its values in one tensor."
        line = called.hottest_line()
    elif lacks_no_sync:
        times_as_rare = batches
        advice = f"Run the first {batches - 1} of each step's {batches} batches under no_sync()."
        line = account.training.lines.get("backward")
    else:
        accumulated = times_as_rare * batches
        advice = f"Accumulate {accumulated} batches a step, all but the last under no_sync(), or enlarge them."
        line = account.training.lines.get("parallelism")
    saved = wait * account.steps * (1 - 1 / times_as_rare)
    imbalance = format_seconds(steps.imbalance)
    return Finding(
        "communication_bound",
        f"All ranks spend {format_seconds(wait)} of a step in collectives ({wait / steps.seconds:.0%} of it).",
        account.rank,
        phase="wait",
        advice=f"{advice} {account.saving(saved)}",
        evidence=[f"No rank is late: waiting for the slowest adds {imbalance}"],
        cost=saved,
        key="communication_bound",
        **location_fields(line),
    )


def _times_as_rare(wait: float, step: float) -> int:
    """The power of two by which collectives would have to be rarer, to be hardly noticeable."""
    work = max(step - wait, 1e-6)
    needed = wait / work * (1 - NOTICEABLE) / NOTICEABLE
    power_of_two: int = 2 ** math.ceil(math.log2(needed))
    return min(power_of_two, _MOST_ACCUMULATED)
