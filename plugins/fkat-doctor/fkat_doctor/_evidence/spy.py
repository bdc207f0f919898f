"""The job's stacks as py-spy sees them from outside, where the GIL has no say in which line is seen."""

import contextlib
import ctypes
import json
import os
import select
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core import Frame
from fkat_core.toolkit import Helper, find_py_spy, own_threads

Stack = tuple[Frame, ...]
"""Outermost first."""

_PR_SET_PTRACER = 0x59616D61
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_READABLE_BY_NAMED = "1"


class Stretch(NamedTuple):
    """A thread was seen with this stack at `start`, and with no other until `end`."""

    start: float
    end: float
    stack: Stack


class Recording(NamedTuple):
    """What one run of py-spy saw of one process, at `rate` samples a second."""

    pid: int
    rate: int
    threads: dict[int, list[Stretch]]
    """By the threads' `ident`."""
    cpu: float
    """The seconds for which the main thread had a core."""
    queued: float
    """The seconds for which it waited for one."""


class Spy:
    """Gives orders to the process that runs py-spy. It is for one thread at a time, and never blocks unless asked."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why the job cannot be read from outside, once that is known."""
        self.cpu_seconds = 0.0
        """What the recordings that have arrived have cost."""
        self.pid = 0
        self._helper: Helper | None = None
        self._unread = b""
        self._ordered = 0
        self._answered = 0
        self._rates: Mapping[int, int] = {}
        # The number of the last order before the job named our process as its reader.
        self._named_after: int | None = None
        try:
            self._start()
        except OSError as error:
            self.refusal = str(error)

    def _start(self) -> None:
        py_spy = find_py_spy()
        if py_spy is None:
            raise OSError("it is not installed")
        if sys.platform != "linux":
            raise OSError("that needs Linux")
        script = Path(__file__).with_name("spy_process.py")
        command = [sys.executable, "-I", "-S", str(script), py_spy, str(os.getpid())]
        variables = {}
        if "LD_LIBRARY_PATH" in os.environ:  # Python may need it to find its own libraries
            variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        self._channel, its_end = socket.socketpair()
        self._channel.setblocking(False)
        with its_end:
            its_end.setblocking(True)
            self._helper = Helper(command, variables, descriptors={0: its_end.fileno()})
        self.pid = self._helper.pid

    def record(self, rates: Mapping[int, int]) -> None:
        """End the recordings that are under way, and begin one of each of these processes, at so many a second."""
        if self._helper is None:
            return
        self._rates = rates
        self._ordered += 1
        ours = [thread.ident for thread in own_threads()]
        order = {"number": self._ordered, "rates": list(rates.items()), "ignored_threads": ours}
        with contextlib.suppress(OSError):  # `receive` finds out if the process has gone
            self._channel.send(json.dumps(order).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, patience: float = 0.0) -> list[Recording]:
        """The recordings that have arrived, oldest first. It waits up to `patience` for all that have been ended."""
        deadline = time.monotonic() + patience
        recordings: list[Recording] = []
        while self._helper is not None:
            is_complete = self._answered >= self._ordered - 1
            poller = select.poll()
            poller.register(self._channel, select.POLLIN)
            seconds_left = 0 if is_complete else max(deadline - time.monotonic(), 0)
            if not poller.poll(1000 * seconds_left):
                break
            for message in self._messages():
                recordings += self._recordings_in(message)
        return recordings

    def close(self) -> None:
        helper = self._helper
        self._helper = None
        if helper is not None:
            helper.end()
            self._channel.close()

    def _messages(self) -> list[dict[str, Any]]:
        try:
            received = self._channel.recv(1 << 18)
        except ConnectionError:
            received = b""
        if not received:
            self._give_up("its process has ended")
        *lines, self._unread = (self._unread + received).split(b"\n")
        return [json.loads(line) for line in lines]

    def _recordings_in(self, message: dict[str, Any]) -> Iterator[Recording]:
        self._answered = message["number"]
        self.cpu_seconds = message["cpu"]
        for result in message["recordings"]:
            if "threads" in result:
                yield _recording(result)
            elif result["error"] and result["pid"] == os.getpid():
                self._was_refused(result["error"])

    def _was_refused(self, reason: str) -> None:
        """After py-spy's first refusal, allow our process to read the job and try again. Give up if that fails too.

        It is not allowed sooner, as a process can name only one reader, and MPI names everybody.
        """
        if self._named_after is None and allow_reading_by(self.pid):
            self._named_after = self._ordered
            self.record(self._rates)
        elif self._named_after is None or self._answered > self._named_after:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self.refusal = reason
        self.close()


def allow_reading_by(pid: int) -> bool:
    """Let a process and its children read this one, if the kernel's `ptrace_scope` is 1. Return whether it was done."""
    try:
        scope = _YAMA.read_text().strip()
    except OSError:
        return False
    if scope != _READABLE_BY_NAMED:
        return False
    status: int = ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
    return status == 0


def _recording(result: dict[str, Any]) -> Recording:
    frames = [Frame(*frame) for frame in result["frames"]]
    stacks = []
    for indices in result["stacks"]:
        stacks.append(tuple(frames[index] for index in indices))
    threads = {}
    for thread, changes in result["threads"].items():
        stretches = []
        for (start, stack), (end, _) in pairwise(changes):
            stretches.append(Stretch(start, end, stacks[stack]))
        threads[int(thread)] = stretches
    cpu, queued = result["scheduled"] or (0.0, 0.0)
    return Recording(result["pid"], result["rate"], threads, cpu, queued)
