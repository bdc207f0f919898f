"""Of the stalls in all groups, picks the one that the others follow from, and the rank at fault in it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from fkat_crash._collectives.snapshot import Call, Signature, Snapshot
from fkat_crash._collectives.stalls import Stall, find_stalls


@attrs.frozen
class Verdict:
    """Which rank holds up which collective, and why. `reason` is one of:

    absent       the culprit has not made the call, and waits in no other
    ran_out      its data has run out before the others'
    mismatch     it has called something else under the same sequence number
    other_group  it waits in another group, which waits for this one
    alone        only it makes the call, and the others have gone on
    all_joined   nobody is at fault as far as the calls tell, so there is no culprit
    """

    reason: str
    culprit: int | None
    stall: Stall
    waiting: list[int]
    missing: list[int]
    snapshots: Mapping[int, Snapshot]

    @property
    def call(self) -> Call:
        """The call that the waiting ranks have made."""
        return self.stall.calls[self.waiting[0]]

    @property
    def instead(self) -> Call | None:
        """The call that the culprit has made in place of the awaited one, or None."""
        culprit = self.culprit
        if culprit is None or culprit not in self.missing or culprit not in self.snapshots:
            return None
        if culprit in self.stall.calls:
            return self.stall.calls[culprit]
        pending = self.snapshots[culprit].pending
        return next((call for group, call in pending if group != self.stall.group), None)

    @property
    def culprits_call(self) -> Call | None:
        """The call with which the culprit departed from the other ranks, or None."""
        return self.call if self.reason == "alone" else self.instead

    def as_json(self) -> dict[str, Any]:
        name, _, backend = self.stall.group.rpartition("/")
        return {
            **_describe(self.call),
            "sequence": self.call.sequence,
            "group": name,
            "group_ranks": self.stall.members,
            "backend": backend,
            "missing_ranks": self.missing,
            "waiting_ranks": self.waiting,
            "reason": self.reason,
            "instead": _describe(self.instead) if self.instead else None,
        }


def _describe(call: Call) -> dict[str, Any]:
    return {
        "operation": call.operation,
        "shapes": call.shapes,
        "dtype": call.dtype,
        "location": call.location,
    }


def judge(
    snapshots: Mapping[int, Snapshot],
    world_size: int,
    aborted: Collection[int] = (),
) -> Verdict | None:
    """The verdict on these snapshots, or None if no collective is stalled.

    `aborted` are ranks without a snapshot that gloo may have ended, as it does to one that gets too large a tensor.
    """
    stalls = find_stalls(snapshots, world_size)
    if not stalls:
        return None
    judging = _Judging(snapshots, aborted)
    mismatches = [stall for stall in stalls if stall.is_mismatch]
    if mismatches:
        return judging.of_mismatch(min(mismatches, key=_earliest_call))
    with_absent = [stall for stall in stalls if stall.absent]
    if not with_absent:
        return Verdict("all_joined", None, stalls[0], sorted(stalls[0].calls), [], snapshots)
    waiting = {rank for stall in with_absent for rank in stall.calls}
    # The others follow from a stall with an absent rank that waits nowhere else.
    roots = [stall for stall in with_absent if not waiting.issuperset(stall.absent)]
    if not roots:
        return judging.of_circle(with_absent)
    root = max(roots, key=lambda stall: (waiting.isdisjoint(stall.absent), _share_joined(stall)))
    return judging.of_absence(root, [rank for rank in root.absent if rank not in waiting])


def _earliest_call(stall: Stall) -> int:
    return min(call.order for call in stall.calls.values())


def _share_joined(stall: Stall) -> float:
    return len(stall.calls) / len(stall.members)


@attrs.frozen
class _Judging:
    """Finds the rank at fault, with a method for each kind of stall."""

    snapshots: Mapping[int, Snapshot]
    aborted: Collection[int]

    def of_mismatch(self, stall: Stall) -> Verdict:
        """Group the ranks by the call that they made, and blame all but the side that is likeliest to be right."""
        sides: dict[Signature, list[int]] = defaultdict(list)
        for rank, call in sorted(stall.calls.items()):
            sides[call.signature].append(rank)
        smallest = min(sides, key=lambda signature: signature.elements)
        aborted = [rank for rank in stall.absent if rank in self.aborted]

        def aborted_with(signature: Signature) -> list[int]:
            return aborted if signature == smallest else []

        def weight(signature: Signature) -> tuple[object, ...]:
            ranks = sides[signature]
            others = [rank for rank in stall.calls if rank not in ranks]
            has_data = not self._ran_out(ranks, others)
            size = len(ranks) + len(aborted_with(signature))
            is_routine = not any(stall.calls[rank].is_new for rank in ranks)
            is_known = not any(stall.calls[rank].is_first for rank in ranks)
            # Between equals, rank 0 is the one that scripts give other work to.
            return has_data, size, is_routine, is_known, 0 not in ranks

        right = max(sides, key=weight)
        odd = sorted(rank for rank in stall.calls if rank not in sides[right])
        waiting = sides[right] + aborted_with(right)
        missing = sorted({*odd, *stall.absent}.difference(aborted_with(right)))
        reason = "ran_out" if self._ran_out(odd, sides[right]) else "mismatch"
        return Verdict(reason, odd[0], stall, waiting, missing, self.snapshots)

    def of_absence(self, stall: Stall, suspects: list[int]) -> Verdict:
        waiting = sorted(stall.calls)
        culprit = min(suspects, key=self._innocence)
        if self._ran_out([culprit], waiting):
            reason = "ran_out"
        elif self._is_alone(stall):
            reason = "alone"
            culprit = waiting[0]
        else:
            reason = "absent"
        return Verdict(reason, culprit, stall, waiting, stall.absent, self.snapshots)

    def of_circle(self, stalls: list[Stall]) -> Verdict:
        """Judge stalls whose missing ranks all wait elsewhere. The culprit has left its routine, or is outnumbered."""
        strays = {rank for stall in stalls for rank, call in stall.calls.items() if call.is_new}

        def weight(stall: Stall) -> tuple[object, ...]:
            has_data = self._ran_out(stall.absent, list(stall.calls))
            is_routine = strays.isdisjoint(stall.calls)
            lacks_a_stray = not strays.isdisjoint(stall.absent)
            return has_data, lacks_a_stray, is_routine, _share_joined(stall)

        stall = max(stalls, key=weight)
        culprit = min(stall.absent, key=lambda rank: rank not in strays)
        waiting = sorted(stall.calls)
        reason = "ran_out" if self._ran_out([culprit], waiting) else "other_group"
        return Verdict(reason, culprit, stall, waiting, stall.absent, self.snapshots)

    def _is_alone(self, stall: Stall) -> bool:
        """Whether it is the callers that have strayed, and the absent ranks have rightly gone on."""
        is_outnumbered = len(stall.calls) < len(stall.absent)
        is_tied = len(stall.calls) == len(stall.absent)
        is_new = all(call.is_new for call in stall.calls.values())
        if not (is_outnumbered or (is_tied and is_new)):
            return False
        caller = min(stall.calls)
        return all(self._has_gone_on(rank, caller) for rank in stall.absent)

    def _ran_out(self, ranks: list[int], others: list[int]) -> bool:
        """Whether `ranks` have ended an epoch in which the `others` have been seen to get a further batch."""
        if not all(rank in self.snapshots for rank in (*ranks, *others)):
            return False
        ended = min(self.snapshots[rank].epochs_ended for rank in ranks)
        batches = max(self.snapshots[rank].batches_at_last_epoch_end for rank in ranks)

        def has_a_further_batch(other: Snapshot) -> bool:
            return other.in_epoch and other.epochs_ended < ended and other.batches_begun > batches

        return all(has_a_further_batch(self.snapshots[rank]) for rank in others)

    def _has_gone_on(self, rank: int, caller: int) -> bool:
        snapshot = self.snapshots.get(rank)
        if snapshot is None:
            return rank in self.aborted
        has_left_early = snapshot.has_left and snapshot.in_epoch
        if has_left_early:
            return False
        return bool(snapshot.pending) or snapshot.progress > self.snapshots[caller].progress

    def _innocence(self, rank: int) -> tuple[object, ...]:
        """A sort key for absent ranks, on which the likeliest culprit is lowest.

        Gloo records no send or receive, so a rank in torch.distributed may be waiting for another.
        """
        snapshot = self.snapshots.get(rank)
        if snapshot is None:
            return False, (), rank
        _, _, last_frame = snapshot.where.get("stack", "").rpartition('File "')
        last_file, _, _ = last_frame.partition('"')
        return "torch/distributed/" in last_file, snapshot.progress, rank
