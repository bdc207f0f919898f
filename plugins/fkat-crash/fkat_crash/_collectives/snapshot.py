"""Where one rank stands among its collectives. It is JSON in the store and in the run folder."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

FILE = "collectives.json"
DONE = "done"
QUEUED = "queued"
STARTED = "started"
# In the others, such as all_gather and all_to_all, ranks may give different amounts.
_SAME_SIZE = (
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)


class Signature(NamedTuple):
    """What all of a group's ranks have to agree on in a call."""

    operation: str
    elements: int = 0
    dtype: str = ""


class Call(NamedTuple):
    """One collective, send or receive that a rank has called."""

    sequence: int
    operation: str
    shapes: list[list[int]]
    dtype: str
    state: str
    order: int
    """The call's position among this rank's calls in all groups."""
    is_new: bool = False
    """Whether this is the first time that it follows the call before it. False for a rank's first few calls."""
    location: str | None = None
    peer: int | None = None
    """The other rank of a send or a receive."""
    is_first: bool = False
    """Whether the rank has not called this operation before, as far back as torch's record goes."""
    usual: str | None = None
    """For a new call, the operation that has always come at this point."""
    skips: bool = False
    """Whether this call has always come after the `usual` one, which the rank has therefore skipped."""

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def signature(self) -> Signature:
        if self.operation in _SAME_SIZE:
            return Signature(self.operation, self.elements, self.dtype)
        return Signature(self.operation)


def _calls(rows: list[Any]) -> list[Call]:
    return [Call(*row) for row in rows]


@attrs.frozen
class Group:
    """One rank's calls in one process group."""

    ranks: list[int] | None = None
    """The group's ranks. None if it has all of them, or has been destroyed."""
    backend: str = ""
    last: int = 0
    """The sequence number of this rank's last collective."""
    calls: list[Call] = attrs.field(factory=list, converter=_calls)
    """The collectives around the first that is not done, or else the last few."""
    transfers: list[Call] = attrs.field(factory=list, converter=_calls)
    """Sends and receives that are not done."""


def _groups(groups: Mapping[str, Any]) -> dict[str, Group]:
    return {name: _as_group(group) for name, group in groups.items()}


def _as_group(group: Group | dict[str, Any]) -> Group:
    return group if isinstance(group, Group) else Group(**group)


@attrs.frozen
class Snapshot:
    """One rank's collectives at one moment, and how far it has got in training."""

    rank: int
    groups: dict[str, Group] = attrs.field(converter=_groups)
    where: dict[str, Any] = attrs.field(factory=dict)
    """The fields of a Crash that say where the training thread is."""
    epochs_ended: int = 0
    in_epoch: bool = False
    has_left: bool = False
    """Whether the rank's run has ended without a crash."""
    batches_begun: int = 0
    batches_at_last_epoch_end: int = 0

    @property
    def pending(self) -> list[tuple[str, Call]]:
        """The calls that are not done, as pairs of a group's name and a call, the earliest first."""
        pending = []
        for name, group in self.groups.items():
            calls = (*group.calls, *group.transfers)
            pending += [(name, call) for call in calls if call.state != DONE]
        return sorted(pending, key=lambda named: named[1].order)

    @property
    def progress(self) -> tuple[bool, int, int]:
        """A sort key that is greater for a rank that has got further."""
        step = self.where.get("step", 0) if self.where.get("stage") == "train" else 0
        return self.has_left, self.epochs_ended, step

    def to_json(self) -> str:
        as_dict = functools.partial(attrs.asdict, recurse=False)
        return json.dumps(self, default=as_dict, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Snapshot":
        return cls(**json.loads(text))
