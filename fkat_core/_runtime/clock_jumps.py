"""Notes when the wall clock is set, as the record is stamped by it and the jump would pass for time spent."""

import time

from fkat_core._store.writer import Writer

_LEAST_JUMP = 5.0  # seconds. A thread may lose its core between reading the two clocks
_STEADY_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # BOOTTIME also counts while suspended


class ClockJumps:
    """Compares the wall clock with one that nobody sets."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lead = _lead_of_wall_clock()

    def look(self) -> None:
        earlier = self._lead
        self._lead = _lead_of_wall_clock()
        if abs(self._lead - earlier) >= _LEAST_JUMP:
            self._writer.event("clock_jump", seconds=self._lead - earlier)


def _lead_of_wall_clock() -> float:
    return time.time() - time.clock_gettime(_STEADY_CLOCK)
