"""CPU and memory: of the node, within the container's limits, and of this rank's own processes."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from fkat_core import Cgroup

_SHORTEST_SPAN = 0.05  # CPU time is counted in ticks of 10 ms


class _Resource(NamedTuple):
    """The `limit` on CPUs or bytes, the CPU seconds or bytes `used`, and the `source` of those figures."""

    limit: float
    used: float
    source: str


class _Rate:
    """CPU seconds per second, between readings."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None

    def update(self, used: float) -> float | None:
        now = time.monotonic()
        if self._last is None:
            self._last = now, used
            return None
        then, used_then = self._last
        if now - then < _SHORTEST_SPAN:
            return None
        self._last = now, used
        return max(used - used_then, 0) / (now - then)


class Node:
    """The CPUs and the memory that the job may use on this node, and how much of them is in use."""

    def __init__(self, root: Path) -> None:
        self._cgroup = Cgroup(root)
        self._cpu_rate = _Rate()

    def sources(self) -> dict[str, str]:
        return {"cpu": self._cpu().source, "memory": self._memory().source}

    def read(self) -> dict[str, float]:
        memory = self._memory()
        values = {
            "ram_used_bytes": memory.used,
            "ram_limit_bytes": memory.limit,
            "ram_percent": round(100 * memory.used / memory.limit, 2),
        }
        cpu = self._cpu()
        rate = self._cpu_rate.update(cpu.used)
        if rate is not None:
            values["cpu_percent"] = round(min(100 * rate / cpu.limit, 100), 1)
            values["cpu_limit"] = cpu.limit
        return values

    def _memory(self) -> _Resource:
        host = psutil.virtual_memory()
        container = self._cgroup.memory()
        if container and container.limit < host.total:
            return _Resource(*container)
        return _Resource(host.total, host.total - host.available, "host")

    def _cpu(self) -> _Resource:
        times = psutil.cpu_times(percpu=True)
        allowed = set(range(len(times)))
        if hasattr(os, "sched_getaffinity"):
            allowed = os.sched_getaffinity(os.getpid())
        container = self._cgroup.cpu()
        if container and container.limit < len(allowed):
            return _Resource(*container)
        ours = [cpu for index, cpu in enumerate(times) if index in allowed] or times
        busy = sum(cpu.user + cpu.nice + cpu.system for cpu in ours)
        source = "host" if len(ours) == len(times) else "affinity"
        return _Resource(len(ours), busy, source)


class ProcessTree:
    """This process and its workers, but neither the other ranks that it has started nor fkat's own processes."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._own_rate = _Rate()
        self._worker_rate = _Rate()
        self._worker_seconds: dict[psutil.Process, float] = {}
        self._ended_workers_seconds = 0.0

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {"process_rss_bytes": self._process.memory_info().rss}
        rate = self._own_rate.update(_cpu_seconds(self._process))
        if rate is not None:
            values["process_cpu_percent"] = round(100 * rate, 1)
        return values | self._read_workers()

    def _read_workers(self) -> dict[str, float]:
        seconds = {}
        memory = 0
        for worker in self._workers(self._process):
            with contextlib.suppress(psutil.Error):
                # Forked workers share most of their pages, which adding up RSS would count many times.
                usage = worker.memory_full_info()
                memory += getattr(usage, "pss", usage.uss)
                seconds[worker] = _cpu_seconds(worker)
        ended = [used for worker, used in self._worker_seconds.items() if worker not in seconds]
        self._ended_workers_seconds += sum(ended)
        self._worker_seconds = seconds
        rate = self._worker_rate.update(self._ended_workers_seconds + sum(seconds.values()))
        if not seconds:
            return {}
        values: dict[str, float] = {"workers": len(seconds), "workers_pss_bytes": memory}
        if rate is not None:
            values["workers_cpu_percent"] = round(100 * rate, 1)
        return values

    def _workers(self, parent: psutil.Process) -> list[psutil.Process]:
        found = []
        for child in _children(parent):
            with contextlib.suppress(psutil.Error, OSError):
                is_a_rank = child.environ().get("LOCAL_RANK") not in (
                    os.environ.get("LOCAL_RANK"),
                    self._process.environ().get("LOCAL_RANK"),
                )
                if not is_a_rank and os.getsid(child.pid) == os.getsid(0):
                    found += [child, *self._workers(child)]
        return found


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _children(parent: psutil.Process) -> list[psutil.Process]:
    """The process's children, from the kernel's list if there is one. psutil reads every process on the node."""
    found = []
    with contextlib.suppress(psutil.Error):
        lists = list(Path(f"/proc/{parent.pid}/task").glob("*/children"))
        if not lists:
            return parent.children()
        for listing in lists:
            with contextlib.suppress(OSError, psutil.Error):
                found += [psutil.Process(int(pid)) for pid in listing.read_text().split()]
    return found
