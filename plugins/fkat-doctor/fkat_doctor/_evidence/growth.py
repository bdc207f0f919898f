"""Tells memory that keeps growing from memory that is settling, or that jumped once."""

from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from fkat_doctor._evidence.statistics import quantile

MB = 1_000_000

_KEPT = 192
_PARTS = 4
_LATELY = 1 / 8
_NOTICEABLE = 16 * MB
_SIZE = attrgetter("size")


class Reading(NamedTuple):
    step: int
    time: float
    size: float


class Headroom(NamedTuple):
    size: float
    """The bytes that are left."""
    limit: str
    """What sets the limit, in words."""


class Growth(NamedTuple):
    first_step: int
    steps: int
    seconds: float
    size: float
    per_step: float
    evenness: float
    """The slowest quarter's rate as a share of the usual one: 1 for a straight line."""


class Series:
    """Readings that are spread evenly over the steps so far, and always end with the newest."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._spacing = 1

    def add(self, reading: Reading) -> None:
        readings = self.readings
        if len(readings) > 1 and readings[-1].step - readings[-2].step < self._spacing:
            readings.pop()
        readings.append(reading)
        if len(readings) > _KEPT:
            self.readings = readings[::2]
            self._spacing = max((reading.step - readings[0].step) * 2 // _KEPT, 1)

    def growth(self, least: float, evenness: float, fewest_steps: int) -> Growth | None:
        """The longest stretch up to now that has grown by `least` bytes, and in each of its quarters."""
        readings = list(self.readings)
        if not readings or readings[-1].size - min(map(_SIZE, readings)) < least:
            return None
        while len(readings) > _PARTS and readings[-1].step - readings[0].step >= fewest_steps:
            if (growth := _steady(readings)) and growth.size >= least and growth.evenness >= evenness:
                return growth
            readings = readings[max(len(readings) // 4, 1) :]
        return None

    def has_levelled_off(self, growth: Growth) -> bool:
        """Lately it has hardly risen, over steps in which that growth would have shown."""
        readings = list(self.readings)
        steps = max(growth.steps * _LATELY, _NOTICEABLE / growth.per_step)
        earlier = [reading for reading in readings if reading.step <= readings[-1].step - steps]
        if not earlier:
            return False
        expected = growth.per_step * (readings[-1].step - earlier[-1].step)
        risen: float = max(map(_SIZE, readings[len(earlier) :])) - max(map(_SIZE, earlier))
        return risen < _LATELY * expected


def _steady(readings: list[Reading]) -> Growth | None:
    marks = [readings[(len(readings) - 1) * part // _PARTS] for part in range(_PARTS + 1)]
    # What was given back later was not leaked, so each mark counts with the lowest size from there on.
    floors = [mark._replace(size=min([r.size for r in readings if r.step >= mark.step])) for mark in marks]
    rates = [(later.size - one.size) / max(later.step - one.step, 1) for one, later in pairwise(floors)]
    per_step = (quantile(rates) + quantile(rates, 0.7)) / 2
    steps = marks[-1].step - marks[0].step
    largest_drop = max([one.size - later.size for one, later in pairwise(readings)])
    if min(rates) <= 0 or largest_drop > per_step * steps / 3:
        return None
    size = min(per_step * steps, floors[-1].size - floors[0].size)
    return Growth(marks[0].step, steps, marks[-1].time - marks[0].time, size, per_step, min(rates) / per_step)
