"""Puts the parts of a comparison together, and gives the verdict."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fkat_core import RunFolderError
from fkat_report._compare.divergence import divergence
from fkat_report._compare.edits import edits
from fkat_report._compare.findings import compare_findings
from fkat_report._compare.loss import compare_loss, is_loss
from fkat_report._compare.memory import compare_memory
from fkat_report._compare.pairing import FEWEST_STEPS, Pair
from fkat_report._compare.progress import check_progress, too_few_steps
from fkat_report._compare.record import Record
from fkat_report._compare.results import Outcome, Reason, Result
from fkat_report._compare.setup import changed_arguments, differences
from fkat_report._compare.speed import compare_speed
from fkat_report._compare.times import WALL

_WORTH_TELLING = 0.05  # stands in for the threshold where there is none
_ORDER = ("fail", "inconclusive", "note")


def compare(
    a: Path,
    b: Path,
    threshold: float | None,
    loss_threshold: float = 0.1,
    ignore: Iterable[str] = (),
) -> dict[str, Any]:
    """What `fkat compare --json` prints. Without a threshold only a crash is judged."""
    before = Record(a)
    after = Record(b)
    pair = Pair(before, after)
    if pair.count < FEWEST_STEPS and threshold is None and not _has_crashed(after):
        raise RunFolderError(too_few_steps(pair))
    ignored = frozenset(ignore)
    limit = _WORTH_TELLING if threshold is None else threshold
    result = _measure(pair, limit, loss_threshold, ignored)
    reasons = [_unless_ignored(reason, ignored) for reason in result.reasons]
    if before.damaged or after.damaged:
        reasons = [_unless_from_damage(reason, after) for reason in reasons]
    reasons.sort(key=lambda reason: _ORDER.index(reason.outcome))
    if threshold is None:
        reasons = [_as_note_unless_a_crash(reason) for reason in reasons]
    fingerprinted_steps, diverged = divergence(before.run, after.run)
    return {
        "verdict": _verdict(reasons, threshold),
        "regressions": _names_with("fail", reasons),
        "inconclusive": _names_with("inconclusive", reasons),
        "reasons": [reason.as_json() for reason in reasons],
        "a": _about(before),
        "b": _about(after),
        "threshold": threshold,
        "compared_steps": pair.count,
        "changes": {name: change.as_json() for name, change in result.changes.items()},
        "differences": differences(before, after),
        "arguments": changed_arguments(before, after),
        "edits": edits(before, after),
        "diverged": diverged,
        "fingerprinted_steps": fingerprinted_steps,
    }


def _measure(
    pair: Pair,
    threshold: float,
    loss_threshold: float,
    ignored: frozenset[str],
) -> Result:
    """All the parts of the comparison, in the order in which they are shown."""
    speed = compare_speed(pair, threshold, ignored) if pair.count >= FEWEST_STEPS else Result()
    parts = [
        Result(reasons=list(check_progress(pair))),
        speed,
        compare_memory(pair, threshold) if pair.count else Result(),
        compare_loss(pair.a.record, pair.b.record, loss_threshold),
        Result(reasons=list(compare_findings(pair, speed.changes.get(WALL), threshold))),
    ]
    whole = Result()
    for part in parts:
        whole.changes |= part.changes
        whole.reasons += part.reasons
    return whole


def _verdict(reasons: list[Reason], threshold: float | None) -> str | None:
    outcomes = {reason.outcome for reason in reasons}
    if "fail" in outcomes:
        return "fail"
    if threshold is None:
        return None
    return "inconclusive" if "inconclusive" in outcomes else "pass"


def _names_with(outcome: Outcome, reasons: list[Reason]) -> list[str]:
    return list(dict.fromkeys(reason.name for reason in reasons if reason.outcome == outcome))


def _has_crashed(record: Record) -> bool:
    return bool(record.summary["status"] == "failed" or record.summary["crash"])


def _is_a_crash(reason: Reason) -> bool:
    return reason.name == "status" and reason.outcome == "fail"


def _as_note_unless_a_crash(reason: Reason) -> Reason:
    return reason if _is_a_crash(reason) else reason._replace(outcome="note")


def _unless_from_damage(reason: Reason, b: Record) -> Reason:
    """Make a failure inconclusive when a run folder is damaged, unless it is a crash that certainly happened.

    A record that has lost its end looks like that of a killed job.
    """
    has_recorded_crash = any(process.crash for process in b.run.ranks.values())
    has_its_journal = all(name.endswith(".steps") or "/metrics-" in name for name in b.damaged)
    is_a_certain_crash = _is_a_crash(reason) and (has_recorded_crash or has_its_journal)
    if reason.outcome != "fail" or is_a_certain_crash:
        return reason
    return reason.in_doubt("That may come from the damage.")


def _unless_ignored(reason: Reason, ignored: frozenset[str]) -> Reason:
    names = {reason.name}
    if reason.name.startswith("finding "):
        names |= {"findings", reason.name.removeprefix("finding ")}
    elif is_loss(reason.name):
        names.add("loss")
    if reason.outcome != "note" and ignored & names:
        return reason._replace(outcome="note", message=f"Ignored: {reason.message}")
    return reason


def _about(record: Record) -> dict[str, Any]:
    about = {name: record.summary[name] for name in ("id", "status", "steps", "world_size")}
    return about | {"device_busy_share": record.device["busy_share"] if record.device else None}
