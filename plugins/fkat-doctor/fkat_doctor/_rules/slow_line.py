"""slow_line: a line outside the model, the optimizer and the input takes much of the training time."""

from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core import Finding, format_seconds
from fkat_doctor._limits import FEWEST_STEPS, MUCH
from fkat_doctor._record import whole_run
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Line, Place, location_fields
from fkat_doctor._rules.account import Account, Claim


def slow_lines(account: Account, evidence: Mapping[str, Any]) -> Iterator[Claim]:
    """Report slow lines in a job without a device. With one, `host_bound` judges them by the device's idle time."""
    backward = account.habits.by_part()["backward"]
    if account.setup.device or not backward.seconds:
        return
    # A line that leads to the backward pass, such as the call of a library's loop, is training itself.
    in_backward = account.costs.by_part()["backward"]
    training = {place.line for place in in_backward if not place.is_plain_work}
    suspects = account.habit(_is_outside_the_model).where(lambda place: place.line not in training)
    while line := suspects.hottest_line():
        costs = suspects.around(line)
        if not account.takes(MUCH, costs):
            return
        seen_at = _steps_with_samples_of(costs, account)
        if len(seen_at) >= FEWEST_STEPS and not _may_be_the_model(costs, backward):
            yield Claim(_finding(account, costs, line, seen_at[0], evidence), costs)
        suspects = Costs({place: cost for place, cost in suspects.items() if place not in costs})


def _steps_with_samples_of(costs: Costs, account: Account) -> list[int]:
    spans = account.training.spans
    return [span.first for span in spans if not costs.keys().isdisjoint(span.sampled)]


def _is_outside_the_model(place: Place) -> bool:
    return place.is_plain_work and place.part in ("forward", "other")


def _may_be_the_model(costs: Costs, backward: Costs) -> bool:
    """Whether these costs may be the model's forward pass, which need not be made of modules.

    What is differentiated takes about as long again in the backward pass, so the two are compared.
    """
    in_forward = costs.of_activity("forward")
    return in_forward.is_most_of(costs) and costs.seconds < 2 * backward.seconds


def _finding(
    account: Account,
    costs: Costs,
    line: Line,
    first_step: int,
    evidence: Mapping[str, Any],
) -> Finding:
    details = [account.took(costs.seconds)]
    all_rows = whole_run.WholeRun.in_evidence(evidence).rows
    rows = [row for row in all_rows if row.location == line.location]
    costliest = max(rows, key=lambda row: row.seconds, default=None)
    if costliest and costliest.library:
        took = format_seconds(costliest.seconds)
        details.append(f"{took} was sampled at {costliest.library['location']} beneath it")
    return Finding(
        "slow_line",
        f"One line takes {account.a_step(costs.seconds)} of the average step ({account.share(costs.seconds)}).",
        account.rank,
        first_step,
        phase="forward" if costs.by_part()["forward"].is_most_of(costs) else "other",
        advice="Do it less often, make it cheaper, or move it to another process. "
        f"{account.saving(costs.seconds, how='up to')}",
        evidence=details,
        cost=costs.seconds,
        **location_fields(line),
    )
