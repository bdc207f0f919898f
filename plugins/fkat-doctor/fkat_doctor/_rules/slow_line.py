"""slow_line: a line outside the model, the optimizer and the input takes much of the training time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._account import Account, Row
from fkat_doctor._analysis.cost import saving
from fkat_doctor._evidence.lines import are_neighbours, hottest

_LEAST_SHARE = 0.3
_SHORTEST = 0.004  # in the average step. In a tiny step, any line is a large share
_FEWEST_STEPS = 8  # in which it was seen, so that it is no pause, and no work after training
_TIMES_BACKWARD = 2


def slow_line(evidence: Mapping[str, Any], rank: int) -> list[Finding]:
    """On a device such a line is `host_bound`, which knows whether the device waits for it."""
    account = Account.in_evidence(evidence)
    if evidence.get("has_device") or not account.recorded.get("backward"):
        return []
    rows = _suspects(account)
    lines: dict[Frame, float] = defaultdict(float)
    for row in rows:
        if row.line:
            lines[row.line] += row.seconds
    whole = account.training_seconds()
    findings = []
    while lines:
        line, seconds = hottest(lines)
        if line is None or seconds < max(_LEAST_SHARE * whole, _SHORTEST * account.steps):
            break
        together = [row for row in rows if row.line in lines and row.line and are_neighbours(line, row.line)]
        is_explained = any(row.location in evidence.get("explained", ()) for row in together)
        if not is_explained and not _may_be_the_model(together, account):
            findings.append(_finding([row for row in together if row.line == line], seconds, account, rank))
        lines = {other: cost for other, cost in lines.items() if not are_neighbours(line, other)}
    return findings


def _suspects(account: Account) -> list[Row]:
    """A line that leads to the backward pass, such as the call of a library's loop, is training itself."""
    rows = account.exact_rows()
    training = {row.location for row in rows if row.part == "backward" and not row.is_plain_work}
    return [
        row
        for row in rows
        if row.is_plain_work
        and row.part in ("forward", "other")
        and row.activity in ("forward", "other", "logging", "input")
        and row.steps >= _FEWEST_STEPS
        and row.location not in training
    ]


def _may_be_the_model(rows: list[Row], account: Account) -> bool:
    """A model need not be made of modules. But what is differentiated takes about as long again in backward."""
    seconds = sum(row.seconds for row in rows)
    in_forward = sum(row.seconds for row in rows if row.activity == "forward")
    return in_forward > seconds / 2 and seconds < _TIMES_BACKWARD * account.recorded["backward"]


def _finding(rows: list[Row], seconds: float, account: Account, rank: int) -> Finding:
    whole = account.training_seconds()
    costliest = max(rows, key=lambda row: row.seconds)
    details = [f"It took {format_seconds(seconds)} of {format_seconds(whole)}, in {account.steps:,} steps"]
    if costliest.library:
        details.append(f"{format_seconds(costliest.seconds)} of that is at {costliest.library['location']}")
    return Finding(
        "slow_line",
        f"One line takes {format_seconds(seconds / max(account.steps, 1))} of the average step "
        f"({seconds / whole:.0%} of the training time).",
        rank,
        costliest.first_step or None,
        location=costliest.location,
        function=costliest.function,
        source=costliest.source,
        phase="forward" if costliest.part == "forward" else "other",
        advice=f"Do it less often, make it cheaper, or move it to another process. {saving(seconds, whole, True)}",
        evidence=details,
        cost=seconds,
    )
