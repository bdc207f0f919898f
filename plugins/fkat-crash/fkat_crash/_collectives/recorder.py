"""Reads torch's Flight Recorder, which keeps each rank's last 2,000 collectives. Gloo and NCCL have one each."""

import contextlib
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fkat_core import Frame, user_frame
from fkat_crash._collectives.routine import Routine
from fkat_crash._collectives.snapshot import DONE, QUEUED, STARTED, Call, Group

Entry = dict[str, Any]

_AROUND = 12  # calls that are kept on each side of the first that is not done
_NAMES = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_NON_GROUP_MEMBER = -100  # what torch has in place of a group that this rank is not in


def status() -> list[Any]:
    """A value that changes whenever a collective is queued or done. It is quick to get, unlike `groups`."""
    return [dump.get("pg_status") for dump in _dumps(entries=False, stacks=False)]


def shortest_timeout() -> float | None:
    """The shortest timeout of this rank's process groups, in seconds, or None if none is known."""
    timeouts = []
    for group in _live_groups():
        with contextlib.suppress(AttributeError, RuntimeError):
            backends = [group._get_backend(device_type) for device_type in group._device_types]
            timeouts += [backend.options._timeout.total_seconds() for backend in backends]
    return min(timeouts, default=None)


def groups(
    last_has_failed: bool = False,
    with_lines: bool = False,
) -> tuple[dict[str, Group], float | None]:
    """This rank's groups, and the shortest timeout of its waiting calls, in seconds.

    `with_lines` adds each call's line. For that torch imports its compiler, which takes seconds and memory.
    """
    entries: list[Entry] = []
    for dump in _dumps(entries=True, stacks=with_lines):
        entries += dump.get("entries", ())
    entries.sort(key=lambda entry: entry["time_created_ns"])
    if last_has_failed and entries:  # gloo retires a call that has failed like any other
        entries[-1].update(retired=False, state="scheduled")
    members = {group.group_name: sorted(ranks) for group, ranks in _live_groups().items()}
    waiting = [entry for entry in _unbatched(entries) if _state(entry) != DONE]
    timeouts = [entry["timeout_ms"] / 1e3 for entry in waiting]
    return from_entries(entries, members), min(timeouts, default=None)


def from_entries(entries: Iterable[Entry], members: Mapping[str, list[int]]) -> dict[str, Group]:
    """Sort the Flight Recorder's entries into groups, whose keys are `name/backend`.

    `entries` are in the order of the calls. `members` has each group's ranks by its name.
    """
    calls: dict[tuple[str, str], list[tuple[Call, Entry]]] = defaultdict(list)
    routine = Routine()
    for order, entry in enumerate(_unbatched(entries)):
        backend, _, operation = entry["profiling_name"].partition(":")
        name = entry["process_group"][0]
        call = Call(
            sequence=entry["collective_seq_id"],
            operation=_NAMES.get(operation, operation),
            shapes=entry["input_sizes"],
            dtype=next(iter(entry["input_dtypes"]), ""),
            state=_state(entry),
            order=order,
        )
        calls[name, backend].append((routine.place(name, call), entry))
    # One group may have two backends, each with numbers of its own.
    by_name = {}
    for (name, backend), own in calls.items():
        by_name[f"{name}/{backend}"] = _group(own, members.get(name), backend)
    return by_name


def _unbatched(entries: Iterable[Entry]) -> list[Entry]:
    """The entries, with each call of a batch in its batch's state, and without those that stand for whole batches.

    NCCL notes each call of `batch_isend_irecv`, and never completes or retires it. Only an entry called `coalesced`,
    which follows them under the same sequence number, has the batch's state. So it is with coalesced collectives.
    """
    found: list[Entry] = []
    unclosed: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        sequence = entry.get("p2p_seq_id") if entry["is_p2p"] else entry["collective_seq_id"]
        batch = entry["process_group"][0], entry["is_p2p"], sequence
        if entry["profiling_name"].endswith(":coalesced") and batch in unclosed:
            for member in unclosed.pop(batch):
                member.update(state=entry["state"], retired=entry["retired"])
        else:
            found.append(dict(entry))
            unclosed[batch].append(found[-1])
    return found


def _group(calls: list[tuple[Call, Entry]], ranks: list[int] | None, backend: str) -> Group:
    # Of coalesced calls, which share a sequence number, the last stands for all.
    by_sequence = {call.sequence: (call, entry) for call, entry in calls if not entry["is_p2p"]}
    is_everyone = ranks is not None and len(ranks) == _world_size()
    return Group(
        ranks=None if is_everyone else ranks,
        backend=backend,
        last=max(by_sequence, default=0),
        calls=_around_the_first_waiting(list(by_sequence.values())),
        transfers=_waiting_transfers(calls, ranks)[:_AROUND],
    )


def _around_the_first_waiting(collectives: list[tuple[Call, Entry]]) -> list[Call]:
    waiting = (index for index, (call, _) in enumerate(collectives) if call.state != DONE)
    first = next(waiting, len(collectives))
    kept = collectives[max(first - _AROUND, 0) : first + _AROUND]
    return [_located(call, entry) for call, entry in kept]


def _waiting_transfers(calls: list[tuple[Call, Entry]], ranks: list[int] | None) -> list[Call]:
    transfers = []
    for call, entry in calls:
        if not entry["is_p2p"] or call.state == DONE:
            continue
        match = _TRANSFER.match(call.operation)
        if match:
            peer_in_group = int(match[2])
            peer = ranks[peer_in_group] if ranks else peer_in_group
            transfers.append(_located(call._replace(operation=match[1], peer=peer), entry))
    return transfers


def _located(call: Call, entry: Entry) -> Call:
    outermost_first = reversed(entry.get("frames") or ())
    frames = [Frame(frame["filename"], frame["line"], frame["name"]) for frame in outermost_first]
    own = user_frame(frames)
    return call._replace(shapes=call.shapes[:8], location=own.location if own else None)


def _state(entry: Entry) -> str:
    if entry["retired"] or entry["state"] == "completed":
        return DONE
    return STARTED if entry["state"] == STARTED else QUEUED


def _dumps(entries: bool, stacks: bool) -> list[dict[str, Any]]:
    native = getattr(sys.modules.get("torch"), "_C", None)
    c10d = getattr(native, "_distributed_c10d", None)
    names = ("_dump_fr_trace", "_dump_nccl_trace")
    readers = [getattr(c10d, name) for name in names if hasattr(c10d, name)]
    return [pickle.loads(read(entries, stacks, False)) for read in readers]


def _live_groups() -> dict[Any, dict[int, int]]:
    """The ranks of each process group, from torch.distributed, as the Flight Recorder lists none under gloo."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    ranks_by_group = dict(getattr(world, "pg_group_ranks", {}))
    return {group: ranks for group, ranks in ranks_by_group.items() if group != _NON_GROUP_MEMBER}


def _world_size() -> int:
    return max(map(len, _live_groups().values()), default=0)
