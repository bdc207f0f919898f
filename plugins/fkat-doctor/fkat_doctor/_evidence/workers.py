"""The DataLoader's workers: which processes they are, and where py-spy has seen their time go."""

import contextlib
import os
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from fkat_core import Frame, user_frame
from fkat_core.toolkit import in_dataloader_workers
from fkat_doctor._evidence.spy import Recording, Stack, allow_reading_by

_STRETCHES_KEPT = 4096


class WorkerProfile(NamedTuple):
    seconds: float
    busy: float
    """The share of those seconds that went into making batches."""
    queued: float
    """The share that went into waiting for a core."""
    lines: dict[Frame, float]
    on_cpu: float


class _WorkerStretch(NamedTuple):
    start: float
    end: float
    is_busy: bool
    line: Frame | None
    on_cpu: float
    queued: float
    """Both are shares of the whole recording."""


class Workers:
    def __init__(self, reader: int) -> None:
        """`reader` is the process that is to sample them."""
        self.pids: set[int] = set()
        self.most = 0
        """The most that there have been at once."""
        self.started = 0
        self._reader = reader
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in (self._ours, self._theirs):
            end.setblocking(False)
        self._stretches: deque[_WorkerStretch] = deque(maxlen=_STRETCHES_KEPT)
        self._lock = threading.Lock()
        self._following = contextlib.ExitStack()
        self.follow_spawns()

    def follow_spawns(self) -> None:
        """Again, as torch may have been imported since."""
        self._following.close()
        self._following = in_dataloader_workers(_announce, (self._theirs, self._reader))

    def receive(self) -> None:
        """Learn of the workers that have started. With each, those that have ended are dropped."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            while True:
                pid = int(self._ours.recv(64))
                self.pids = {pid, *filter(_is_alive, list(self.pids))}
                self.most = max(self.most, len(self.pids))
                self.started += 1

    def add(self, recording: Recording) -> None:
        for stretches in recording.threads.values():
            stacks = {stretch.stack: _within_worker(stretch.stack) for stretch in stretches}
            if not any(stacks.values()):
                continue  # another of the worker's threads
            seconds = stretches[-1].end - stretches[0].start
            shares = recording.cpu / seconds, recording.queued / seconds
            for start, end, stack in stretches:
                is_busy = any(frame.function == "fetch" for frame in stacks[stack][1:2])
                line = user_frame(stacks[stack]) if is_busy else None
                self._stretches.append(_WorkerStretch(start, end, is_busy, line, *shares))

    def between(self, start: float, end: float, covers: Callable[[float], bool] | None = None) -> WorkerProfile:
        lines: dict[Frame, float] = defaultdict(float)
        total = busy = queued = on_cpu = 0.0
        for stretch in list(self._stretches):
            first = max(stretch.start, start)
            last = min(stretch.end, end)
            if last <= first or (covers and not covers((first + last) / 2)):
                continue
            seconds = last - first
            total += seconds
            busy += seconds * stretch.is_busy
            queued += seconds * stretch.queued
            on_cpu += seconds * stretch.on_cpu
            if stretch.line:
                lines[stretch.line] += seconds
        whole = total or 1
        return WorkerProfile(total, busy / whole, min(queued / whole, 0.95), dict(lines), on_cpu / whole)

    def close(self) -> None:
        self._following.close()
        with self._lock:
            self._ours.close()
            self._theirs.close()


def _announce(given: tuple[socket.socket, int]) -> None:
    """In a new worker, which does nothing else for the doctor."""
    channel, reader = given
    allow_reading_by(reader)
    with contextlib.suppress(OSError):
        channel.send(b"%d" % os.getpid(), socket.MSG_DONTWAIT)


def _is_alive(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _within_worker(stack: Stack) -> Stack:
    """From torch's loop inwards, as a forked worker has its parent's frames around that."""
    functions = [frame.function for frame in stack]
    return stack[functions.index("_worker_loop") :] if "_worker_loop" in functions else ()
