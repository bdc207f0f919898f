"""Decides which rank reports a fault that the collectives have carried to all of them.

Each rank claims what it saw itself. A claim yields to an earlier one, and within a step to one that came sooner: the
batch, then the loss, then the gradients, then the weights. Claims travel in the background, and never in a collective.
"""

import contextlib

from fkat_core import Run, RunFolder, RunFolderError
from fkat_numerics._records import Incident

_PREFIX = "numerics/"
_ORDER = ("batch", "loss", "gradients", "weights")
_STEPS_TO_SPREAD = 2
_MAX_RANKS_TO_READ = 128  # every rank may ask at once, which a large job's filesystem should be spared


class Claims:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._known: dict[str, set[int]] = {}

    def make(self, incident: Incident) -> None:
        self._run.share(_key(*_place(incident)), self._run.rank)
        if incident.first == "gradients" and incident.origin and incident.origin.is_at_fault:
            self._run.share(_operation_key(incident), self._run.rank)

    def gather(self, incidents: list[Incident]) -> None:
        """It may read the run folder, which has the claims that a job's last moments left no time to send."""
        keys = {_key(*place) for incident in incidents for place in (*_before(incident), _place(incident))}
        for key in keys.union(map(_operation_key, incidents)):
            self._add(key, self._run.shared(key))
        if self._run.world_size <= _MAX_RANKS_TO_READ:
            with contextlib.suppress(OSError, RunFolderError):
                for process in RunFolder(self._run.folder).ranks.values():
                    for event in process.events("shared"):
                        self._add(str(event.get("key")), event.get("value"))

    def ranks(self, incident: Incident) -> list[int]:
        """Those on which it began. None of them if it came to this rank from another."""
        if any(_key(*place) in self._known for place in _before(incident)):
            return []
        return sorted({self._run.rank, *self._known.get(_key(*_place(incident)), ())})

    def is_operation_known(self, incident: Incident) -> bool:
        """Whether a rank has traced it to an operation, where sharding shows all ranks the same bad gradients."""
        return _operation_key(incident) in self._known

    def _add(self, key: str, rank: object) -> None:
        if key.startswith(_PREFIX) and isinstance(rank, int):
            self._known.setdefault(key, set()).add(rank)


def _place(incident: Incident) -> tuple[int, int]:
    return incident.began, _ORDER.index(incident.first)


def _before(incident: Incident) -> list[tuple[int, int]]:
    """The claims that would explain it. Only the weights carry a fault from one step to the next."""
    step, order = _place(incident)
    steps = range(step - _STEPS_TO_SPREAD * (incident.first == "weights"), step + 1)
    return [(one, other) for one in steps for other in range(len(_ORDER)) if (one, other) < (step, order)]


def _key(step: int, order: int) -> str:
    return f"{_PREFIX}{step}/{_ORDER[order]}"


def _operation_key(incident: Incident) -> str:
    return f"{_key(*_place(incident))}/operation"
