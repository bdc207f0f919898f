"""Keeps a curve's shape, its spikes and its NaNs, in ever fewer points as it gets longer."""

import math
from collections.abc import Iterable

WHOLE = 500  # points, before any is left out
_WIDEST = 64
_LONGEST = 10.0  # seconds without a point
_SPIKE = 4.0  # times the usual distance from the recent mean
_MEMORY = 0.02

Point = tuple[int, float, float]  # a step, a time and a value


class Thinner:
    """Of each stretch it keeps the last point, the one furthest out if that is a spike, and the first NaN."""

    def __init__(self) -> None:
        self._seen, self._left = 0, 1  # points in all, and those that this stretch still takes
        self._overdue_at = 0.0
        self._mean = self._spread = math.nan
        self._last: Point | None = None
        self._spike: tuple[float, Point] | None = None
        self._non_finite: Point | None = None

    def add(self, points: Iterable[Point]) -> list[Point]:
        """The points that are to be kept by now. Every step pays for the loop, so it makes no call."""
        kept, mean, spread = [], self._mean, self._spread
        for point in points:
            _, time, value = self._last = point
            if value - value != 0:
                self._non_finite = self._non_finite or point
            elif mean != mean:
                mean, spread = value, 0.0
            else:
                pull = distance = value - mean if value > mean else mean - value
                if distance > _SPIKE * spread:
                    if not self._spike or distance > self._spike[0]:
                        self._spike = distance, point
                    pull = min(distance, 10 * spread or distance)  # one huge spike must not hide the next
                spread += _MEMORY * (pull - spread)
                mean += _MEMORY * (pull if value > mean else -pull)
            self._seen += 1
            self._left -= 1
            if not self._left or time > self._overdue_at:
                kept += self.flush()
        self._mean, self._spread = mean, spread
        return kept

    def flush(self) -> list[Point]:
        kept = [point for point in (self._spike and self._spike[1], self._non_finite, self._last) if point]
        self._overdue_at = self._last[1] + _LONGEST if self._last else self._overdue_at
        self._spike = self._non_finite = self._last = None
        self._left = 1 if self._seen < WHOLE else min(4 << (self._seen // WHOLE).bit_length(), _WIDEST)
        return sorted({id(point): point for point in kept}.values())
