"""The job's own peak memory, without what a profiler's window has added.

The kernel and torch each keep one high-water mark. The job may read those too, so they are never reset.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SLACK = 1_000_000  # the kernel's count of pages is approximate


class Usage(NamedTuple):
    """The bytes in use `now`, and the high-water mark."""

    now: int
    highest: int


def host_usage() -> Usage | None:
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    kibibytes = dict(re.findall(rb"^Vm(RSS|HWM):\s*(\d+)", status.read_bytes(), re.M))
    if len(kibibytes) != 2:
        return None
    return Usage(now=1024 * int(kibibytes[b"RSS"]), highest=1024 * int(kibibytes[b"HWM"]))


class Peak:
    """The job's peak of one kind of memory.

    While the high-water mark stands where a profiler's window has put it, this gives what the job needed before.
    """

    def __init__(self, read: Callable[[], Usage | None]) -> None:
        self._read = read
        self._at_start: Usage | None = None
        self._own = math.inf
        self._in_window = False
        self._mark_of_window: int | None = None

    def steps_begin(self) -> None:
        self._at_start = self._read()

    def window_opened(self, plain_steps: int, follows_first_step: bool) -> None:
        """Note the job's own peak as a profiler starts. `plain_steps` have run unprofiled since the last window."""
        usage = self._read()
        if usage and plain_steps:
            self._own = self._without_windows(usage)
            if follows_first_step and self._at_start:
                # The optimizer's state is made late in the first step, so later steps need up to that much more.
                self._own += max(usage.now - self._at_start.now, 0)
        elif usage and self._own < math.inf:
            self._own = max(self._own, self._without_windows(usage))
        self._in_window = True

    def window_closed(self) -> None:
        usage = self._read()
        self._in_window = False
        self._mark_of_window = usage.highest if usage and usage.highest > self._own else None

    def read(self) -> float | None:
        usage = self._read()
        return None if usage is None else self._without_windows(usage)

    def _without_windows(self, usage: Usage) -> float:
        if self._in_window:
            return min(usage.highest, self._own)
        if self._mark_of_window is not None and abs(usage.highest - self._mark_of_window) < _SLACK:
            self._own = max(self._own, usage.now)
            return min(usage.highest, self._own)
        self._mark_of_window = None  # the job has passed it, or has reset it
        return usage.highest
