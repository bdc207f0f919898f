"""The memory of the training process, and how much more it may take."""

import ctypes
import sys
import time

import psutil

from fkat_core import Cgroup, format_bytes
from fkat_doctor._memory.facts import A_CHANGE, Reading, Room
from fkat_torch import compilations

_FREE_WALK_SECONDS = 0.001
_REST_AFTER_A_WALK = 500  # the pause after a walk, as a multiple of the time that it took beyond those seconds


def private_bytes(process: psutil.Process) -> int:
    """Resident memory without mapped files, which a dataset may fill and the kernel can take back."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def host_room(cgroup: Cgroup) -> Room:
    room = Room(psutil.virtual_memory().available, "the machine's memory")
    limit = cgroup.memory()
    if limit is None:
        return room
    left = int(max(limit.limit - limit.used, 0))
    return min(room, Room(left, f"the job's limit of {format_bytes(limit.limit)}"))


class HostGauge:
    """Reads the process's memory between two steps, when it holds no activations.

    Steps with a profiler's window, an import or a compilation are left out, with all that they added, as that is not
    the loop's doing.
    """

    def __init__(self, life: int) -> None:
        self._life = life
        self._process = psutil.Process()
        self._heap = _Heap()
        self._previous: Reading | None = None
        self._left_out = Reading(step=0, progress=0, seconds=0.0, used=0)
        self._code = _state_of_code()
        self._was_profiled = False

    def note_profiling(self) -> None:
        self._was_profiled = True

    def read(self, step: int) -> Reading:
        memory = self._process.memory_info()
        used = memory.rss - getattr(memory, "shared", 0)
        asked = getattr(memory, "data", used)
        now = time.monotonic()
        raw = Reading(step, step, now, used, asked=asked, idle=self._heap.idle_bytes(used))
        code = _state_of_code()
        if self._previous and (self._was_profiled or code != self._code):
            self._left_out = _minus(self._left_out, _minus(self._previous, raw))
        self._previous = raw
        self._code = code
        self._was_profiled = False
        return _minus(raw, self._left_out)._replace(step=step, life=self._life)


def _state_of_code() -> tuple[int, int]:
    """A value that changes with each import and each compilation."""
    return len(sys.modules), compilations.latest_start()


def _minus(reading: Reading, other: Reading) -> Reading:
    return Reading._make(value - taken for value, taken in zip(reading, other, strict=True))


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which only the free bytes are read."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 8),
        ("fordblks", ctypes.c_size_t),
        ("_after", ctypes.c_size_t),
    )


class _Heap:
    """glibc's free lists. They read as empty under another allocator, or a glibc before 2.33."""

    def __init__(self) -> None:
        self._idle_bytes = 0
        self._used_at_last_walk = 0
        self._rests_until = 0.0
        self._mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)
        if self._mallinfo:
            self._mallinfo.restype = _MallocInfo

    def idle_bytes(self, used: int) -> int:
        """The bytes that the job has freed and glibc still holds. `used` is the process's memory now.

        glibc walks every free chunk for this, so it is asked only after a change, and less often if it is slow. Until
        it is asked again, any change counts as idle, so that none is mistaken for a leak.
        """
        if not self._mallinfo:
            return 0
        has_changed = abs(used - self._used_at_last_walk) > A_CHANGE
        if has_changed and time.monotonic() > self._rests_until:
            began = time.thread_time()
            self._idle_bytes = self._mallinfo().fordblks
            self._used_at_last_walk = used
            cost = time.thread_time() - began - _FREE_WALK_SECONDS
            self._rests_until = time.monotonic() + _REST_AFTER_A_WALK * cost
        return self._idle_bytes + used - self._used_at_last_walk
