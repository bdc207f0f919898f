"""straggler, where one rank holds up the others in every step.

Ranks in step all take equally long, so what is compared is the time in which each was not waiting.
"""

import math
from collections.abc import Iterator
from typing import cast

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._limits import DOUBT, LEAST_COST, MOST_SUSPECTS, NOTICEABLE, SHORTEST, SLIGHTEST
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Place, location_fields
from fkat_doctor._record.spans import Span
from fkat_doctor._rules.account import Account, Claim, top_lines
from fkat_doctor._rules.excess import excess_of

_SLOWER_THROUGHOUT = 0.6  # of the others' work
# This many steps' worth of work may fall to one rank by chance, if batches vary in size.
_STEPS_OF_BAD_LUCK = 18

_AT_ONE_LINE = (
    "Find out why this line costs more on this rank: its share of the data, a branch on the rank, or its disk."
)
_THROUGHOUT = "This rank is slower throughout. Check the size of its batches, then its device and its node."


def stragglers(account: Account) -> Iterator[Claim]:
    for work in account.work_by_stages().values():
        yield from _among_peers(account, work)


def _among_peers(account: Account, work: dict[int, Costs]) -> Iterator[Claim]:
    """Compare each of the slowest ranks with the middle one of the faster half."""
    by_speed = sorted(work, key=lambda rank: work[rank].seconds)
    faster = by_speed[: len(by_speed) // 2]
    if not faster:
        return
    peer = faster[(len(faster) - 1) // 2]
    slower = by_speed[len(faster) :]
    for rank in slower[-MOST_SUSPECTS:]:
        claim = _judge(account, rank, account.training.ranks[rank].usual, work[rank], work[peer])
        if claim is not None:
            yield claim


def _judge(account: Account, rank: int, span: Span, work: Costs, peers_work: Costs) -> Claim | None:
    step = span.step_seconds
    delay = work.seconds - peers_work.seconds
    sampling_error = step / math.sqrt(max(span.sampled.samples, 1))
    cost = delay * account.steps
    if delay < max(SHORTEST, NOTICEABLE * step, 2 * sampling_error) or cost < LEAST_COST:
        return None
    excess = excess_of(work, peers_work)
    is_at_one_line = excess.is_local and excess.doubt == 1 and excess.costs.own > SLIGHTEST
    least_growth = (_SLOWER_THROUGHOUT + _STEPS_OF_BAD_LUCK / span.steps) * peers_work.own
    if not is_at_one_line and excess.growth < max(least_growth, DOUBT * SHORTEST):
        return None

    place = excess.place or work.hottest()
    phase = "input" if place and place.activity == "input" else excess.phase
    advice = _AT_ONE_LINE if excess.is_local else _THROUGHOUT
    finding = Finding(
        "straggler",
        f"Rank {rank} holds up every step by {format_seconds(delay)} ({delay / step:.0%} of the step).",
        rank,
        phase=cast(Phase, phase),
        advice=f"{advice} {account.saving(cost)}",
        evidence=[
            f"It works for {format_seconds(work.seconds)} a step, "
            f"and the others for {format_seconds(peers_work.seconds)}",
            *top_lines(excess.costs, "its extra time"),
        ],
        cost=cost,
        key="straggler",
        **location_fields(place.line if place else None),
    )

    def is_a_symptom(place: Place) -> bool:
        """Whether the straggler explains this time: a wait for other ranks, or an idle device, on the judging rank."""
        idles = place.device == "idle" and place.activity != "input"
        return idles or account.may_wait(place)

    explained = account.habit(is_a_symptom)
    if rank == account.rank:
        explained |= excess.costs.times(account.steps)
    return Claim(finding, explained)
