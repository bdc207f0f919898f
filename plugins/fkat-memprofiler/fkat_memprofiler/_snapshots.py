"""The process's memory at one moment, and the CUDA allocator's history between two."""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

_WITH_DIFFERENCES = (
    "rss",
    "vms",
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
)
_MAX_HISTORY_ENTRIES = 200_000


def resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


def uses_cuda() -> bool:
    """Whether the job has initialised CUDA. Asking if it is available would start the driver, and break a fork."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def take(host: bool, cuda: bool, device: Any) -> dict[str, int]:
    """A snapshot of host memory, CUDA memory or both. CUDA's figures are the allocator's counters, so nothing waits."""
    snapshot: dict[str, int] = {}
    if host:
        memory = _process(os.getpid()).memory_info()
        snapshot |= {"rss": memory.rss, "vms": memory.vms}
    if cuda and uses_cuda():
        gpu = device if device and device.type == "cuda" else None
        snapshot |= sys.modules["torch"].cuda.memory_stats(gpu)
    return snapshot


def with_differences(snapshot: dict[str, int], start: dict[str, int]) -> dict[str, int]:
    names = [name for name in _WITH_DIFFERENCES if name in snapshot and name in start]
    return snapshot | {f"{name}_diff": snapshot[name] - start[name] for name in names}


@contextlib.contextmanager
def allocator_history(keep: Callable[[bytes], object]) -> Iterator[None]:
    """Record the history in the form that PyTorch's memory viewer reads. A recording that is on is left on."""
    torch = sys.modules["torch"]
    is_ours = not torch._C._cuda_isHistoryEnabled()
    if is_ours:
        torch.cuda.memory._record_memory_history(max_entries=_MAX_HISTORY_ENTRIES, stacks="python")
    try:
        yield
        keep(pickle.dumps(torch.cuda.memory._snapshot()))
    finally:
        if is_ours:
            torch.cuda.memory._record_memory_history(enabled=None)


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)
