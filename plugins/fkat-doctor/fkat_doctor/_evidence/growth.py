"""Tells memory that keeps growing from memory that is settling, or that jumped once."""

from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from fkat_doctor._evidence.statistics import quantile

MB = 1_000_000

_KEPT = 192
_PARTS = 4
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
