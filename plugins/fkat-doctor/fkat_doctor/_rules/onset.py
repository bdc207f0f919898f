"""Where a series began to rise, and whether it jumped or crept."""

from collections.abc import Sequence
from typing import NamedTuple

from fkat_doctor._limits import FEWEST_OCCASIONS, FEWEST_STEPS
from fkat_doctor._record.statistics import mean, quantile


class Onset(NamedTuple):
    """The index at which a series began to rise, and whether it crept up or jumped."""

    place: int
    gradual: bool


class Rise(NamedTuple):
    """A lasting rise of a series, which began at the index `onset`."""

    onset: int
    is_gradual: bool
    before: slice
    after: slice
    """The values to compare: those from before it, and those at its top."""
    mean_height: float
    """The mean rise since the onset, as a share of the rise at the top."""


def find_rise(values: Sequence[float], least: float) -> Rise | None:
    """The lasting rise in a series. None unless the latest values stand clear of the first, by `least` or more."""
    count = len(values)
    if count < FEWEST_OCCASIONS + FEWEST_STEPS:
        return None
    if max(values[-FEWEST_STEPS:]) < min(values) + least:
        return None

    onset, is_gradual = find_onset(values)
    if not is_gradual:
        onset = _after_false_start(values, onset)
    rising = count - onset
    if is_gradual:
        before_ends = max(onset, FEWEST_STEPS, count // 10)
        after_starts = count - max(rising // 3, FEWEST_STEPS)
    else:
        before_ends = onset
        after_starts = onset
    if before_ends < FEWEST_OCCASIONS or rising < FEWEST_STEPS or after_starts < before_ends:
        return None

    before = slice(before_ends)
    after = slice(after_starts, count)
    if not stands_above(values[after], values[before]):
        return None
    if mean(values[after]) < quantile(values[before]) + least:
        return None
    at_the_top = count - after_starts
    mean_height = rising / (2 * rising - at_the_top) if is_gradual else 1.0
    return Rise(onset, is_gradual, before, after, mean_height)


def _after_false_start(values: Sequence[float], onset: int) -> int:
    """Move the onset of a jump past a few slow steps that came just before it and were followed by quick ones.

    Such steps pull the fit towards them.
    A busy machine only ever adds time, so the quicker steps on each side tell its level.
    """
    halfway = (quantile(values[:onset], 0.2) + quantile(values[onset:], 0.2)) / 2
    ends = range(onset + FEWEST_OCCASIONS, min(onset + 2 * FEWEST_STEPS, len(values)))
    after_quick_steps = [end for end in ends if max(values[end - FEWEST_OCCASIONS : end]) < halfway]
    return max(after_quick_steps, default=onset)


def find_onset(values: Sequence[float]) -> Onset:
    """Find where a series began to rise, by fitting both a jump and a slope at each index. The best fit wins."""
    smooth = _without_single_pauses(values)
    count = len(smooth)
    level = mean(smooth)
    best_fit = 0.0
    onset = Onset(0, True)
    # The products of the centred values with each shape.
    jump = 0.0
    slope = 0.0
    for rising in range(1, count):
        jump += smooth[count - rising] - level
        slope += jump
        jump_variance = rising - rising**2 / count
        slope_total = rising * (rising + 1) / 2
        slope_squares = rising * (rising + 1) * (2 * rising + 1) / 6
        slope_variance = slope_squares - slope_total**2 / count
        shapes = [(jump, jump_variance, False), (slope, slope_variance, True)]
        for product, variance, gradual in shapes:
            if product > 0 and product**2 / variance > best_fit:
                best_fit = product**2 / variance
                onset = Onset(count - rising, gradual)
    return onset


def _without_single_pauses(values: Sequence[float]) -> list[float]:
    """Each value becomes the median of the three around it."""
    smooth = []
    for index in range(len(values)):
        start = max(min(index - 1, len(values) - 3), 0)
        smooth.append(quantile(values[start : start + 3]))
    return smooth


def stands_above(after: Sequence[float], before: Sequence[float]) -> bool:
    """Whether the rise is more than the scatter that batches of varying size, or bursts from workers, give."""
    low_after = quantile(_blocks(after), 0.2)
    high_before = -quantile((-value for value in _blocks(before)), 0.2)
    return low_after > 1.1 * high_before


def _blocks(values: Sequence[float]) -> list[float]:
    """The means of a few values at a time. The more values there are, the more go into each."""
    if len(values) < 12:
        size = 1
    elif len(values) < 24:
        size = 2
    else:
        size = 4
    starts = range(0, len(values) - size + 1, size)
    return [mean(values[start : start + size]) for start in starts]
