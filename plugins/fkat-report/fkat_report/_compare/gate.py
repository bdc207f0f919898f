"""Puts the parts of a comparison together, and gives the verdict."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fkat_core import RunFolderError
from fkat_report._compare.causes import differences
from fkat_report._compare.findings import compare_findings
from fkat_report._compare.loss import compare_loss, is_loss
from fkat_report._compare.memory import compare_memory
from fkat_report._compare.pairing import FEWEST_STEPS, Pair
from fkat_report._compare.progress import check_progress, too_few_steps
from fkat_report._compare.record import Record
from fkat_report._compare.results import Reason, Result
from fkat_report._compare.speed import compare_speed
from fkat_report._compare.times import WALL

_WORTH_TELLING = 0.05  # stands in for the threshold where there is none
_ORDER = ("fail", "inconclusive", "note")


def compare(
    a: Path, b: Path, threshold: float | None, loss_threshold: float = 0.1, ignore: Iterable[str] = ()
) -> dict[str, Any]:
    """What `fkat compare --json` prints. Without a threshold nothing is judged."""
    pair = Pair(before := Record(a), after := Record(b))
    limit, ignored = _WORTH_TELLING if threshold is None else threshold, frozenset(ignore)
    if pair.count < FEWEST_STEPS and threshold is None and after.summary["status"] != "failed":
        raise RunFolderError(too_few_steps(pair))
    speed = compare_speed(pair, limit, ignored) if pair.count >= FEWEST_STEPS else Result()
    parts = [
        Result(reasons=list(check_progress(pair))),
        speed,
        compare_memory(pair, limit) if pair.count else Result(),
        compare_loss(before, after, loss_threshold),
        Result(reasons=list(compare_findings(pair, speed.changes.get(WALL), limit))),
    ]
    reasons = [_unless_ignored(reason, ignored) for part in parts for reason in part.reasons]
    reasons.sort(key=lambda reason: _ORDER.index(reason.outcome))
    if threshold is None:
        reasons = [reason._replace(outcome="note") for reason in reasons]
    failed, unsure = (list({one.name: 0 for one in reasons if one.outcome == outcome}) for outcome in _ORDER[:2])
    return {
        "verdict": None if threshold is None else "fail" if failed else "inconclusive" if unsure else "pass",
        "regressions": failed,
        "inconclusive": unsure,
        "reasons": [reason.as_json() for reason in reasons],
        "a": _about(before),
        "b": _about(after),
        "threshold": threshold,
        "compared_steps": pair.count,
        "changes": {name: change.as_json() for part in parts for name, change in part.changes.items()},
        "differences": differences(before, after),
    }


def _unless_ignored(reason: Reason, ignored: frozenset[str]) -> Reason:
    group = "findings" if reason.name.startswith("finding ") else "loss" if is_loss(reason.name) else reason.name
    if reason.outcome != "note" and ignored & {reason.name, group, reason.name.removeprefix("finding ")}:
        return reason._replace(outcome="note", message=f"Ignored: {reason.message}")
    return reason


def _about(record: Record) -> dict[str, Any]:
    about = {name: record.summary[name] for name in ("id", "status", "steps", "world_size")}
    return about | {"device_busy_share": record.device["busy_share"] if record.device else None}
