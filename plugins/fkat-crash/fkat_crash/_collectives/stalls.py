"""Lines up the ranks' calls in each process group, and finds the first that cannot complete."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import attrs

from fkat_crash._collectives.snapshot import DONE, QUEUED, STARTED, Call, Snapshot


@attrs.frozen
class Stall:
    group: str
    members: list[int]
    calls: dict[int, Call]
    """By rank, what each has called under this sequence number."""
    absent: list[int]
    """Those that have not got so far, or of which nothing is known."""

    @property
    def is_mismatch(self) -> bool:
        return len({call.signature for call in self.calls.values()}) > 1


def find_stalls(snapshots: Mapping[int, Snapshot], world_size: int) -> list[Stall]:
    stalls = list(_transfers(snapshots))
    for name, members in _stuck_groups(snapshots, world_size).items():
        calls: dict[int, dict[int, Call]] = defaultdict(dict)
        last = dict.fromkeys(members, 0)
        for rank in members:
            if rank in snapshots and (group := snapshots[rank].groups.get(name)):
                last[rank] = group.last
                for call in group.calls:
                    calls[call.sequence][rank] = call
        found = [Stall(name, members, calls[n], [rank for rank in members if last[rank] < n]) for n in sorted(calls)]
        waiting = [stall for stall in found if any(call.state != DONE for call in stall.calls.values())]
        # Gloo completes some calls that do not match, and the job then stalls on a later one.
        telling = [one for one in found if one.is_mismatch] or [one for one in waiting if one.absent] or waiting
        stalls += telling[:1]
    if any(stall.absent or stall.is_mismatch for stall in stalls):
        return [stall for stall in stalls if stall.absent or stall.is_mismatch]
    heads = {rank: pending[0][0] for rank, snapshot in snapshots.items() if (pending := snapshot.pending)}
    return [_by_the_devices(stall, heads) for stall in stalls]


def _stuck_groups(snapshots: Mapping[int, Snapshot], world_size: int) -> dict[str, list[int]]:
    groups = [(name, group) for snapshot in snapshots.values() for name, group in snapshot.groups.items()]
    known = {name: group.ranks for name, group in groups if group.ranks}
    stuck = dict.fromkeys(name for name, group in groups if any(call.state != DONE for call in group.calls))
    return {name: known.get(name) or list(range(world_size)) for name in stuck}


def _transfers(snapshots: Mapping[int, Snapshot]) -> Iterator[Stall]:
    for rank, snapshot in snapshots.items():
        for name, group in snapshot.groups.items():
            for call in group.transfers:
                theirs = (
                    snapshots[call.peer].groups.get(name) if call.peer in snapshots and call.peer is not None else None
                )
                if call.peer is not None and not _is_answered(call, rank, theirs.transfers if theirs else ()):
                    yield Stall(name, sorted([rank, call.peer]), {rank: call}, [call.peer])


def _is_answered(call: Call, rank: int, theirs: Collection[Call]) -> bool:
    return any(other.peer == rank and other.operation != call.operation for other in theirs)


def _by_the_devices(stall: Stall, heads: Mapping[int, str]) -> Stall:
    """Under NCCL a host only queues a call. Its device may still be at an earlier one, or in a kernel."""
    has_started = any(call.state == STARTED for call in stall.calls.values())
    late = [
        rank
        for rank, call in stall.calls.items()
        if call.state == QUEUED and (has_started or heads[rank] != stall.group)
    ]
    calls = {rank: call for rank, call in stall.calls.items() if rank not in late}
    return attrs.evolve(stall, calls=calls, absent=late) if calls else stall
