"""Averages that are zero for no values, where those of the standard library raise."""

from collections.abc import Iterable, Sequence


def quantile(values: Iterable[float], share: float = 0.5) -> float:
    """The quantile at `share`, by default the median. Between two values it is the lower, and of none it is zero."""
    ordered = sorted(values)
    return ordered[int((len(ordered) - 1) * share)] if ordered else 0.0


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0
