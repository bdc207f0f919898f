"""Time that the job lost through no fault of its code: to a busy machine, or to fkat's own threads."""

import resource
import sys
import threading
import time
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from fkat_core.toolkit import own_threads
from fkat_doctor._evidence.proc_file import ProcFile

_KEPT = 512


class QueueClock(ProcFile):
    """How long a thread has been ready to run with no core free. It stays at zero where the kernel does not say."""

    def __init__(self, native_id: int | None) -> None:
        super().__init__(f"task/{native_id}/schedstat")

    def read(self) -> float:
        _, nanoseconds_queued = self.numbers(2)
        return nanoseconds_queued / 1e9


class LostTime(NamedTuple):
    """How the job was held up over an interval. All fields are seconds."""

    within: float
    """The length of the interval."""
    queued: float
    """The training thread's wait for a core."""
    to_fkat: float
    """The CPU time of fkat's threads other than the doctor's. They may have held the GIL."""
    cpu: float
    """The CPU time of the training thread."""
    process_cpu: float = 0.0
    computing: float = 0.0
    """The part of `process_cpu` that was spent outside the kernel."""
    suspended: float = 0.0

    @property
    def own_share(self) -> float:
        """Of the time that the job was not suspended, the part in which neither a core nor our threads held it up."""
        awake = self.within - self.suspended
        if awake <= 0:
            return 1.0
        asleep = max(awake - self.cpu - self.queued, 0.0)
        held_up = self.queued + min(self.to_fkat, asleep)
        return max(1 - held_up / awake, 0.0)


class Contention:
    """Keeps running totals of lost time, so that any interval can be asked about. Make it on the training thread."""

    def __init__(self) -> None:
        self._trainer = threading.get_native_id()
        self._queue = QueueClock(self._trainer)
        self._totals: list[LostTime] = []  # the `within` of each is the time at which it was read
        self._cpu_of_our_threads: dict[int, float] = {}
        self._to_fkat = 0.0

    def read(self, suspended: float) -> None:
        """Add a reading. `suspended` is the seconds for which the job has been suspended so far."""
        self._read_our_threads()
        usage = resource.getrusage(resource.RUSAGE_SELF)
        cpu = cpu_seconds(self._trainer)
        total = LostTime(
            within=time.monotonic(),
            queued=self._queue.read(),
            to_fkat=self._to_fkat,
            cpu=cpu,
            process_cpu=usage.ru_utime + usage.ru_stime,
            computing=usage.ru_utime,
            suspended=suspended,
        )
        self._totals.append(total)
        if len(self._totals) > 3 * _KEPT:
            self._thin()

    def between(self, start: float, end: float) -> LostTime:
        """What was lost from the last reading before the start to the first one after the end."""
        totals = self._totals
        if not totals:
            return LostTime(0.0, 0.0, 0.0, 0.0)
        first = max(bisect_right(totals, (start,)) - 1, 0)
        last = min(bisect_left(totals, (end,)), len(totals) - 1)
        fields = zip(totals[first], totals[last], strict=True)
        return LostTime(*[max(later - earlier, 0.0) for earlier, later in fields])

    def close(self) -> None:
        self._queue.close()

    def _read_our_threads(self) -> None:
        earlier = self._cpu_of_our_threads
        now = {}
        for thread in own_threads():
            if thread.name != "fkat-doctor" and thread.native_id:
                now[thread.native_id] = cpu_seconds(thread.native_id)
        for native_id, used in now.items():
            self._to_fkat += max(used - earlier.get(native_id, 0.0), 0.0)
        self._cpu_of_our_threads = now

    def _thin(self) -> None:
        """Keep the latest totals, and evenly spaced ones of the rest. That only blurs the older intervals."""
        older = self._totals[:-_KEPT]
        latest = self._totals[-_KEPT:]
        spacing = (latest[0].within - older[0].within) / _KEPT or 1.0
        first_in_slot: dict[float, LostTime] = {}
        for total in older:
            first_in_slot.setdefault(total.within // spacing, total)
        self._totals = [*first_in_slot.values(), *latest]


def cpu_seconds(native_id: int) -> float:
    """A thread's CPU time. It is zero outside Linux, and for a thread that has ended."""
    if sys.platform != "linux":
        return 0.0
    # pthread_getcpuclockid may crash on a thread that has just ended, so the clock's id is spelt out.
    clock = (~native_id << 3) | 6
    try:
        return time.clock_gettime(clock)
    except OSError:
        return 0.0
