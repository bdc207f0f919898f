"""Streams, events and graphs. Each simulation subclasses them, to set `_machine`."""

import time
from typing import Any, ClassVar, Self

import torch

from fkat_device._simulation.model import Capture, Device, Machine, Queue, caller, sleep_until


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    _machine: ClassVar[Machine]
    _event: ClassVar[type["Event"]]

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        machine = self._machine
        self._queue = Queue(machine.index(device), machine.depth)
        with machine.lock:
            machine.note_call(self._queue.device)
            machine.queues.append(self._queue)

    @classmethod
    def _of(cls, queue: Queue) -> Self:
        stream = cls.__new__(cls)
        stream._queue = queue
        return stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._queue is self._queue

    def __hash__(self) -> int:
        return hash(self._queue)

    @property
    def device(self) -> torch.device:
        """The device that the stream belongs to."""
        return torch.device("cuda", self._queue.device)

    def query(self) -> bool:
        """Whether all its work is done."""
        machine = self._machine
        queue = self._queue
        machine.wait_for_the_driver()
        with machine.lock:
            machine.ask(queue.device, captured=machine.capturing(queue) is not None)
            return queue.free_at <= time.perf_counter()

    def synchronize(self) -> None:
        """Waits for all its work."""
        self._machine.synchronize(self._queue.device, [self._queue])

    def record_event(self, event: "Event | None" = None) -> "Event":
        """Records the event, or a new one."""
        event = event or self._event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Holds its later work back until the event. The host does not wait."""
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        """Holds its later work back until what the other stream has now is done."""
        self.wait_event(stream.record_event())


class Event:
    """Stands in for `torch.cuda.Event`, which exists on a device only once it is recorded."""

    _machine: ClassVar[Machine]

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self.enable_timing = enable_timing
        self._device: int | None = None
        self._capture: Capture | None = None
        self._moment = 0.0  # in a capture, counted from the graph's start

    @property
    def device(self) -> torch.device | None:
        """Where it was recorded."""
        return None if self._device is None else torch.device("cuda", self._device)

    def record(self, stream: Stream | None = None) -> None:
        """Marks the end of the work that the stream has now."""
        machine = self._machine
        queue = stream._queue if stream else machine.queue()
        with machine.lock:
            machine.note_call(queue.device)
            if self._device not in (None, queue.device):
                raise RuntimeError(f"Event device {self._device} does not match the stream's device {queue.device}")
            self._device = queue.device
            self._capture = machine.capturing(queue)
            if self._capture:
                self._moment = self._capture.reached[queue]
            else:
                self._moment = max(time.perf_counter(), queue.free_at)

    def wait(self, stream: Stream | None = None) -> None:
        """Holds the stream's later work back until this event."""
        machine = self._machine
        queue = stream._queue if stream else machine.queue()
        with machine.lock:
            machine.note_call(queue.device)
            if self._device is None:
                return
            capture = self._capture
            if capture:
                if capture is not machine.capture:
                    raise machine.refuse("the event was last recorded in a capture that has ended")
                # This is how a second stream joins a capture.
                capture.reached[queue] = max(capture.reached.get(queue, 0.0), self._moment)
            elif machine.capturing(queue):
                raise machine.refuse("dependency created on uncaptured work in another stream")
            else:
                queue.free_at = max(queue.free_at, self._moment)

    def query(self) -> bool:
        """Whether the device has come this far. True of an event that was never recorded."""
        self._machine.wait_for_the_driver()
        return self._read() <= time.perf_counter()

    def synchronize(self) -> None:
        """Waits until the device has come this far."""
        self._machine.synchronizations.append(caller())
        sleep_until(self._read())

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds on the device from this event to the other."""
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        if self._device is None or end_event._device is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        if self._device != end_event._device:
            raise RuntimeError("CUDA error: invalid resource handle: the events are on different devices")
        self._machine.wait_for_the_driver()
        with self._machine.lock:
            start = self._read()
            end = end_event._recorded_moment()
        if max(start, end) > time.perf_counter():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end - start) * 1000

    def _read(self) -> float:
        with self._machine.lock:
            self._machine.ask(self._device)
            return self._recorded_moment()

    def _recorded_moment(self) -> float:
        if self._capture:
            raise self._machine.refuse("operation not permitted on an event last recorded in a capturing stream")
        return self._moment


def graph_class(machine: Machine) -> type:
    """A new `CUDAGraph` class for this simulation, so that wrappers on its methods do not reach the next one."""

    class CUDAGraph:
        """Stands in for `torch.cuda.CUDAGraph`."""

        def __init__(self, keep_graph: bool = False) -> None:
            self._capture: Capture | None = None
            self._seconds: float | None = None

        def capture_begin(
            self,
            pool: Any = None,
            capture_error_mode: str = "global",
            **_: Any,
        ) -> None:
            """Records what is launched on the current stream from now on, without running it."""
            if capture_error_mode not in ("global", "thread_local", "relaxed"):
                raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
            queue = machine.queue()
            if queue in machine.defaults:
                raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
            with machine.lock:
                if machine.capture:
                    raise RuntimeError("Only one capture may be under way at a time in a process.")
                machine.capture = self._capture = Capture(capture_error_mode, queue, {queue: 0.0})

        def capture_end(self) -> None:
            """Ends the capture. Raises if a forbidden call has spoilt it."""
            with machine.lock:
                capture = self._capture
                self._capture = None
                if capture is None:
                    raise RuntimeError("capture_end() was called without capture_begin().")
                machine.capture = None
            if capture.invalidated:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            if max(capture.reached.values()) > capture.reached[capture.origin]:
                raise RuntimeError("CUDA error: capturing stream has unjoined work")
            self._seconds = capture.reached[capture.origin]

        def replay(self) -> None:
            """Launches all the captured work, as one entry of the current stream's queue."""
            if self._seconds is None:
                raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
            machine.launch(self._seconds, 1)

    return CUDAGraph
