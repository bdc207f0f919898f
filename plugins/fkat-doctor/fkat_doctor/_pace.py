"""How often the doctor looks: often while a run is young, and ever more rarely."""

QUICKEST = 0.06
SLOWEST = 1.0
PATIENCE = 3.0
"""The seconds for which the doctor waits for another rank, plugin or thread."""


def pause_at(age: float) -> float:
    """The seconds between two looks."""
    return min(max(age / 100, QUICKEST), SLOWEST)
