"""How much memory, disk and address space is left for the job."""

import ctypes
import math
import os
import resource
import shutil
import sys
from pathlib import Path
from typing import Any

from fkat_core._system import processes
from fkat_core._system.cgroup import Cgroup

_M_ARENA_MAX = -8
_AMPLE_ADDRESS_SPACE = 64 * 2**30  # of which our threads' arenas take 1%


def host_memory() -> float:
    """The bytes that stay free when the job is at its peak, on the machine and within its cgroup."""
    free = processes.memory_figure("meminfo", "MemAvailable") or math.inf
    limit = Cgroup().memory()
    if limit is not None:
        free = min(free, limit.limit - limit.used)
    peak = processes.memory_figure("self/status", "VmHWM") or 0
    return free - max(peak - processes.resident_bytes(), 0)


def device_memory(gpu: Any) -> float:
    """The bytes of a GPU that stay free when the job is at its peak. Raises RuntimeError if the device has failed."""
    cuda = sys.modules["torch.cuda"]
    free, _ = cuda.mem_get_info(gpu)
    return float(free + cuda.memory_reserved(gpu) - cuda.max_memory_allocated(gpu))


def disk(folder: Path) -> float:
    try:
        return shutil.disk_usage(folder).free
    except OSError:  # the folder has been removed, which the next write will tell
        return math.inf


def address_space() -> float:
    """What `ulimit -v` leaves when the job is at its peak."""
    return _address_limit() - (processes.memory_figure("self/status", "VmPeak") or 0)


def spare_address_space() -> None:
    """Under a low `ulimit -v`, have new threads share one malloc arena.

    glibc would otherwise reserve 64 MB of addresses for each thread that allocates.
    """
    if _address_limit() < _AMPLE_ADDRESS_SPACE and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if mallopt is not None:
            mallopt(_M_ARENA_MAX, 1)


def _address_limit() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return math.inf if limit == resource.RLIM_INFINITY else limit
