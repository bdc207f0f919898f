"""The findings that B has and A has not."""

import os
from collections.abc import Iterator
from typing import Any

from fkat_report._compare.pairing import Pair
from fkat_report._compare.record import Record
from fkat_report._compare.results import Change, Outcome, Reason, details_of

_FIND_NOTHING = {"fingerprint", "source"}  # our own plugins, which an older baseline lacks
_MAY_BE_CHANCE = {"slow_step", "cpu_starved"}


def compare_findings(pair: Pair, wall: Change | None, threshold: float) -> Iterator[Reason]:
    a = pair.a.record
    b = pair.b.record
    known = {_identity(finding) for finding in a.all_findings}
    kinds = {finding["kind"] for finding in a.all_findings}
    for finding in b.summary["findings"]:
        if _identity(finding) in known:
            continue
        known.add(_identity(finding))  # so that it is not reported again for each rank
        outcome = "note" if finding["kind"] in kinds else _outcome(finding, pair, wall, threshold)
        yield _new_finding(finding, outcome, pair)
    only_in_a = _plugins_only_in(a, b)
    gone = ", ".join(sorted(kinds - {finding["kind"] for finding in b.all_findings}))
    if only_in_a:
        message = f"B ran without {only_in_a}, so some findings may be missing."
        yield Reason("findings", "note", message)
    elif gone:
        yield Reason("findings", "note", f"B no longer has the finding {gone}.")


def _new_finding(finding: dict[str, Any], outcome: Outcome, pair: Pair) -> Reason:
    """The reason to give for a new finding. A failure becomes inconclusive if A had no chance to have that finding."""
    message = f"New finding ({finding['kind']}): {finding['message']}"
    texts = {"where": _where(finding), "line": finding["source"], "try": finding["advice"]}
    reason = Reason(f"finding {finding['kind']}", outcome, message, details_of(**texts))
    if outcome != "fail":
        return reason
    step_in_a = (finding["step"] or 0) - pair.offset
    if step_in_a > pair.a.record.last_step and not pair.end_together:
        return reason.in_doubt("A ended before that step.")
    only_in_b = _plugins_only_in(pair.b.record, pair.a.record)
    if only_in_b:
        return reason.in_doubt(f"A ran without {only_in_b}.")
    return reason


def _plugins_only_in(record: Record, other: Record) -> str:
    names = set(record.summary["plugins"]) - set(other.summary["plugins"]) - _FIND_NOTHING
    return ", ".join(sorted(names))


def _outcome(finding: dict[str, Any], pair: Pair, wall: Change | None, threshold: float) -> Outcome:
    """Whether a new finding fails B or is only a note.

    One with a cost in time fails only if the wall time grew: a job whose model got faster may become bound by input.
    """
    if finding["kind"] in _MAY_BE_CHANCE:
        return "note"
    if finding["cost"] is None:
        return "fail"
    if wall is None:
        return "note"
    allowed = max(threshold * wall.a, wall.floor)
    lost = min(wall.growth - wall.margin.doubt, float(finding["cost"]) / pair.span)
    return "fail" if lost > allowed else "note"


def _identity(finding: dict[str, Any]) -> tuple[str, str, str]:
    """What matches a finding across runs: its kind, file and function. An edit above would change a line number."""
    file = os.path.basename(finding["location"] or "").rpartition(":")[0]
    return finding["kind"], file, finding["function"] or ""


def _where(finding: dict[str, Any]) -> str:
    function = f" in {finding['function']}()" if finding["function"] else ""
    return f"{finding['location']}{function}" if finding["location"] else ""
