"""CPU and memory: of the node, within the container's limits, and of this rank's own processes."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from fkat_core import Cgroup

_SHORTEST_SPAN = 0.05  # CPU time is counted in ticks of 10 ms


class _Rate:
    """CPU seconds per second, between readings."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None

    def update(self, used: float) -> float | None:
        now, last = time.monotonic(), self._last
        if last and now - last[0] < _SHORTEST_SPAN:
            return None
        self._last = now, used
        return max(used - last[1], 0) / (now - last[0]) if last else None


class Node:
    def __init__(self, root: Path) -> None:
        self._cgroup = Cgroup(root)
        self._cpu_rate = _Rate()

    def sources(self) -> dict[str, str]:
        return {"cpu": self._cpu()[2], "memory": self._memory()[2]}

    def read(self) -> dict[str, float]:
        limit, used, _ = self._memory()
        values = {"ram_used_bytes": used, "ram_limit_bytes": limit, "ram_percent": round(100 * used / limit, 2)}
        cpus, seconds, _ = self._cpu()
        if (rate := self._cpu_rate.update(seconds)) is not None:
            values |= {"cpu_percent": round(min(100 * rate / cpus, 100), 1), "cpu_limit": cpus}
        return values

    def _memory(self) -> tuple[float, float, str]:
        host, limit = psutil.virtual_memory(), self._cgroup.memory()
        return limit if limit and limit.limit < host.total else (host.total, host.total - host.available, "host")

    def _cpu(self) -> tuple[float, float, str]:
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(os.getpid()) if hasattr(os, "sched_getaffinity") else set(range(len(times)))
        if (limit := self._cgroup.cpu()) and limit.limit < len(allowed):
            return limit
        ours = [cpu for index, cpu in enumerate(times) if index in allowed] or times
        busy = sum(cpu.user + cpu.nice + cpu.system for cpu in ours)
        return len(ours), busy, "host" if len(ours) == len(times) else "affinity"


class ProcessTree:
    """This process and its workers, but neither the other ranks that it has started nor fkat's own processes."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._own_rate, self._worker_rate = _Rate(), _Rate()
        self._worker_seconds: dict[psutil.Process, float] = {}
        self._ended_workers_seconds = 0.0

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {"process_rss_bytes": self._process.memory_info().rss}
        if (rate := self._own_rate.update(sum(self._process.cpu_times()[:2]))) is not None:
            values["process_cpu_percent"] = round(100 * rate, 1)
        seconds, memory = {}, 0
        for worker in self._workers(self._process):
            with contextlib.suppress(psutil.Error):
                # Forked workers share most of their pages, which adding up RSS would count many times.
                usage = worker.memory_full_info()
                memory += getattr(usage, "pss", usage.uss)
                seconds[worker] = sum(worker.cpu_times()[:2])
        self._ended_workers_seconds += sum(used for old, used in self._worker_seconds.items() if old not in seconds)
        self._worker_seconds = seconds
        rate = self._worker_rate.update(self._ended_workers_seconds + sum(seconds.values()))
        if seconds:
            values |= {"workers": len(seconds), "workers_pss_bytes": memory}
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


def _children(parent: psutil.Process) -> list[psutil.Process]:
    """psutil reads every process on the node to answer this, which the kernel's own list spares us."""
    found = []
    with contextlib.suppress(psutil.Error):
        lists = list(Path(f"/proc/{parent.pid}/task").glob("*/children"))
        if not lists:
            return parent.children()
        for listing in lists:
            with contextlib.suppress(OSError, psutil.Error):
                found += [psutil.Process(int(pid)) for pid in listing.read_text().split()]
    return found
