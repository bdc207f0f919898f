"""Launch queues, worked out ahead of time.

The start and end of a piece of work are known when it is launched, so no thread has to play the device: whether
something has finished is a comparison with `time.perf_counter()`.
"""

import os
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import torch

Device = torch.device | str | int | None
Caller = tuple[str, int]

_FOLDER = os.path.dirname(__file__)
_NOT_CALLERS = (_FOLDER + os.sep, os.path.join(os.path.dirname(_FOLDER), "testing.py"))


def caller() -> Caller:
    """The file and line that called into the simulation."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and _is_part_of_the_simulation(frame):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_part_of_the_simulation(frame: FrameType) -> bool:
    is_contextlib = frame.f_globals.get("__name__") == "contextlib"
    return is_contextlib or frame.f_code.co_filename.startswith(_NOT_CALLERS)


def sleep_until(moment: float) -> None:
    while (left := moment - time.perf_counter()) > 0:
        time.sleep(left)


class _Launch(NamedTuple):
    """Some kernels that were queued together. `last` is the number of the last, and `end` the time when it is done."""

    last: int
    end: float
    seconds_each: float


class Queue:
    """The work of one stream, which runs in order."""

    def __init__(self, device: int, depth: int) -> None:
        self.device = device
        self.free_at = 0.0
        self._depth = depth
        self._launched = 0
        self._recent: deque[_Launch] = deque()

    def add(self, seconds: float, kernels: int) -> tuple[float, float]:
        """Queues the work. Returns when it starts, and when the queue has taken the last of its kernels."""
        start = max(time.perf_counter(), self.free_at)
        self.free_at = start + seconds
        self._launched += kernels
        self._recent.append(_Launch(self._launched, self.free_at, seconds / kernels))
        must_be_done = self._launched - self._depth
        if must_be_done <= 0:
            return start, 0.0
        while self._recent[0].last < must_be_done:
            self._recent.popleft()
        launch = self._recent[0]
        return start, launch.end - (launch.last - must_be_done) * launch.seconds_each


@dataclass(eq=False)
class Capture:
    """A graph being captured: for each stream that is part of it, how far into a replay its work reaches."""

    mode: str
    origin: Queue
    reached: dict[Queue, float]
    thread: int = field(default_factory=threading.get_ident)
    invalidated: bool = False


class _Current(threading.local):
    """A thread's current device, and its current stream on each device."""

    def __init__(self) -> None:
        self.device = 0
        self.queues: dict[int, Queue] = {}


class Machine:
    """The devices of one simulation. Nobody sleeps while holding `lock`."""

    def __init__(self, devices: int, depth: int) -> None:
        self.lock = threading.RLock()  # a signal handler may come in while its own thread holds it
        self.depth = depth
        self.defaults = [Queue(index, depth) for index in range(devices)]
        self.queues = list(self.defaults)
        self.current = _Current()
        self.capture: Capture | None = None
        self.stalled_until = 0.0
        self.work: list[tuple[float, float]] = []
        self.used: set[int] = set()
        self.contexts: set[int] = set()
        self.synchronizations: list[Caller] = []
        self.calls_during_capture: list[Caller] = []

    def index(self, device: Device) -> int:
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type == "cpu":  # that of a tensor which seems to be on the job's device
                is_in_use = self.current.device in self.used
                return self.current.device if is_in_use else min(self.used, default=0)
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is None or device < 0:
            return self.current.device
        if device >= len(self.defaults):
            raise RuntimeError(f"CUDA error: invalid device ordinal {device}")
        return device

    def queue(self, device: Device = None) -> Queue:
        """This thread's current stream on that device."""
        index = self.index(device)
        return self.current.queues.get(index) or self.defaults[index]

    def select(self, queue: Queue) -> None:
        """Makes the queue this thread's current stream, and its device the current device."""
        self.current.device = queue.device
        self.current.queues[queue.device] = queue

    def wait_for_the_driver(self) -> None:
        sleep_until(self.stalled_until)

    def capturing(self, queue: Queue) -> Capture | None:
        capture = self.capture
        return capture if capture and queue in capture.reached else None

    def launch(self, seconds: float, kernels: int) -> None:
        if not seconds >= 0 or kernels < 1:
            raise ValueError(f"cannot launch {seconds} seconds of work in {kernels} kernels")
        queue = self.queue()
        with self.lock:
            self.used.add(queue.device)
            self.contexts.add(queue.device)
            capture = self.capturing(queue)
            if capture:
                capture.reached[queue] += seconds
                return
            start, accepted = queue.add(seconds, kernels)
            self.work.append((start, queue.free_at))
        sleep_until(accepted)

    def note_call(self, device: int | None) -> None:
        """Records a call on a stream or an event: the context that it creates, and its caller if a capture is open."""
        if device is not None:
            self.contexts.add(device)
        if self.capture:
            self.calls_during_capture.append(caller())

    def refuse(self, reason: str) -> RuntimeError:
        """The error for a forbidden call, which also spoils an open capture."""
        capture = self.capture
        if capture:
            capture.invalidated = True
        return RuntimeError(f"CUDA error: {reason}")

    def ask(self, device: int | None, *, captured: bool = False) -> None:
        """Records a call that asks how far the device has come. Raises if an open capture forbids it."""
        self.note_call(device)
        capture = self.capture
        if capture is None:
            return
        is_ours = capture.thread == threading.get_ident()
        is_forbidden = capture.mode == "global" or (capture.mode == "thread_local" and is_ours)
        if captured or is_forbidden:
            raise self.refuse("operation not permitted when stream is capturing")

    def synchronize(self, device: int, queues: list[Queue]) -> None:
        with self.lock:
            self.synchronizations.append(caller())
            self.ask(device, captured=any(self.capturing(queue) for queue in queues))
            done = max(queue.free_at for queue in queues)
        sleep_until(done)

    def busy_between(self, start: float, end: float) -> float:
        with self.lock:
            work = sorted(self.work)
        busy = 0.0
        counted_to = start
        for begins, ends in work:
            begins = max(begins, counted_to)
            ends = min(ends, end)
            if ends > begins:
                busy += ends - begins
                counted_to = ends
        return busy
