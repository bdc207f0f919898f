"""The cores that the job may use, and how many threads torch runs on them."""

import os
import sys
import time

from fkat_core import Cgroup, Run


class Machine:
    """What the job has of its node's CPUs. Make it on the training thread."""

    def __init__(self, run: Run) -> None:
        self._cgroup = Cgroup()
        limit = self._cgroup.cpu()
        self._quota = limit.limit if limit else None
        allowed = _allowed_cores()
        quota_in_cores = max(round(self._quota or allowed), 1)
        self.cores = min(allowed, quota_in_cores)
        self.ranks = _ranks_on_node(run)
        """The number of ranks that share the cores, as far as is known."""
        self.threads = 1
        self._at_first = self._counters()

    def read_threads(self) -> None:
        """Update `threads` from torch. Call this on the training thread, as torch keeps the number for each thread."""
        torch = sys.modules.get("torch")
        if torch is not None:
            self.threads = torch.get_num_threads()

    def throttling(self) -> dict[str, float] | None:
        """The cgroup's counters since the first stage began, with its quota in CPUs. None if there is no quota."""
        if not self._quota:
            return None
        since = {name: now - self._at_first[name] for name, now in self._counters().items()}
        return since | {"quota": self._quota}

    def _counters(self) -> dict[str, float]:
        """Return the clock, and the seconds that the cgroup has used and been throttled for, summed over its CPUs."""
        limit = self._cgroup.cpu() if self._quota else None
        return {
            "seconds": time.monotonic(),
            "used": limit.used if limit else 0.0,
            "throttled": self._cgroup.cpu_throttled() if limit else 0.0,
        }


def _allowed_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _ranks_on_node(run: Run) -> int:
    given = os.environ.get("LOCAL_WORLD_SIZE", "")
    if given.isdecimal():
        return int(given)
    launchers_variables = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    has_launcher = any(name in os.environ for name in launchers_variables)
    return 1 if has_launcher else run.world_size
