"""Stacks from DataLoader workers, however they were started and for however long they have been running.

The workers share one end of a socket pair. They sample for as long as a datagram waits there, and answer
through the same end with what they have sampled.
"""

import contextlib
import functools
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fkat_core import Frame
from fkat_core.toolkit import in_dataloader_workers
from fkat_doctor._evidence import worker_sampler
from fkat_doctor._evidence.switch_interval import switch_interval


class WorkerProfile(NamedTuple):
    seconds: float
    busy: float
    """The share of those seconds that went into making batches."""
    queued: float
    """The share that went into waiting for a core."""
    lines: dict[Frame, float]
    page_faults: dict[Frame, float]
    on_cpu: float = 0.0


class Workers:
    def __init__(self) -> None:
        self.pids: set[int] = set()
        """Those who read it drop the ones that have ended."""
        self.most = 0
        """The most that there have been at once."""
        self.started = 0
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in (self._ours, self._theirs):
            end.setblocking(False)
        self._mode: bytes | None = None
        self._reports: deque[dict[str, Any]] = deque(maxlen=1024)
        self._lock = threading.Lock()
        self._following = contextlib.ExitStack()
        _follow_forks()
        self.follow_spawns()

    def follow_spawns(self) -> None:
        """Again, as torch may have been imported since."""
        self._following.close()
        self._following = in_dataloader_workers(worker_sampler.start, self._theirs)

    def request_samples(self, mode: bytes | None) -> None:
        if mode != self._mode:
            with contextlib.suppress(OSError):
                if mode:
                    self._ours.send(b"%s%f" % (mode, time.time()))
                if self._mode:
                    self._theirs.recv(1)
            self._mode = mode

    def receive(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            while True:
                report = json.loads(self._ours.recv(65536))
                self.pids.add(report["pid"])
                self.most = max(self.most, len(self.pids))
                if "lines" in report:
                    self._reports.append(report)
                else:
                    self.started += 1

    def between(self, start: float, end: float, covers: Callable[[float], bool] | None = None) -> WorkerProfile:
        self.receive()
        reports = [r for r in list(self._reports) if r["time"] > start and r["time"] - r["seconds"] < end]
        if covers:
            reports = [r for r in reports if covers(r["time"] - r["seconds"] / 2)]
        lines: dict[Frame, float] = {}
        page_faults: dict[Frame, float] = {}
        for report in reports:
            for file, number, function, seconds, faults in report["lines"]:
                line = Frame(file, number, function)
                lines[line] = lines.get(line, 0.0) + seconds
                if faults:
                    page_faults[line] = page_faults.get(line, 0.0) + faults
        total = sum(report["seconds"] for report in reports)
        busy, queued, cpu = (
            sum(report[name] for report in reports) / (total or 1) for name in ("busy", "queued", "cpu")
        )
        return WorkerProfile(total, busy, min(queued, 0.95), lines, page_faults, cpu)

    def close(self) -> None:
        self.request_samples(None)
        self._following.close()
        with self._lock:
            self._ours.close()
            self._theirs.close()


@functools.cache
def _follow_forks() -> None:
    os.register_at_fork(after_in_child=lambda: switch_interval.shorten(False))
