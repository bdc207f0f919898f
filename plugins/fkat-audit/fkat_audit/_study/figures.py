"""Where tensors are sampled, and the figures of what is read there."""

import math
from collections.abc import Sequence

from fkat_audit._study_facts import Values

ROWS = 32
COLUMNS = 16
ELEMENTS = ROWS * COLUMNS


def grid(shape: Sequence[int]) -> tuple[slice, ...]:
    """The places of a few rows and columns from all over a tensor of this shape, which is not empty."""
    counts = [ROWS] * len(shape)
    room = COLUMNS
    smallest_first = sorted(range(1, len(shape)), key=lambda axis: shape[axis])
    for done, axis in enumerate(smallest_first):
        axes_left = len(smallest_first) - done
        counts[axis] = min(shape[axis], int(room ** (1 / axes_left)))
        room //= counts[axis]
    steps = [math.ceil(size / count) for size, count in zip(shape, counts, strict=True)]
    return tuple(slice((step - 1) // 2, None, step) for step in steps)


def values_of(sample: Sequence[float]) -> Values | None:
    """The mean, standard deviation and range of a sample. None if it is empty, or any of it is not finite."""
    norm = math.hypot(*sample)
    if not sample or not math.isfinite(norm * norm):
        return None
    mean = math.fsum(sample) / len(sample)
    spread = math.dist(sample, [mean] * len(sample)) / math.sqrt(len(sample))
    return Values(len(sample), mean, spread, min(sample), max(sample))


def rounded(number: float) -> float | None:
    """The number to four significant digits, as it is recorded. None if it is not finite."""
    return float(f"{number:.4g}") if math.isfinite(number) else None
