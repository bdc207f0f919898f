"""Time that the job lost through no fault of its code: to a busy machine, or to fkat's own threads."""

import contextlib
import os
import sys
import threading
import time
from bisect import bisect_left, bisect_right
from typing import NamedTuple

_KEPT = 1024


def queued_seconds(native_id: int | None) -> float:
    """How long a thread has been ready to run with no core free. Zero where the kernel does not say."""
    try:
        descriptor = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    except (OSError, IndexError, ValueError):
        return 0.0


class Lost(NamedTuple):
    queued: float
    to_fkat: float
    """CPU time of fkat's background threads, which may have held the GIL."""
    within: float

    @property
    def share(self) -> float:
        return min(self.queued / self.within, 0.95) if self.within > 0 else 0.0


class Contention:
    def __init__(self) -> None:
        self._readings: list[tuple[float, float, float]] = []
        self._cpu: dict[int, float] = {}
        self._to_fkat = 0.0

    def read(self, trainer: int) -> None:
        """`trainer` is the training thread's `ident`."""
        native_id = None
        for thread in threading.enumerate():
            if thread.ident == trainer:
                native_id = thread.native_id
            elif thread.name.startswith("fkat-") and thread.native_id and sys.platform == "linux":
                # pthread_getcpuclockid may crash on a thread that has just ended, so the clock's id is spelt out.
                with contextlib.suppress(OSError):
                    used = time.clock_gettime(~thread.native_id << 3 | 6)
                    self._to_fkat += max(used - self._cpu.get(thread.native_id, 0.0), 0.0)
                    self._cpu[thread.native_id] = used
        readings = self._readings
        readings.append((time.time(), queued_seconds(native_id), self._to_fkat))
        if len(readings) > 2 * _KEPT:
            # They are running totals, so thinning the older ones only blurs them.
            older, step = readings[:-_KEPT], (readings[-_KEPT][0] - readings[0][0]) / (_KEPT / 2) or 1.0
            self._readings = [*{(r[0] - older[0][0]) // step: r for r in older[::-1]}.values()][::-1] + readings[
                -_KEPT:
            ]
            self._cpu = {t.native_id: self._cpu[t.native_id] for t in threading.enumerate() if t.native_id in self._cpu}

    def between(self, start: float, end: float) -> Lost:
        """From the last reading before the start to the first one after the end."""
        if not (readings := self._readings):
            return Lost(0.0, 0.0, 0.0)
        first = readings[max(bisect_right(readings, (start,)) - 1, 0)]
        last = readings[min(bisect_left(readings, (end,)), len(readings) - 1)]
        return Lost(max(last[1] - first[1], 0.0), last[2] - first[2], last[0] - first[0])
