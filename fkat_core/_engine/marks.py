"""When each of the latest phases began, so that something seen from outside can be placed in a step afterwards."""

import struct
from bisect import bisect_right
from typing import NamedTuple

from fkat_core._engine.progress import Progress
from fkat_core._events import PHASES, STAGES, Phase, Stage

_RECORD = struct.Struct("<dqqBB???3x")
_SIZE = _RECORD.size
_KEPT = 32768  # 1 MB, and twenty seconds of steps that take 4 ms
_BEING_OVERWRITTEN = _KEPT // 16  # the oldest, which a reader on another thread leaves alone


class Mark(NamedTuple):
    """Where training stood from `time` on, by `time.monotonic`. `stage`, `phase` and `profiled` are as in Activity."""

    time: float
    stage: Stage | None
    phase: Phase
    step: int
    """The stage's step in progress or, between two steps, the one just completed."""
    completed: int
    """The last completed training step."""
    profiled: bool
    between_epochs: bool
    """A pass over the data has ended, or its first batch has yet to arrive."""


class Marks:
    """Keeps the latest changes of phase in a ring of fixed size. The driver writes it, and any thread may read it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._ring = bytearray(_SIZE * _KEPT)
        self._times = memoryview(self._ring).cast("d")[:: _SIZE // 8]  # each record begins with its time
        self._count = 0

    def add(self, now: float, phase: int) -> None:
        """Note that the phase with this index in `PHASES` began at `now`. The driver calls this."""
        progress = self._progress
        count = progress.count
        _RECORD.pack_into(
            self._ring,
            self._count % _KEPT * _SIZE,
            now,
            count.step + progress.in_batch,
            progress.training.step,
            phase,
            count.code,
            progress.open_stages,
            progress.profiled,
            progress.between_epochs,
        )
        self._count += 1

    def at(self, time: float) -> Mark | None:
        """Return the mark that was current at this time, or None if the ring does not reach back that far."""
        numbers = self._numbers_between(time, time)
        return self._mark(numbers[0]) if numbers else None

    def between(self, start: float, end: float) -> list[Mark]:
        """Return the marks that were current from `start` to `end`, oldest first, or none if `start` is too old."""
        return [self._mark(number) for number in self._numbers_between(start, end)]

    def _numbers_between(self, start: float, end: float) -> range:
        oldest = max(self._count - _KEPT + _BEING_OVERWRITTEN, 0)
        numbers = range(oldest, self._count)
        first = bisect_right(numbers, start, key=self._time) - 1
        if first < 0:
            return range(0)
        after_last = first + 1 if end == start else bisect_right(numbers, end, lo=first, key=self._time)
        return numbers[first:after_last]

    def _time(self, number: int) -> float:
        return self._times[number % _KEPT]

    def _mark(self, number: int) -> Mark:
        time, step, completed, phase, stage, in_stage, *flags = _RECORD.unpack_from(self._ring, number % _KEPT * _SIZE)
        return Mark(time, STAGES[stage] if in_stage else None, PHASES[phase], step, completed, *flags)
