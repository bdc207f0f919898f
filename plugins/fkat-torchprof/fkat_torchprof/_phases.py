"""The phases of the recorded steps, so that a trace's time can be split by phase as in the run's summary."""

import bisect
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OWN_WORK = "fkat"

Mark = tuple[int, str]
"""When a phase began, in nanoseconds since 1970, and its name."""


class Stretch(NamedTuple):
    """A period that lies within one phase."""

    start: int
    end: int
    phase: str


def mark(phase: str) -> Mark:
    """Note that a phase begins now. It uses the profiler's clock, which a job that fakes `time.time` leaves alone."""
    return time.clock_gettime_ns(time.CLOCK_REALTIME), phase


class Phases:
    """Says which phase of a step each moment of a trace belongs to.

    Times are nanoseconds since `origin`, as in the trace. The last phase lasts until `end`.
    """

    def __init__(self, marks: Sequence[Mark], origin: int, end: int) -> None:
        self._starts: list[int] = []
        names: list[str] = []
        for moment, phase in marks:
            start = moment - origin
            is_repeated = bool(names) and names[-1] == phase
            if start < end and not is_repeated:
                self._starts.append(start)
                names.append(phase)
        ends = [*self._starts[1:], end]
        self._stretches = list(map(Stretch, self._starts, ends, names))

    def during(self, start: int, end: int) -> list[Stretch]:
        """The parts of this time that lie in each phase, in order."""
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        last = bisect.bisect_left(self._starts, end)
        parts = []
        for stretch in self._stretches[first:last]:
            part = Stretch(max(start, stretch.start), min(end, stretch.end), stretch.phase)
            if part.start < part.end:
                parts.append(part)
        return parts

    def of_the_job(self) -> list[Stretch]:
        return [stretch for stretch in self._stretches if stretch.phase != OWN_WORK]

    def outside(self, busy: Iterable[tuple[int, int]]) -> list[Stretch]:
        """The stretches of the job's time outside all the `busy` intervals, which may overlap."""
        if not self._stretches:
            return []
        free = []
        free_since = self._stretches[0].start
        for start, end in sorted(busy):
            free += self.during(free_since, start)
            free_since = max(free_since, end)
        free += self.during(free_since, self._stretches[-1].end)
        return [stretch for stretch in free if stretch.phase != OWN_WORK]
