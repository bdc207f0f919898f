"""The phases of the recorded steps, by which a trace's time is told apart as it is in the run's summary."""

import bisect
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OWN_WORK = "fkat"

Mark = tuple[int, str]
"""When a phase began, in nanoseconds since 1970, and its name."""


class Stretch(NamedTuple):
    start: int
    end: int
    phase: str


def mark(phase: str) -> Mark:
    """On the profiler's clock, which a job that fakes `time.time` leaves alone."""
    return time.clock_gettime_ns(time.CLOCK_REALTIME), phase


class Phases:
    """Times are nanoseconds since `origin`, as in the trace. The last phase lasts until `end`."""

    def __init__(self, marks: Sequence[Mark], origin: int, end: int) -> None:
        begun = [(at - origin, phase) for at, phase in marks if at - origin < end]
        changes = [next(alike) for _, alike in itertools.groupby(begun, key=lambda change: change[1])]
        self._starts = [start for start, _ in changes]
        ends = [*self._starts[1:], end]
        self._stretches = [Stretch(start, until, phase) for (start, phase), until in zip(changes, ends, strict=False)]

    def during(self, start: int, end: int) -> list[Stretch]:
        """The parts of this time that lie in each phase, in order."""
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        last = bisect.bisect_left(self._starts, end)
        parts = [Stretch(max(start, at), min(end, until), phase) for at, until, phase in self._stretches[first:last]]
        return [part for part in parts if part.start < part.end]

    def of_the_job(self) -> list[Stretch]:
        return [stretch for stretch in self._stretches if stretch.phase != OWN_WORK]

    def outside(self, busy: Iterable[tuple[int, int]]) -> list[Stretch]:
        """The job's time that none of these starts and ends covers. They may overlap."""
        if not self._stretches:
            return []
        free = []
        free_since = self._stretches[0].start
        for start, end in sorted(busy):
            free += self.during(free_since, start)
            free_since = max(free_since, end)
        free += self.during(free_since, self._stretches[-1].end)
        return [stretch for stretch in free if stretch.phase != OWN_WORK]
