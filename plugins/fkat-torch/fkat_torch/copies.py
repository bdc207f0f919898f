"""A few elements of each tensor, brought to the host with no wait for a device."""

import functools
import time
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeAlias

import torch

from fkat_core import Budget
from fkat_torch.device import Transfer
from fkat_torch.tensors import bounded, field, footprint, local, shard, spread, unobserved

Sample: TypeAlias = "array[float]"
Samples: TypeAlias = "list[array[float] | None]"

HALF = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int, torch.long)
_DTYPES = {*HALF, torch.float32, torch.float64, torch.bool, *_INTEGERS}


def version(tensor: Any) -> int:
    """The tensor's version, which rises with each change in place other than through `.data`."""
    tensor = shard(tensor)
    with torch._C.DisableTorchFunction():
        return 0 if torch.Tensor.is_inference(tensor) else int(field(tensor, "_version"))


def digest(samples: Iterable["Sample | None"]) -> int:
    """A number that is the same for equal samples."""
    return zlib.crc32(b"".join(sample.tobytes() for sample in samples if sample))


class Copies:
    """Copies samples of tensors to the host, and hands them over in the order in which they were asked for.

    It is for the training thread alone.
    """

    def __init__(self) -> None:
        self.pending: deque[tuple[Transfer | None, Callable[[], object]]] = deque()
        """What has not been handed over yet."""

    def read(
        self,
        tensors: Sequence[Any],
        then: Callable[[Samples], object],
        size: int = 64,
    ) -> None:
        """Sample up to `size` elements of each tensor. `hand_over` later calls `then` with the list of samples.

        The list has None for a value that is no tensor or cannot be read.
        """
        samples: Samples = [None] * len(tensors)
        on_devices: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
        with unobserved():
            for index, tensor in enumerate(tensors):
                view = _view_of(tensor, size)
                if view is None:
                    continue
                if view.is_cpu:
                    samples[index] = array("d", view.tolist())
                else:
                    on_devices[view.device, view.dtype][index] = view
            for views in on_devices.values():  # one transfer serves all the tensors of a device and a type
                self._send_for(views, samples)
        self.then(functools.partial(then, samples))

    def _send_for(self, views: dict[int, torch.Tensor], samples: Samples) -> None:
        """Have each view's values put at its index in `samples`, once they have arrived."""
        transfer = Transfer(torch.cat(list(views.values())))
        lengths = {index: view.numel() for index, view in views.items()}

        def divide() -> None:
            with unobserved():
                values = iter(transfer.tensor.tolist())
            for index, length in lengths.items():
                samples[index] = array("d", islice(values, length))

        self.pending.append((transfer, divide))

    def then(self, function: Callable[[], object]) -> None:
        """Call a function once all that was asked for so far has been handed over."""
        self.pending.append((None, function))

    def hand_over(self) -> None:
        """Make the calls whose samples have arrived."""
        while self.pending:
            transfer, function = self.pending[0]
            if transfer and not transfer.has_arrived():
                return
            self.pending.popleft()
            function()

    def drain(self, seconds: float) -> None:
        """As `hand_over`, but wait up to so long for the rest."""
        deadline = time.monotonic() + seconds
        self.hand_over()
        while self.pending and time.monotonic() < deadline:
            time.sleep(0.001)
            self.hand_over()


def _view_of(tensor: Any, size: int) -> torch.Tensor | None:
    """Up to `size` of its elements, or None if it has none that can be read."""
    dense = None if tensor is None else local(tensor)
    if dense is None or dense.dtype not in _DTYPES:
        return None
    if dense is not tensor and not _is_dense(tensor):
        return None
    # A tensor on the host may be mapped from a file, and each element that is read brings many more into memory.
    if dense.is_cpu and footprint(dense) > Budget.bytes:
        dense = bounded(dense, Budget.bytes // 8)
    return spread(dense, size)


def _is_dense(tensor: Any) -> bool:
    """Whether the tensor is not sparse. A sparse one is not sampled, as its values move between positions."""
    return field(shard(tensor), "layout") is torch.strided
