"""The DataLoader's workers: which processes they are, and where py-spy has seen their time go."""

import contextlib
import os
import socket
import threading
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from fkat_core import Frame, user_frame
from fkat_core.toolkit import in_dataloader_workers
from fkat_doctor._evidence.spy import Recording, Stack, Stretch, allow_reading_by


class WorkerStretch(NamedTuple):
    """A time for which a worker stayed at one line."""

    start: float
    end: float
    is_busy: bool
    """It was making a batch."""
    line: Frame | None
    own_share: float
    """Of its time at work in the whole recording, the part in which it did not wait for a core."""


class Workers:
    """Learns of each DataLoader worker as it starts, and keeps py-spy's latest recordings of them."""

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
        self._timelines: list[list[WorkerStretch]] = []
        self._busy_seconds = 0.0
        self._cpu_seconds = 0.0
        self._lock = threading.Lock()
        self._following = contextlib.ExitStack()
        self.follow_spawns()

    def follow_spawns(self) -> None:
        """Have new workers announce themselves. Call it again once torch may have been imported."""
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

    @property
    def on_cpu(self) -> float:
        """Of the time that workers spent making batches, the share in which they had a core or waited for one."""
        return min(self._cpu_seconds / self._busy_seconds, 1.0) if self._busy_seconds else 1.0

    def take(self, recordings: Iterable[Recording]) -> None:
        """Replace the recordings that `at` answers from."""
        self._timelines = []
        for recording in recordings:
            for stretches in recording.threads.values():
                self._add_thread(stretches, recording)

    def at(self, time: float) -> list[WorkerStretch]:
        """What each worker that was being recorded then was doing."""
        found = []
        for timeline in self._timelines:
            index = bisect_right(timeline, time, key=lambda stretch: stretch.start) - 1
            if index >= 0 and time < timeline[index].end:
                found.append(timeline[index])
        return found

    def _add_thread(self, stretches: list[Stretch], recording: Recording) -> None:
        stacks = {stretch.stack: _within_worker(stretch.stack) for stretch in stretches}
        if not any(stacks.values()):
            return  # another of the worker's threads
        # A stack that was read just as a generator yielded ends at that generator, which only the dataset's code runs.
        stacks = {stack: inner or stack for stack, inner in stacks.items()}
        fetching = set()
        for stack, inner in stacks.items():
            if inner and not _is_between_batches(inner):
                fetching.add(stack)
        busy = sum(end - start for start, end, stack in stretches if stack in fetching)
        self._busy_seconds += busy
        self._cpu_seconds += recording.cpu + recording.queued
        at_work = max(busy, recording.cpu + recording.queued)
        own_share = 1 - recording.queued / (at_work or 1)
        lines = {stack: user_frame(stacks[stack]) for stack in fetching}
        timeline = []
        for start, end, stack in stretches:
            is_busy = stack in fetching
            timeline.append(WorkerStretch(start, end, is_busy, lines.get(stack), own_share))
        self._timelines.append(timeline)

    def close(self) -> None:
        self._following.close()
        with self._lock:
            self._ours.close()
            self._theirs.close()


def _announce(given: tuple[socket.socket, int]) -> None:
    """Let the reader sample this new worker, and send its pid to the job. A worker does nothing else for the doctor."""
    channel, reader = given
    allow_reading_by(reader)
    with contextlib.suppress(OSError):
        channel.send(b"%d" % os.getpid(), socket.MSG_DONTWAIT)


def _is_alive(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _is_between_batches(stack: Stack) -> bool:
    is_fetching = len(stack) > 1 and stack[1].function == "fetch"
    return stack[0].function == "_worker_loop" and not is_fetching


def _within_worker(stack: Stack) -> Stack:
    """The stack from torch's loop inwards, as a forked worker has its parent's frames around that."""
    functions = [frame.function for frame in stack]
    return stack[functions.index("_worker_loop") :] if "_worker_loop" in functions else ()
