"""The memory of the DataLoader workers. Their resident sizes say nothing, as most of those pages are shared."""

import contextlib
import json
import mmap
import re
import socket
from pathlib import Path
from typing import Any

from fkat_core import Frame
from fkat_core.toolkit import in_dataloader_workers
from fkat_doctor._memory.facts import Allocation, Line
from fkat_doctor._memory.looking import in_worker

_FIELDS = re.compile(rb"^(Anonymous|Shared_Dirty): +(\d+) kB", re.MULTILINE)


class WorkerGauge:
    """Reads the memory of one set of workers from their start until one ends, as the next set starts from nothing."""

    def __init__(self) -> None:
        self.life = 0
        self.pids: set[int] = set()
        self._followed: set[int] = set()
        self._readings = 0
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._arrivals = contextlib.ExitStack()
        self.follow_new_workers()

    def follow_new_workers(self) -> None:
        """Have new workers report to this process. Call it again once torch is imported, to cover spawned ones."""
        self._arrivals.close()
        self._arrivals = in_dataloader_workers(in_worker.start, self._theirs)

    def ask_for_lines(self) -> None:
        with contextlib.suppress(OSError):
            self._ours.send(b"?", socket.MSG_DONTWAIT)

    def receive(self) -> list[Allocation]:
        """Learn of new workers. Returns the answer to `ask_for_lines`, if one has come."""
        allocations = []
        with contextlib.suppress(OSError):
            while True:
                message = json.loads(self._ours.recv(65_536, socket.MSG_DONTWAIT))
                if "pid" in message:
                    self.pids.add(message["pid"])
                else:
                    allocations = _allocations_in(message["pages"])
        return allocations

    def read(self) -> int | None:
        """The total unshared memory of the workers being followed, or None while there are none."""
        sizes = {pid: _unshared_bytes(pid) for pid in self.pids}
        alive = {pid: size for pid, size in sizes.items() if size is not None}
        self.pids = set(alive)
        was_incomplete = self._readings == 1 and self._followed != self.pids
        has_lost_a_worker = not self._followed <= self.pids
        if not self._followed or has_lost_a_worker or was_incomplete:
            self._followed = set(self.pids)
            self._readings = 0
            self.life += 1
        self._readings += 1
        return sum(alive[pid] for pid in self._followed) if alive else None

    def close(self) -> None:
        self._arrivals.close()
        self._ours.close()
        self._theirs.close()


def _allocations_in(pages: list[Any]) -> list[Allocation]:
    return [Allocation(Line.of(Frame(*line)), count * mmap.PAGESIZE) for line, count in pages]


def _unshared_bytes(pid: int) -> int | None:
    """A process's own memory, or None once it has ended.

    It leaves out mapped files, which USS would count while only one worker has read them.
    """
    try:
        fields = dict(_FIELDS.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes()))
        return (int(fields[b"Anonymous"]) - int(fields[b"Shared_Dirty"])) * 1024
    except (OSError, KeyError):
        return None
