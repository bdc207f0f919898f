"""Lines up the ranks' calls in each process group, and finds the first that cannot complete."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import attrs

from fkat_crash._collectives.snapshot import DONE, QUEUED, STARTED, Call, Snapshot


@attrs.frozen
class Stall:
    """A call that cannot complete, as each rank of its group sees it."""

    group: str
    members: list[int]
    calls: dict[int, Call]
    """By rank, what each has called under this sequence number."""
    absent: list[int]
    """The ranks that have not reached this call, or of which nothing is known."""

    @property
    def is_mismatch(self) -> bool:
        return len({call.signature for call in self.calls.values()}) > 1


def find_stalls(snapshots: Mapping[int, Snapshot], world_size: int) -> list[Stall]:
    stalls = list(_unanswered_transfers(snapshots))
    for name, members in _stuck_groups(snapshots, world_size).items():
        stall = _most_telling(_lined_up(name, members, snapshots))
        if stall:
            stalls.append(stall)
    with_a_suspect = [stall for stall in stalls if stall.absent or stall.is_mismatch]
    if with_a_suspect:
        return with_a_suspect
    first_waiting_in = {}
    for rank, snapshot in snapshots.items():
        pending = snapshot.pending
        if pending:
            first_waiting_in[rank], _ = pending[0]
    return [_by_the_devices(stall, first_waiting_in) for stall in stalls]


def _lined_up(name: str, members: list[int], snapshots: Mapping[int, Snapshot]) -> list[Stall]:
    """What a group's ranks have called under each sequence number, in order."""
    calls: dict[int, dict[int, Call]] = defaultdict(dict)
    last = dict.fromkeys(members, 0)
    for rank in members:
        group = snapshots[rank].groups.get(name) if rank in snapshots else None
        if group:
            last[rank] = group.last
            for call in group.calls:
                calls[call.sequence][rank] = call
    lined_up = []
    for sequence in sorted(calls):
        absent = [rank for rank in members if last[rank] < sequence]
        lined_up.append(Stall(name, members, calls[sequence], absent))
    return lined_up


def _most_telling(stalls: list[Stall]) -> Stall | None:
    """A group's first mismatch or, failing that, the first waiting call with an absent rank, or any waiting call.

    Gloo completes some calls that do not match, and the job then stalls on a later one.
    """
    mismatches = [stall for stall in stalls if stall.is_mismatch]
    waiting = [stall for stall in stalls if _any_waits(stall.calls.values())]
    with_absent = [stall for stall in waiting if stall.absent]
    return next(iter(mismatches or with_absent or waiting), None)


def _any_waits(calls: Iterable[Call]) -> bool:
    return any(call.state != DONE for call in calls)


def _stuck_groups(snapshots: Mapping[int, Snapshot], world_size: int) -> dict[str, list[int]]:
    """The members of each group in which some rank waits."""
    groups = [named for snapshot in snapshots.values() for named in snapshot.groups.items()]
    known = {name: group.ranks for name, group in groups if group.ranks}
    stuck = dict.fromkeys(name for name, group in groups if _any_waits(group.calls))
    return {name: known.get(name) or list(range(world_size)) for name in stuck}


def _unanswered_transfers(snapshots: Mapping[int, Snapshot]) -> Iterator[Stall]:
    for rank, snapshot in snapshots.items():
        for name, group in snapshot.groups.items():
            for call in group.transfers:
                if call.peer is None:
                    continue
                if not _is_answered(call, rank, name, snapshots.get(call.peer)):
                    yield Stall(name, sorted([rank, call.peer]), {rank: call}, [call.peer])


def _is_answered(call: Call, rank: int, group: str, peer: Snapshot | None) -> bool:
    """Whether the peer has the receive for this send, or the send for this receive."""
    if peer is None or group not in peer.groups:
        return False
    theirs = peer.groups[group].transfers
    return any(other.peer == rank and other.operation != call.operation for other in theirs)


def _by_the_devices(stall: Stall, first_waiting_in: Mapping[int, str]) -> Stall:
    """The stall, with ranks counted as absent if their device has not reached the call.

    Under NCCL a host only queues a call. Its device may still be at an earlier one, or in a kernel.
    """
    has_started = any(call.state == STARTED for call in stall.calls.values())
    late = [
        rank
        for rank, call in stall.calls.items()
        if call.state == QUEUED and (has_started or first_waiting_in[rank] != stall.group)
    ]
    calls = {rank: call for rank, call in stall.calls.items() if rank not in late}
    return attrs.evolve(stall, calls=calls, absent=late) if calls else stall
