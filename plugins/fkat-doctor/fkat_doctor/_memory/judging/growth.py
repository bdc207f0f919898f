"""The one measurement behind leaks and limits: whether a gauge is growing steadily, and how fast."""

import statistics
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from fkat_doctor._memory.facts import FILES, MB, Reading

LEAST_BYTES = 20 * MB
LEAST_FILES = 100
SHARE = 1 / 3
"""A cause explains a growth if it accounts for more than this share of it."""

_FEWEST_STEPS = 10
_EVENNESS = 0.5  # the slowest quarter's rate, as a share of the usual quarter's
_PAUSE = 1 / 8  # the share of a growth's steps, or of its size, that counts as one pause or stair


class Growth(NamedTuple):
    """A gauge has risen by `size` between two readings."""

    first: Reading
    last: Reading
    size: float

    @property
    def steps(self) -> int:
        return self.last.progress - self.first.progress

    @property
    def seconds(self) -> float:
        return self.last.seconds - self.first.seconds

    @property
    def per_step(self) -> float:
        return self.size / self.steps

    def seconds_to_take(self, amount: float) -> float:
        return amount / self.size * self.seconds

    def is_explained_by(self, amount: float) -> bool:
        return amount > SHARE * self.size


def least_growth(gauge: str) -> int:
    """The smallest growth of this gauge that can be worth a finding."""
    return LEAST_FILES if gauge == FILES else LEAST_BYTES


def steady_growth(readings: Sequence[Reading]) -> Growth | None:
    """The largest growth that has not levelled off and goes on through each quarter of its steps, or None.

    That rules out a jump, a warm-up, a buffer that has filled, and one that is emptied and filled again.
    """
    kept = _without_what_was_given_back(readings)
    found = []
    start = 0
    while start < len(kept):
        stretch = kept[start:]
        growth = _growth_in_each_quarter(stretch)
        if growth is None:
            growth = _growth_in_each_quarter(_without_its_end(stretch))
        if growth is not None:
            earlier_high = max(reading.used for reading in readings[: start + 1])
            reaches_new_high = growth.is_explained_by(growth.last.used - earlier_high)
            if reaches_new_high and not _has_levelled_off(stretch):
                found.append(growth)
        start += max((len(kept) - start) // 8, 1)
    return max(found, key=lambda growth: growth.size, default=None)


def has_outlived_a_pass(growth: Growth, readings: Sequence[Reading]) -> bool:
    """Whether an epoch ended during the growth. What an epoch gathers and frees at its end rises only once."""

    def passes_at(share: float) -> int:
        level = growth.first.used + share * growth.size
        later = (reading for reading in readings if reading.progress >= growth.first.progress)
        return next(reading.passes for reading in later if reading.used >= level)

    return passes_at(_PAUSE) < passes_at(1 - _PAUSE)


def _without_what_was_given_back(readings: Sequence[Reading]) -> list[Reading]:
    """Lower each reading to the lowest from there on, as memory that was freed later was not leaked."""
    latest_first = [reading.used for reading in reversed(readings)]
    floors = list(accumulate(latest_first, min))
    floors.reverse()
    return [reading._replace(used=floor) for reading, floor in zip(readings, floors, strict=True)]


def _without_its_end(readings: Sequence[Reading]) -> Sequence[Reading]:
    """Drop the readings of the last steps, as memory that grows in stairs may be resting between two of them."""
    end = readings[-1].progress - _PAUSE * (readings[-1].progress - readings[0].progress)
    return [reading for reading in readings if reading.progress <= end]


def _growth_in_each_quarter(readings: Sequence[Reading]) -> Growth | None:
    first = readings[0]
    last = readings[-1]
    steps = last.progress - first.progress
    if steps < _FEWEST_STEPS or len(readings) < 5:
        return None
    rates = []
    for start, end in pairwise(_quarter_marks(readings)):
        rates.append((end.used - start.used) / max(end.progress - start.progress, 1))
    usual_rate = statistics.median(rates)
    if min(rates) <= _EVENNESS * usual_rate:
        return None
    return Growth(first, last, min(usual_rate * steps, last.used - first.used))


def _quarter_marks(readings: Sequence[Reading]) -> list[Reading]:
    """Five different readings, which divide the steps as evenly as the gaps between readings allow."""
    progress = [reading.progress for reading in readings]
    indices = [0]
    for quarter in (1, 2, 3, 4):
        ideal = progress[0] + (progress[-1] - progress[0]) * quarter / 4
        index = bisect_right(progress, ideal) - 1
        earliest = indices[-1] + 1
        latest = len(readings) - 5 + quarter
        indices.append(min(max(index, earliest), latest))
    return [readings[index] for index in indices]


def _has_levelled_off(readings: Sequence[Reading]) -> bool:
    """Whether the last part of the rise has taken far more steps than any like it in the middle."""
    sizes = [reading.used for reading in readings]
    rise = sizes[-1] - sizes[0]

    def steps_to_rise_to(reading: Reading) -> int:
        index = bisect_right(sizes, reading.used - _PAUSE * rise) - 1
        earlier = readings[max(index, 0)]
        return reading.progress - earlier.progress

    low = sizes[0] + 2 * _PAUSE * rise
    high = sizes[-1] - _PAUSE * rise
    middle = [reading for reading in readings if low < reading.used < high]
    if not middle:
        return False
    slowest_in_middle = max(steps_to_rise_to(reading) for reading in middle)
    return _EVENNESS * steps_to_rise_to(readings[-1]) > slowest_in_middle
