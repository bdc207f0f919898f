"""Reorders an attempt's crashes by the verdict on its collectives."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fkat_core import Crash, Process
from fkat_crash._collectives import wording
from fkat_crash._collectives.snapshot import FILE, Snapshot
from fkat_crash._collectives.verdict import Verdict, judge

VERDICT_FILE = "collectives-verdict.json"
BACKGROUND_ABORT = "ended by SIGABRT from a background thread"
_GLOO = "Gloo does that to a rank that is sent more than its own call expects"
_DISAGREE = "The ranks do not make the same collectives in the same order. Have all of them make that call, or none."
_UNEVEN = "Give every rank the same number of batches, and let none skip a backward pass, or use DDP's join()."
_ADVICE_FOR_BUGS = {
    "ran_out": _UNEVEN,
    "mismatch": _DISAGREE,
    "other_group": _DISAGREE,
    "alone": _DISAGREE,
}
_TIMED_OUT = re.compile(r"Timed out|timeout", re.IGNORECASE)


def as_crash(verdict: Verdict) -> dict[str, Any]:
    """The verdict as the fields of the culprit's Crash, so that nodes without the culprit's files can report it."""
    fields: dict[str, Any] = {"rank": verdict.culprit}
    if verdict.culprit is not None and verdict.culprit in verdict.snapshots:
        fields |= verdict.snapshots[verdict.culprit].where
    # Under NCCL the culprit's Python has run past the call, so prefer the call's own line to that in its stack.
    call = verdict.culprits_call
    if call is not None and call.location:
        fields["location"] = call.location
    return fields | {
        "message": wording.message(verdict),
        "collective": verdict.as_json(),
        "unusual": wording.departure(verdict, fields.get("location")),
    }


def explain(processes: Sequence[Process], crashes: Sequence[Crash]) -> list[Crash] | None:
    """The crashes with the culprit's first, or None if the collectives tell nothing."""
    snapshots = _snapshots(processes)
    aborted = {crash.rank for crash in crashes if crash.message.startswith(BACKGROUND_ABORT)}
    verdict = _find_verdict(processes, snapshots, aborted)
    if not verdict:
        return None
    waiting = set(verdict["collective"]["waiting_ranks"])
    waiting.update(rank for rank, snapshot in snapshots.items() if snapshot.pending)
    stuck = waiting & aborted  # as by NCCL's watchdog
    crashes = [attrs.evolve(own, stuck=True) if own.rank in stuck else own for own in crashes]
    cause = _cause_of_stall(crashes, snapshots)
    if cause:
        culprit = _with_collective(cause, verdict, was_aborted=cause.rank in aborted)
    else:
        culprit = _culprit_by_verdict(verdict, crashes)
    return [culprit, *(crash for crash in crashes if crash.rank != culprit.rank)]


def _find_verdict(
    processes: Sequence[Process], snapshots: Mapping[int, Snapshot], aborted: set[int]
) -> dict[str, Any] | None:
    """The verdict, in the form that `as_crash` gives, or None if there is none yet.

    It is judged from the snapshots if every rank's folder is here. Otherwise it is the one shared in a roll call.
    """
    if len(processes) < processes[0].world_size:
        return _shared_verdict(processes)
    may_yet_answer = any(process.alive and process.rank not in snapshots for process in processes)
    if may_yet_answer and not _shared_verdict(processes):
        return None
    verdict = judge(snapshots, len(processes), aborted - snapshots.keys())
    return as_crash(verdict) if verdict else None


def _cause_of_stall(crashes: Sequence[Crash], snapshots: Mapping[int, Snapshot]) -> Crash | None:
    """The first crash that does not follow from the stall, unless a rank hung before it."""
    for crash in crashes:
        if not _follows_from_stall(crash, crashes, snapshots):
            hangs = [other for other in crashes if other.cause == "hang"]
            hung_before = any(hang.time < crash.time for hang in hangs)
            return None if hung_before else crash
    return None


def _follows_from_stall(
    crash: Crash,
    crashes: Sequence[Crash],
    snapshots: Mapping[int, Snapshot],
) -> bool:
    has_left = crash.rank in snapshots and snapshots[crash.rank].has_left
    if crash.stuck or crash.lost_a_peer or has_left:
        return True
    # A launcher ends the other ranks once one has given up waiting.
    if crash.signal not in ("SIGTERM", "SIGKILL"):
        return False
    return any(_gave_up(other) and other.time < crash.time + 0.5 for other in crashes)


def _gave_up(crash: Crash) -> bool:
    return crash.stuck or bool(crash.lost_a_peer and _TIMED_OUT.search(crash.message))


def _with_collective(cause: Crash, verdict: dict[str, Any], was_aborted: bool) -> Crash:
    """The crash that caused the stall, with the collective from which its rank is missing."""
    collective = verdict["collective"]
    if cause.rank not in collective["missing_ranks"]:
        return attrs.evolve(cause, collective=None)
    cause = attrs.evolve(cause, collective=collective)
    if was_aborted and collective["backend"] == "gloo":
        message = f"{cause.message}. {_GLOO}: {verdict['message']}"
        return attrs.evolve(cause, message=message, action="fix", advice=_DISAGREE)
    return cause


def _culprit_by_verdict(verdict: dict[str, Any], crashes: Sequence[Crash]) -> Crash:
    fields = dict(verdict)
    if fields["rank"] is None:
        fields["rank"] = crashes[0].rank
    advice = _ADVICE_FOR_BUGS.get(verdict["collective"]["reason"])
    if advice:
        fields |= {"action": "fix", "advice": advice}
    own = next((crash for crash in crashes if crash.rank == fields["rank"]), None)
    if own and own.cause in ("hang", "exit"):
        return _merged(own, fields)
    # It was ended afterwards, is still busy elsewhere, or is on another node.
    known = own or Crash("hang", fields["rank"], crashes[0].step, "")
    as_a_hang = attrs.evolve(known, cause="hang", signal=None, exit_code=None, stuck=True)
    fields["time"] = min(crash.time for crash in crashes)
    return attrs.evolve(as_a_hang, **fields)


def _merged(own: Crash, verdict: dict[str, Any]) -> Crash:
    """Add the verdict to the culprit's own Crash.

    The Crash keeps its step and its stack, which are later than the verdict's and include its DataLoader workers.
    """
    fields = dict(verdict)
    for name in ("step", "stage", "phase"):
        fields.pop(name, None)
    if own.stack:
        fields.pop("stack", None)
    collective = verdict["collective"]
    if own.location and not collective["instead"] and collective["reason"] != "alone":
        fields["location"] = own.location
    fields["message"] = f"{own.message}; {verdict['message']}"
    fields["unusual"] = [*verdict.get("unusual", ()), *own.unusual]
    return attrs.evolve(own, **fields)


def _snapshots(processes: Sequence[Process]) -> dict[int, Snapshot]:
    found = []
    for process in processes:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            found.append(Snapshot.from_json((process.folder / FILE).read_bytes()))
    return {snapshot.rank: snapshot for snapshot in found}


def _shared_verdict(processes: Sequence[Process]) -> dict[str, Any] | None:
    for process in processes:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((process.folder / VERDICT_FILE).read_bytes()))
    return None
