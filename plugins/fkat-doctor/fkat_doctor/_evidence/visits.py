"""Counts what a device does as the host comes to each line and leaves it, which shows where the host waits for it."""

from collections import defaultdict

from fkat_doctor._evidence.samples import Sample
from fkat_doctor._record.places import WORKING, Place
from fkat_doctor._record.spans import PLACES_KEPT
from fkat_doctor._record.training import Visits

_LONGEST_GAP = 0.05  # between two samples, for the second to say what came of the first

_Spot = tuple[Place, object]
"""A place, with the innermost frame of the stack there."""


class VisitCounter:
    """Keeps the counts of `Visits` for each line at which the host is sampled."""

    def __init__(self) -> None:
        self._counts: dict[_Spot, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._previous: tuple[Sample, _Spot] | None = None

    def add(self, sample: Sample, place: Place) -> None:
        """Count a sample under its place and its innermost frame.

        The place alone is too coarse: one line of the user's, such as the call of a trainer, may lead to many.
        """
        spot = (place._replace(device=None, library=None), sample.site.stack[-1:])
        self._counts[spot]["seconds"] += sample.cost.seconds
        if sample.device in WORKING:
            self._counts[spot]["working"] += sample.cost.seconds
        if self._previous:
            previous_sample, previous_spot = self._previous
            if previous_spot != spot:
                self._count_move(previous_sample, previous_spot, sample, spot)
        self._previous = (sample, spot)

    def costliest(self) -> list[Visits]:
        spots = sorted(self._counts, key=lambda spot: -self._counts[spot]["working"])
        for spot in spots[8 * PLACES_KEPT :]:
            del self._counts[spot]
        visits = []
        for spot in spots[:PLACES_KEPT]:
            place, _ = spot
            counts = [self._counts[spot][name] for name in Visits._fields[1:]]
            visits.append(Visits(place, *counts))
        return visits

    def _count_move(self, earlier: Sample, left: _Spot, later: Sample, entered: _Spot) -> None:
        is_same_phase = (earlier.step, earlier.mark.phase) == (later.step, later.mark.phase)
        self._counts[entered]["entries"] += 1
        if earlier.site.in_module and is_same_phase:
            self._counts[entered]["after_module"] += 1
        if later.time - earlier.time < _LONGEST_GAP:
            self._counts[left]["exits"] += 1
            if later.device == "idle":
                self._counts[left]["drained"] += 1
