"""The DataLoader workers' memory. Their resident sizes say nothing, as most of those pages are shared."""

import re
import time

from fkat_core import Run
from fkat_doctor._evidence.growth import MB, Reading, Series
from fkat_doctor._evidence.workers import Workers

_WORTH_A_CLOSE_LOOK = 16 * MB
_FIELDS = re.compile(rb"^(Anonymous|Shared_Dirty): +(\d+) kB", re.MULTILINE)


class WorkerMemory:
    def __init__(self, run: Run, workers: Workers) -> None:
        self.series = Series()
        """The total of the workers that are alive, since they started."""
        self.began = self._due = time.monotonic()
        self._run = run
        self._workers = workers
        self._followed: set[int] = set()
        self._close_looks = 12

    def read_if_due(self) -> bool:
        """Returns whether the series has gained a reading."""
        self._workers.receive()
        if not self._workers.pids or time.monotonic() < self._due:
            return False
        began, now = time.thread_time(), time.monotonic()
        sizes = {pid: _unshared_bytes(pid) for pid in list(self._workers.pids)}
        self._workers.pids.difference_update(pid for pid, size in sizes.items() if size is None)
        alive = {pid: size for pid, size in sizes.items() if size is not None}
        self._due = now + self._wait_after(time.thread_time() - began, now - self.began)
        if not self._followed or not self._followed <= alive.keys():  # a new epoch's workers start from nothing
            self._followed, self.series = set(alive), Series()
        elif self._run.stage == "train" and len(self.series.readings) < 2:
            self._followed = set(alive)
        if not alive or self._run.stage != "train" or not self._run.step:
            return False
        self.series.add(Reading(self._run.step, now, sum(alive[pid] for pid in self._followed)))
        return True

    def _wait_after(self, cost: float, age: float) -> float:
        """The kernel walks every page for a reading, so they become rare, but for the few that a verdict needs."""
        readings, times_the_cost = self.series.readings, min(5 + 10 * age, 500)
        if self._close_looks and (len(readings) < 2 or readings[-1].size - readings[0].size > _WORTH_A_CLOSE_LOOK):
            self._close_looks, times_the_cost = self._close_looks - 1, 4
        return max(min(age / 12, 30.0), cost * times_the_cost)


def _unshared_bytes(pid: int) -> int | None:
    """Without mapped files, which USS would count while only one worker has read them. None once it has ended."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            fields = dict(_FIELDS.findall(file.read()))
        return (int(fields[b"Anonymous"]) - int(fields[b"Shared_Dirty"])) * 1024
    except (OSError, KeyError):
        return None
