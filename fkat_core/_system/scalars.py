"""Reads tensors as numbers without waiting for a device."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from fkat_core._system.accelerator import is_capturing
from fkat_core._system.signals import reraise_if_from_handler

_GROUP = 32


class Scalars:
    """One on a GPU is copied to the host in the background, and passed on once the device says that it is there.

    All of it is for the training thread, and the order is kept for each device.
    """

    def __init__(self, receiver: Callable[[int, str, float], None]) -> None:
        self._receiver = receiver
        self.are_on_their_way = False
        self._copies: list[tuple[int, str, Any]] = []
        self._device: Any = None
        self._in_flight: deque[tuple[Any, list[tuple[int, str, Any]]]] = deque()

    def read(self, value: Any, step: int, name: str) -> float | None:
        """None for what is no number, or goes to the receiver later. A tensor of several stands for their mean."""
        try:
            if not hasattr(value, "is_cpu"):
                return float(value)
            if value.is_cpu:
                return float(value.item() if value.numel() == 1 else value.detach().double().mean())
            self._copy(value, step, name)
        except Exception as error:
            reraise_if_from_handler(error)
        return None

    def collect(self) -> None:
        """Pass on the copies that have arrived."""
        if not self.are_on_their_way or is_capturing():
            return
        try:
            if copies := self._copies:
                self._copies = []
                self._in_flight.append((sys.modules["torch"].cuda.current_stream(self._device).record_event(), copies))
            while self._in_flight and self._in_flight[0][0].query():
                for step, name, copy in self._in_flight.popleft()[1]:
                    self._receiver(step, name, float(copy.item()))
        except Exception as error:  # a fault of the device, which the job will meet in a call of its own
            reraise_if_from_handler(error)
            self._in_flight.clear()
        self.are_on_their_way = bool(self._in_flight)

    def _copy(self, tensor: Any, step: int, name: str) -> None:
        if not tensor.is_cuda or is_capturing():
            return
        tensor = tensor.detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        scalar = tensor if tensor.numel() == 1 else tensor.float().mean()
        if self._copies and tensor.device != self._device:
            self.collect()
        self._device, self.are_on_their_way = tensor.device, True
        self._copies.append((step, name, scalar.to("cpu", non_blocking=True)))
        if len(self._copies) >= _GROUP:
            self.collect()
