"""The training process's memory, and how much more it may take."""

import mmap
import time

from fkat_core import Cgroup, format_bytes
from fkat_core.toolkit import reraise_if_from_handler
from fkat_doctor._evidence.growth import Headroom, Reading, Series
from fkat_doctor._evidence.heap import IdleHeap

_LONGEST_GAP = 80  # profiled steps that the series is carried across: two of a leak's longest allocation windows


class HostMemory:
    def __init__(self) -> None:
        self.series = Series()
        self.idle_heap = IdleHeap()
        self._previous: Reading | None = None
        self._skipped_bytes = 0.0

    def read(self, step: int, disturbed: bool) -> None:
        """On the training thread, between steps. What profilers have taken since the last reading is left out."""
        reading, previous = Reading(step, time.monotonic(), private_bytes()), self._previous
        self._previous = reading
        self.idle_heap.read(reading)
        if previous and disturbed:
            usual = growth.per_step if (growth := self.series.growth(0, 0, 1)) else 0.0
            self._skipped_bytes += reading.size - previous.size - usual * (step - previous.step)
            if len(self.series.readings) < 5 or step - previous.step > max(_LONGEST_GAP, step / 10):
                self.series = Series()
        self.series.add(reading._replace(size=reading.size - self._skipped_bytes))


def host_headroom() -> Headroom:
    import psutil

    headroom = Headroom(float(psutil.virtual_memory().available), "the machine's memory")
    if limit := Cgroup().memory():
        in_cgroup = Headroom(max(limit.limit - limit.used, 0.0), f"the job's limit of {format_bytes(limit.limit)}")
        return min(headroom, in_cgroup)
    return headroom


def private_bytes() -> float:
    """Resident memory without mapped files, which a data set may fill and the kernel can take back."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = file.read(200).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    except OSError as error:
        reraise_if_from_handler(error)
        import psutil

        return float(psutil.Process().memory_info().rss)
