"""Keeps a curve's shape, its spikes and its NaNs, in ever fewer points as it gets longer."""

import math
from typing import NamedTuple

_WHOLE = 500  # points, before any is left out
_WIDEST = 64
_LONGEST = 10.0  # seconds without a point
_SPIKE = 4.0  # times the usual distance from the recent mean
_MEMORY = 0.02


class Point(NamedTuple):
    step: int
    time: float
    value: float


class Thinner:
    """Of each stretch it keeps the last point, the one furthest out if that is a spike, and the first NaN."""

    def __init__(self) -> None:
        self._seen = self._in_stretch = 0
        self._kept_at = 0.0
        self._mean = self._spread = math.nan
        self._last: Point | None = None
        self._spike: tuple[float, Point] | None = None
        self._non_finite: Point | None = None

    def add(self, point: Point) -> list[Point]:
        """The points that are to be kept by now."""
        self._seen, self._in_stretch, self._last = self._seen + 1, self._in_stretch + 1, point
        if not math.isfinite(point.value):
            self._non_finite = self._non_finite or point
        elif math.isnan(self._mean):
            self._mean, self._spread = point.value, 0.0
        else:
            distance = abs(point.value - self._mean)
            if distance > _SPIKE * self._spread and (not self._spike or distance > self._spike[0]):
                self._spike = distance, point
            # One huge spike must not hide the next.
            pull = min(distance, 10 * self._spread or distance)
            self._spread += _MEMORY * (pull - self._spread)
            self._mean += _MEMORY * math.copysign(pull, point.value - self._mean)
        width = 1 if self._seen <= _WHOLE else min(4 << (self._seen // _WHOLE).bit_length(), _WIDEST)
        is_over = self._in_stretch >= width or point.time - self._kept_at > _LONGEST
        return self.flush() if is_over else []

    def flush(self) -> list[Point]:
        kept = [point for point in (self._spike and self._spike[1], self._non_finite, self._last) if point]
        self._kept_at = self._last.time if self._last else self._kept_at
        self._spike = self._non_finite = self._last = None
        self._in_stretch = 0
        return sorted({id(point): point for point in kept}.values())
