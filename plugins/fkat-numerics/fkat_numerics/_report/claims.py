"""Decides which rank reports a fault that the collectives have carried to all of them.

Each rank claims what it saw itself. A claim yields to an earlier one, and within a step to one that came sooner: the
batch, then the loss, then the gradients, then the weights. Claims travel in the background, and never in a collective.
"""

import contextlib
from typing import NamedTuple

from fkat_core import Run, RunFolder, RunFolderError
from fkat_numerics._records import Incident

_PREFIX = "numerics/"
_ORDER = ("batch", "loss", "gradients", "weights")
_STEPS_TO_SPREAD = 2
_MAX_RANKS_TO_READ = 128  # every rank may ask at once, which a large job's filesystem should be spared


class _Place(NamedTuple):
    """When a fault showed: the step, and within it an index into `_ORDER`."""

    step: int
    order: int

    @property
    def key(self) -> str:
        return f"{_PREFIX}{self.step}/{_ORDER[self.order]}"


class Claims:
    """Tells the other ranks what this one has seen, and learns what they have."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._known: dict[str, set[int]] = {}

    def make(self, incident: Incident) -> None:
        self._run.share(_place(incident).key, self._run.rank)
        if incident.first == "gradients" and incident.origin and incident.origin.is_at_fault:
            self._run.share(_operation_key(incident), self._run.rank)

    def gather(self, incidents: list[Incident]) -> None:
        """Learn the claims that bear on these incidents."""
        keys: set[str] = set()
        for incident in incidents:
            keys.update(place.key for place in _before(incident))
            keys.add(_place(incident).key)
            keys.add(_operation_key(incident))
        for key in keys:
            self._add(key, self._run.shared(key))
        if self._run.world_size <= _MAX_RANKS_TO_READ:
            self._read_run_folder()

    def ranks(self, incident: Incident) -> list[int]:
        """The ranks on which the incident began, or an empty list if it came to this rank from another."""
        if any(place.key in self._known for place in _before(incident)):
            return []
        others = self._known.get(_place(incident).key, ())
        return sorted({self._run.rank, *others})

    def is_operation_known(self, incident: Incident) -> bool:
        """Whether a rank has traced the incident to an operation. Under sharding, all see the same bad gradients."""
        return _operation_key(incident) in self._known

    def _read_run_folder(self) -> None:
        """Add the claims in the run folder, which has even those that a job's last moments left no time to send."""
        with contextlib.suppress(OSError, RunFolderError):
            for process in RunFolder(self._run.folder).ranks.values():
                for event in process.events("shared"):
                    self._add(str(event.get("key")), event.get("value"))

    def _add(self, key: str, rank: object) -> None:
        if key.startswith(_PREFIX) and isinstance(rank, int):
            self._known.setdefault(key, set()).add(rank)


def _place(incident: Incident) -> _Place:
    return _Place(incident.began, _ORDER.index(incident.first))


def _before(incident: Incident) -> list[_Place]:
    """The earlier places at which a claim would explain the incident. Only the weights carry a fault across steps."""
    own = _place(incident)
    steps_back = _STEPS_TO_SPREAD if incident.first == "weights" else 0
    places = []
    for step in range(own.step - steps_back, own.step + 1):
        places += [_Place(step, order) for order in range(len(_ORDER))]
    return [place for place in places if place < own]


def _operation_key(incident: Incident) -> str:
    return f"{_place(incident).key}/operation"
