"""straggler, where one stage of a pipeline has more to do than the others, which then wait for it."""

from collections.abc import Iterator
from typing import cast

from fkat_core import Finding, Phase, format_seconds
from fkat_core.toolkit import name_ranks
from fkat_doctor._limits import LASTING_COST, NOTICEABLE, SHORTEST
from fkat_doctor._record.places import location_fields
from fkat_doctor._record.statistics import mean
from fkat_doctor._rules.account import Account, Claim, top_lines
from fkat_doctor._rules.excess import excess_of
from fkat_torch.pipelines import name_stages


def uneven_stages(account: Account) -> Iterator[Claim]:
    """Report the pipeline stage that has the most to do, if even stages would save much of a step.

    A stage is judged by its quickest rank, so that one slow rank does not pass for a large stage.
    """
    by_stages = account.work_by_stages()
    if len(by_stages) < 2:
        return
    work = {}
    for stages, ranks in by_stages.items():
        work[stages] = min(ranks.values(), key=lambda costs: costs.own)
    *lighter, heaviest = sorted(work, key=lambda stages: work[stages].own)
    rank = min(by_stages[heaviest])
    step = account.training.ranks[rank].usual.step_seconds
    if_even = mean([costs.own for costs in work.values()])
    gain = work[heaviest].own - if_even
    cost = gain * account.steps
    if gain < max(SHORTEST, NOTICEABLE * step) or cost < LASTING_COST:
        return

    usual = work[lighter[len(lighter) // 2]]
    excess = excess_of(work[heaviest], usual)
    place = excess.place or work[heaviest].hottest()
    bubble = 1 - mean([costs.seconds for costs in work.values()]) / step
    where = f"{name_stages(heaviest)}, on {name_ranks(sorted(by_stages[heaviest]))}"
    its_work = format_seconds(work[heaviest].seconds)
    their_work = format_seconds(usual.seconds)
    finding = Finding(
        "straggler",
        f"The pipeline waits for {where}. It works for {its_work} a step, and the others for {their_work}.",
        rank,
        phase=cast(Phase, excess.phase),
        advice=f"Move layers from this stage to the others, or make this line cheaper. {account.saving(cost)}",
        evidence=[
            f"The average stage idles for {bubble:.0%} of a step",
            *top_lines(excess.costs, "its extra time"),
        ],
        cost=cost,
        key="uneven stages",
        **location_fields(place.line if place else None),
    )
    explained = account.habit(account.may_wait)
    if account.rank in by_stages[heaviest]:
        explained |= excess.costs.times(account.steps)
    yield Claim(finding, explained)
