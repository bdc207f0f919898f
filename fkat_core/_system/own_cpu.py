"""The CPU time that our own threads and processes take beside the job. It is known on Linux alone."""

import os
from collections.abc import Callable

Clock = Callable[[], float]
"""Reads the CPU seconds of one thread or process."""


class OwnCpu:
    """Adds up the clocks of threads and processes that come and go."""

    def __init__(self) -> None:
        self._clocks: dict[object, Clock] = {}
        self._ended_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self._ended_seconds + sum(read() for read in list(self._clocks.values()))

    def add(self, owner: object, clock: Clock) -> None:
        self._clocks[owner] = clock

    def settle(self, owner: object) -> None:
        """Take the last reading of a clock whose thread or process is about to end."""
        clock = self._clocks.pop(owner, None)
        if clock:
            seconds = clock()
            self._ended_seconds += seconds

    def after_fork(self) -> None:
        self._clocks.clear()


own_cpu = OwnCpu()
os.register_at_fork(after_in_child=own_cpu.after_fork)
