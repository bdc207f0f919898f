"""A verdict in words."""

import re

from fkat_core import parse_stack
from fkat_core.toolkit import name_ranks
from fkat_crash._collectives.snapshot import Call, Snapshot
from fkat_crash._collectives.verdict import Verdict

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
}
# Functions and libraries in a stack that show what a call is for.
_PURPOSES = {
    "saves a checkpoint": re.compile(r"distributed/checkpoint|(\b|_)(save|state_dict|checkpoint)(\b|_)"),
    "logs or evaluates": re.compile(r"torchmetrics|logger_connector|(\b|_)(log|logging|eval|evaluate|validate)(\b|_)"),
}


def message(verdict: Verdict) -> str:
    collective = _collective(verdict)
    culprit = f"rank {verdict.culprit}"
    waiting = _few(verdict.waiting)
    missing = _few(verdict.missing)
    verb = "waits" if len(verdict.waiting) == 1 else "wait"
    wait = f"{waiting} {verb} in {collective}"
    instead = verdict.instead
    match verdict.reason:
        case "all_joined":
            return f"all ranks have joined {collective}, and it does not complete: suspect the network or a device"
        case "ran_out":
            return f"the data of {missing} ran out first, and {wait} with a further batch"
        case "alone":
            return f"only {waiting} called {collective}, and {missing} went on{_purpose(verdict)}"
        case "mismatch" if instead:
            what = instead.operation + _tensors(instead)
            return f"{wait}, but {culprit} called {what}{_purpose(verdict)}"
        case "other_group" if instead:
            other = "for another rank" if instead.peer is not None else "of another group"
            return f"{wait}, but {culprit} waits in {instead.operation} {other}{_purpose(verdict)}"
    have = "has" if len(verdict.missing) == 1 else "have"
    return f"{wait}, which {missing} {have} not joined"


def _collective(verdict: Verdict) -> str:
    """Such as `all_reduce number 12 of float32[8] in the group of ranks 0-3`."""
    call = verdict.call
    members = verdict.stall.members
    is_transfer = call.peer is not None
    is_subgroup = len(members) < len({*members, *verdict.snapshots})
    text = call.operation
    if not is_transfer:
        text += f" number {call.sequence:,}"
    if verdict.reason == "mismatch":
        text += _tensors(call)
    if is_subgroup and not is_transfer:
        text += f" in the group of {_few(members)}"
    return text


def departure(verdict: Verdict, location: str | None) -> list[str]:
    """A sentence on how the culprit's call, made at `location`, departs from its usual order. Empty if it does not."""
    call = verdict.culprits_call
    if call is None or not call.is_new or verdict.reason == "ran_out":
        return []
    rank = f"Rank {verdict.culprit}"
    what = f"{call.operation} at {location}" if location else call.operation
    if call.skips:
        return [f"{rank} has left out the {call.usual} that it has always called at this point, and gone on to {what}."]
    if call.usual == call.operation:
        return [f"{rank} calls {what} with other tensors or another group than it always has at this point."]
    if call.usual:
        return [f"{rank} calls {what}, where it has always called {call.usual}."]
    return [f"{rank} calls {what}, which it has not called at this point before."]


def _purpose(verdict: Verdict) -> str:
    """A sentence to append if the culprit is saving, logging or evaluating while the others are not."""
    others = verdict.missing if verdict.reason == "alone" else verdict.waiting
    doing = _doing(verdict.snapshots.get(verdict.culprit or 0))
    theirs = _doing(verdict.snapshots.get(others[0]))
    if not doing or doing == theirs:
        return ""
    return f". It {doing} while the others do not, and every rank has to make the collectives in that code"


def _doing(snapshot: Snapshot | None) -> str | None:
    if snapshot is None:
        return None
    frames = parse_stack(snapshot.where.get("stack", ""))
    phase = snapshot.where.get("phase") or ""
    functions = [frame.function for frame in frames]
    installed = [frame.file for frame in frames if "-packages/" in frame.file]
    libraries = [file.rpartition("-packages/")[2] for file in installed]
    names = " ".join([phase, *functions, *libraries])
    return next((purpose for purpose, signs in _PURPOSES.items() if signs.search(names)), None)


def _tensors(call: Call) -> str:
    if not call.shapes or call.operation == "barrier":
        return ""
    dtype = _DTYPES.get(call.dtype, call.dtype.lower())
    more = " and more" if len(call.shapes) > 1 else ""
    return f" of {dtype}{call.shapes[0]}{more}"


def _few(ranks: list[int]) -> str:
    named = name_ranks(sorted(ranks))
    return named if len(named) <= 40 else f"{len(ranks):,} ranks"
