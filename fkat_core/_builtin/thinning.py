"""Keeps a curve's shape, its spikes and its NaNs, in ever fewer points as it gets longer."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_KEPT_WHOLE = 500  # points, before any is left out
_LONGEST_STRETCH = 64  # points
_LONGEST_GAP = 10.0  # seconds without a point
_SPIKE = 4.0  # times the usual distance from the recent mean
_STRONGEST_PULL = 10.0  # in the same unit, so that one huge spike does not hide the next
_WEIGHT = 0.02  # of each new point in the recent mean


class Point(NamedTuple):
    """One value of a curve."""

    step: int
    time: float
    value: float


class Thinner:
    """Cuts a curve into stretches, and keeps of each the last point, the worst spike and the first NaN."""

    def __init__(self) -> None:
        self._seen = 0
        self._mean: float | None = None
        self._usual_distance = 0.0
        self._room_in_stretch = 1
        self._overdue_at = 0.0
        self._last: Point | None = None
        self._spike: Point | None = None
        self._spike_distance = 0.0
        self._non_finite: Point | None = None

    def add(self, points: Iterable[Point]) -> list[Point]:
        """Take new points, and return those that are kept of the stretches that have now ended."""
        kept = []
        for point in points:
            self._last = point
            if math.isfinite(point.value):
                self._follow(point)
            elif self._non_finite is None:
                self._non_finite = point
            self._seen += 1
            self._room_in_stretch -= 1
            if self._room_in_stretch == 0 or point.time > self._overdue_at:
                kept += self.flush()
        return kept

    def flush(self) -> list[Point]:
        """End the stretch, and return what is kept of it."""
        candidates = (self._spike, self._non_finite, self._last)
        kept = {id(point): point for point in candidates if point is not None}
        if self._last is not None:
            self._overdue_at = self._last.time + _LONGEST_GAP
        self._last = None
        self._spike = None
        self._spike_distance = 0.0
        self._non_finite = None
        self._room_in_stretch = self._next_length()
        return sorted(kept.values())

    def _follow(self, point: Point) -> None:
        """Note whether a finite point is the stretch's worst spike, and move the mean towards it."""
        if self._mean is None:
            self._mean = point.value
            return
        offset = point.value - self._mean
        distance = abs(offset)
        if distance > _SPIKE * self._usual_distance and distance > self._spike_distance:
            self._spike = point
            self._spike_distance = distance

        pull = distance
        if self._usual_distance:
            pull = min(distance, _STRONGEST_PULL * self._usual_distance)
        self._usual_distance += _WEIGHT * (pull - self._usual_distance)
        self._mean += _WEIGHT * math.copysign(pull, offset)

    def _next_length(self) -> int:
        """Return the next stretch's length: 1 at first, and then it doubles whenever the curve does, up to a limit."""
        if self._seen < _KEPT_WHOLE:
            return 1
        doublings = (self._seen // _KEPT_WHOLE).bit_length()
        return min(4 * 2**doublings, _LONGEST_STRETCH)
