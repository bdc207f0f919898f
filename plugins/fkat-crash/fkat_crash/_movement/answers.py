"""Whether training keeps getting answers over a socket or a pipe, from something that works for them."""

import contextlib
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from multiprocessing.connection import Connection
from threading import get_ident
from types import FrameType

from fkat_core.toolkit import descendants, wrap
from fkat_crash._movement import kernel
from fkat_crash._movement.waits import TrainingThreads

# The kernel counts the bytes that a thread has read, but leaves out `recv`, and does not tell a pipe from a file.
_RECEIVERS = ((socket.socket, "recv"), (socket.socket, "recv_into"), (Connection, "_recv_bytes"))
_RECENT_LOOKS = 8
_RECENT_ANSWERS = 4
_CHILDREN_ARE_KEPT = 5.0  # seconds, as finding them takes milliseconds


class Answers:
    """Notices that a thread of training's keeps receiving data.

    A loop that polls gets answers too. But it sleeps for most of the time, and nothing has to work for it.
    So they count if the thread mostly waits for them, or if a model or a child process was at work for each.
    """

    def __init__(self, threads: TrainingThreads) -> None:
        self._threads = threads
        self._receivers: set[int] = set()
        self._patches = contextlib.ExitStack()
        for owner, name in _RECEIVERS:
            self._patches.enter_context(wrap(owner, name, after=self._hear))
        self._bytes_read: dict[int, int] = {}
        self._was_waiting: dict[int, deque[bool]] = defaultdict(lambda: deque(maxlen=_RECENT_LOOKS))
        self._model_has_run: deque[bool] = deque(maxlen=2)  # its answer may come after a look
        self._children = _Children()
        self._at_work_for_each: deque[set[int]] = deque(maxlen=_RECENT_ANSWERS)

    def have_arrived(self, frames: Mapping[int, FrameType], model_has_run: bool) -> bool:
        """Whether answers that count have arrived since the look before."""
        self._model_has_run.append(model_has_run)
        self._children.look()
        answered = self._answered(frames)
        if not answered:
            return False
        ours = answered & self._threads.members(frames)
        if not ours:
            return False
        if any(sum(self._was_waiting[thread]) > _RECENT_LOOKS / 2 for thread in ours):
            return True
        here = {os.getpid()} if any(self._model_has_run) else set()
        self._at_work_for_each.append(here | self._children.at_work())
        return bool(set.intersection(*self._at_work_for_each))

    def close(self) -> None:
        self._patches.close()

    def _hear(self, args: object, outcome: object) -> None:
        if not isinstance(outcome, BaseException) and outcome:
            self._receivers.add(get_ident())

    def _answered(self, frames: Mapping[int, FrameType]) -> set[int]:
        """The threads that have received data since the last look.

        Bytes from a plain `read` count only for a thread that has been found waiting for data.
        """
        answered = set(self._receivers)
        self._receivers -= answered
        awake = self._threads.awake(frames)
        for thread in frames:
            was_waiting = self._was_waiting[thread]
            if was_waiting and thread not in awake:
                was_waiting.append(was_waiting[-1])
                continue
            is_waiting = kernel.waits_for_data(thread)
            was_waiting.append(is_waiting)
            if is_waiting or thread in self._bytes_read:
                total = kernel.bytes_read(thread)
                if total > self._bytes_read.get(thread, total):
                    answered.add(thread)
                self._bytes_read[thread] = total
        return answered


class _Children:
    """The processes that the job has started, directly or not."""

    def __init__(self) -> None:
        self._clocks = kernel.Clocks()
        self._find()

    def look(self) -> None:
        self._clocks.read_processes(self._pids)

    def at_work(self) -> set[int]:
        working = {pid for pid in self._pids if self._clocks.has_advanced(pid)}
        if time.monotonic() > self._known_until:
            self._find()
        return working

    def _find(self) -> None:
        self._pids = descendants(os.getpid())
        self._known_until = time.monotonic() + _CHILDREN_ARE_KEPT
