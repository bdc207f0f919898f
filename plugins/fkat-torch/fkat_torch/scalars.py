"""Reading tensors as single numbers, such as the loss, without waiting for a device."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fkat_core.toolkit import is_capturing, reraise_if_from_handler
from fkat_torch.device import Transfer
from fkat_torch.tensors import local, spread, unobserved

MOST_ELEMENTS = 65_536
"""A larger tensor's mean is that of so many of its elements."""
_MOST_UNCOLLECTED = 32


def number_in(value: Any) -> Any:
    """Reduce a tensor to one number: a float on the host, a detached tensor on a device, or None if it is unreadable.

    A tensor of several elements stands for their mean. What is returned for a device may share the value's memory.
    """
    with torch._C.DisableTorchFunction():
        if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
            return float(value.item())
    with unobserved():
        tensor = local(value)
        if tensor is None or (not tensor.is_cpu and is_capturing()):
            return None
        if tensor.numel() > 1:
            if tensor.numel() > MOST_ELEMENTS:
                tensor = spread(tensor, MOST_ELEMENTS)
            tensor = tensor.mean(dtype=torch.float64)
        return float(tensor.item()) if tensor.is_cpu else tensor.detach()


def add_up(numbers: Sequence[Any], divisor: Any = 1.0) -> Any:
    """Add up results of `number_in`, and divide by `divisor`. If any is on a device, so is the sum, in new memory."""
    on_the_host = sum([number for number in numbers if type(number) is float], 0.0)
    tensors = [number for number in numbers if type(number) is not float]
    if not tensors and type(divisor) is float:
        return on_the_host / divisor if divisor else math.nan
    with unobserved():  # each operation is a launch, so none is made that changes nothing
        if not tensors:
            return on_the_host / divisor
        device = tensors[0].device
        parts = [tensor.reshape(()).to(device, non_blocking=True) for tensor in tensors]
        stacked = parts[0] if len(parts) == 1 else torch.stack(parts)
        total = stacked.sum(dtype=torch.float32)
        if on_the_host:
            total += on_the_host
        if type(divisor) is not float:
            return total / divisor.to(device, non_blocking=True)
        return total if divisor == 1 else total / divisor


class Scalars:
    """Reads tensors as numbers. One on a GPU is copied in the background, and later goes to the `receiver`.

    The receiver gets the step, the name and the number, in order. All of it is for the training thread.
    """

    def __init__(self, receiver: Callable[[int, str, float], None]) -> None:
        self._receiver = receiver
        self._transfers: deque[tuple[int, str, Transfer]] = deque()

    @property
    def are_on_their_way(self) -> bool:
        """Whether any copies from a device have yet to be collected."""
        return bool(self._transfers)

    def read(self, value: Any, step: int, name: str) -> float | None:
        """Return the tensor's mean, or None if it cannot be read or will go to the receiver later."""
        number = number_in(value)
        if number is None or type(number) is float:
            return number
        with unobserved():
            self._transfers.append((step, name, Transfer(number)))
        if len(self._transfers) % _MOST_UNCOLLECTED == 0:
            self.collect()
        return None

    def collect(self) -> None:
        """Give the receiver the numbers that have arrived from a device."""
        if not self._transfers or is_capturing():
            return
        try:
            while self._transfers:
                step, name, transfer = self._transfers[0]
                if not transfer.has_arrived():
                    break
                self._transfers.popleft()
                with unobserved():
                    number = float(transfer.tensor.reshape(()).tolist())  # type: ignore[arg-type]
                self._receiver(step, name, number)
        except RuntimeError as error:
            # A fault of the device, which the job will meet in a call of its own.
            reraise_if_from_handler(error)
            self._transfers.clear()
