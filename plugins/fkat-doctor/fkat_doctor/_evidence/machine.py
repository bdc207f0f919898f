"""The cores that the job may use, and the switches of torch's that it has set."""

import os
import sys
import time
from typing import NamedTuple

from fkat_core import Cgroup, Run


class Throttling(NamedTuple):
    within: float
    throttled: float
    """Seconds, added up over the CPUs."""
    used: float
    """The group's CPU seconds."""


class Machine:
    """Made on the training thread."""

    def __init__(self, run: Run) -> None:
        self._cgroup = Cgroup()
        self.quota = limit.limit if (limit := self._cgroup.cpu()) else None
        """In CPUs."""
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self.cores = min(allowed, max(round(self.quota or allowed), 1))
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        has_launcher = any(name in os.environ for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
        self.ranks = int(ranks) if ranks.isdecimal() else 1 if has_launcher else run.world_size
        """Those that share the cores, as far as is known."""
        self.threads = 1
        self.anomaly_mode = False
        self.operations_a_step = 0.0
        """Those that autograd records."""
        self._counted: tuple[int, int] | None = None
        self._at_first = self._throttling()

    def read_switches(self, step: int) -> None:
        """On the training thread, as torch keeps these for each thread."""
        if torch := sys.modules.get("torch"):
            self.threads, self.anomaly_mode = torch.get_num_threads(), torch.is_anomaly_enabled()
            operations = torch.autograd._get_sequence_nr()
            first_step, first_operations = self._counted = self._counted or (step, operations)
            self.operations_a_step = (operations - first_operations) / max(step - first_step, 1)

    def throttling(self) -> Throttling:
        """Since the first stage began."""
        return Throttling(*(now - then for now, then in zip(self._throttling(), self._at_first, strict=True)))

    def _throttling(self) -> Throttling:
        limit = self._cgroup.cpu() if self.quota else None
        return Throttling(
            time.monotonic(), self._cgroup.cpu_throttled() if limit else 0.0, limit.used if limit else 0.0
        )
