"""How far a difference between two series of times may be from the truth."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

BLOCKS = 20
_FEWEST_INDEPENDENT = 4.0
_SPREAD_OF_ONE = 0.15  # assumed of what was measured only once or twice
_WELL_APART = 1.5
_FAR_APART = 2.0
_NEARLY_THROUGHOUT = 0.75  # of the blocks
_Z_99 = 2.326
_Z_95 = 1.645


class Margin(NamedTuple):
    """How far a measured difference may be off, on one side.

    A regression has to exceed the `noise` (99%), and a pass has to allow for the `doubt` (95%).
    """

    noise: float = 0.0
    doubt: float = 0.0

    @classmethod
    def of(cls, error: float, freedom: float = math.inf) -> "Margin":
        return cls(_student(_Z_99, freedom) * error, _student(_Z_95, freedom) * error)

    def times(self, factor: float) -> "Margin":
        return Margin(self.noise * factor, self.doubt * factor)

    def at_most(self, widest: float) -> "Margin":
        return Margin(min(self.noise, widest), min(self.doubt, widest))


def combined(margins: Iterable[Margin]) -> Margin:
    """The margin of a sum of independent parts."""
    return Margin(*(math.hypot(*sizes) for sizes in zip(*margins, strict=True)))


def blocks(length: int) -> list[slice]:
    count = min(BLOCKS, length)
    edges = [length * index // count for index in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*edges, length])]


def block_means(values: Sequence[float]) -> list[float]:
    return [sum(values[block]) / (block.stop - block.start) for block in blocks(len(values))]


def block_differences(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """B's mean minus A's, for each block of steps. What both do at the same steps, such as a new epoch, cancels."""
    return [new - old for old, new in zip(block_means(a), block_means(b), strict=True)]


def of_mean(means: Sequence[float]) -> Margin:
    """The margin of the mean of three or more consecutive blocks.

    Where the speed drifts, neighbouring blocks are alike, and count as fewer independent ones.
    """
    count = len(means)
    centre = statistics.fmean(means)
    deviations = [mean - centre for mean in means]
    squares = sum(deviation * deviation for deviation in deviations)
    if not squares:
        return Margin()
    products = sum(earlier * later for earlier, later in pairwise(deviations))
    correlation = max(products / squares + 1 / count, 0)
    independent = count * (1 - correlation) / (1 + correlation)
    independent = max(independent, min(_FEWEST_INDEPENDENT, count))
    error = math.sqrt(squares / (count - 1) / independent)
    return Margin.of(error, freedom=min(2 * independent, count) - 1)


def of_difference(a: Sequence[float], b: Sequence[float]) -> Margin:
    """The margin of the mean difference between two series of step times.

    If one is far slower nearly throughout, only the size of the difference is in doubt, however uneven it is.
    """
    blocks_of_both = list(zip(block_means(a), block_means(b), strict=True))
    margin = of_mean([new - old for old, new in blocks_of_both])
    growth = (sum(b) - sum(a)) / len(a)
    if growth >= 0:
        is_apart = [new > _FAR_APART * old for old, new in blocks_of_both]
    else:
        is_apart = [old > _FAR_APART * new for old, new in blocks_of_both]
    if statistics.fmean(is_apart) < _NEARLY_THROUGHOUT:
        return margin
    return margin.at_most(abs(growth) / 2)


def of_totals(a: Sequence[float], b: Sequence[float]) -> Margin:
    """The margin of the difference between the total seconds of two lists of events, such as checkpoints.

    The number of events is the job's own choice, so only their lengths count as chance.
    """
    if len(a) == len(b) > 2:
        margin = of_mean(block_differences(a, b)).times(len(a))
    else:
        margin = combined(map(_of_total, (a, b)))
    # Few events of very different lengths give a wide margin, even if the shortest is far beyond the other run's.
    low, high = sorted((a, b), key=sum)
    least_of_high = len(high) * min(high, default=0) / _WELL_APART
    most_of_low = len(low) * max(low, default=0) * _WELL_APART
    apart = least_of_high - most_of_low
    if apart > 0:
        return margin.at_most(sum(high) - sum(low) - apart)
    return margin


def _of_total(events: Sequence[float]) -> Margin:
    if len(events) > 2:
        return of_mean(block_means(events)).times(len(events))
    return Margin.of(_SPREAD_OF_ONE * math.hypot(*events))


def lasting_rise(differences: Sequence[float]) -> float:
    """How much slower the last third is throughout, beyond the jitter from block to block.

    A jump or a creep spreads the blocks as a busy machine does, but it does not go away again.
    """
    if len(differences) < BLOCKS:
        return 0.0
    rises = [later - earlier for earlier, later in pairwise(differences)]
    usual = statistics.median(rises)
    jitter = statistics.median(abs(rise - usual) for rise in rises)
    return min(differences[-(BLOCKS // 3) :]) - 6 * jitter


def _student(z: float, freedom: float) -> float:
    """Student's quantile from the normal one, by Cornish and Fisher's series."""
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
