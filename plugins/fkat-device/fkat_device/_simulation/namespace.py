"""What a simulation puts into `torch.cuda`."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fkat_device._simulation import objects
from fkat_device._simulation.model import Device, Machine

_NAME = "Simulated GPU"
_TOTAL = 80 * 2**30
_RESERVED = 12 * 2**30
_PEAK = 10 * 2**30
_ALLOCATED = 8 * 2**30


@dataclass(frozen=True)
class _Properties:
    """What `torch.cuda.get_device_properties` returns."""

    uuid: uuid.UUID
    name: str = _NAME
    total_memory: int = _TOTAL
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    gcnArchName: str = _NAME  # Inductor asks for it in any build without CUDA


class Cuda:
    """Each public member replaces its namesake in `torch.cuda`, whose documentation holds for it."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.Event = type("Event", (objects.Event,), {"_machine": machine})
        self.Stream: type[objects.Stream] = type(
            "Stream", (objects.Stream,), {"_machine": machine, "_event": self.Event}
        )
        self.CUDAGraph = objects.graph_class(machine)

    def is_initialized(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        """Does nothing. The simulation counts as initialised, so torch's own would look for a real generator."""

    manual_seed_all = manual_seed

    def device_count(self) -> int:
        return len(self._machine.defaults)

    def current_device(self) -> int:
        return self._machine.current.device

    def set_device(self, device: Device) -> None:
        machine = self._machine
        index = machine.index(device)
        machine.current.device = index
        machine.used.add(index)
        machine.contexts.add(index)

    @contextlib.contextmanager
    def device(self, device: Device) -> Iterator[None]:
        current = self._machine.current
        before = current.device
        current.device = self._machine.index(device)
        try:
            yield
        finally:
            current.device = before

    def current_stream(self, device: Device = None) -> objects.Stream:
        return self.Stream._of(self._machine.queue(device))

    def default_stream(self, device: Device = None) -> objects.Stream:
        return self.Stream._of(self._machine.defaults[self._machine.index(device)])

    def set_stream(self, stream: objects.Stream | None) -> None:
        if stream is not None:
            self._machine.select(stream._queue)

    @contextlib.contextmanager
    def stream(self, stream: objects.Stream | None) -> Iterator[None]:
        here = self.current_stream()
        there = self.current_stream(stream.device if stream else None)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(there)
            self.set_stream(here)

    def synchronize(self, device: Device = None) -> None:
        machine = self._machine
        index = machine.index(device)
        machine.synchronize(index, [queue for queue in machine.queues if queue.device == index])

    def is_current_stream_capturing(self) -> bool:
        return self._machine.capturing(self._machine.queue()) is not None

    @contextlib.contextmanager
    def graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: objects.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> Iterator[None]:
        self.synchronize()
        with self.stream(stream or self.Stream()):
            arguments = () if pool is None else (pool,)
            cuda_graph.capture_begin(*arguments, capture_error_mode=capture_error_mode)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    def get_device_properties(self, device: Device = None) -> _Properties:
        return _Properties(uuid.UUID(int=self._machine.index(device) + 1))

    def get_device_name(self, device: Device = None) -> str:
        return self.get_device_properties(device).name

    def memory_allocated(self, device: Device = None) -> int:
        return self._if_used(device, _ALLOCATED)

    def max_memory_allocated(self, device: Device = None) -> int:
        return self._if_used(device, _PEAK)

    def memory_reserved(self, device: Device = None) -> int:
        return self._if_used(device, _RESERVED)

    max_memory_reserved = memory_reserved

    def memory_stats(self, device: Device = None) -> dict[str, int]:
        figures = {
            "allocated_bytes.all.current": _ALLOCATED,
            "allocated_bytes.all.peak": _PEAK,
            "active_bytes.all.current": _ALLOCATED,
            "active_bytes.all.peak": _PEAK,
            "reserved_bytes.all.current": _RESERVED,
            "reserved_bytes.all.peak": _RESERVED,
            "inactive_split_bytes.all.current": 0,
            "num_alloc_retries": 0,
            "num_ooms": 0,
        }
        return {key: self._if_used(device, figure) for key, figure in figures.items()}

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        self._machine.contexts.add(self._machine.index(device))
        return _TOTAL - self.memory_reserved(device), _TOTAL

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        self._machine.index(device)

    def _if_used(self, device: Device, figure: int) -> int:
        used = self._machine.used or {0}
        return figure if self._machine.index(device) in used else 0
