"""Testing tensors for values that are not finite. All of it is called inside `unobserved()`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fkat_core import Budget
from fkat_torch.device import Transfer
from fkat_torch.tensors import PLAIN, bounded, field, local

SMALL = 4096
"""Up to this many elements, a tensor costs less to copy than to reduce by a call of its own."""
_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_MOST_JOINED = 256

_flatten = torch._C._nn.flatten_dense_tensors


def local_floats(tensor: Any) -> Tensor | None:
    dense = local(tensor)
    return dense if dense is not None and dense.dtype in _FLOATS else None


def gradient_of(parameter: Any) -> Any:
    return field(parameter, "grad")


def readable_weights(named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The named weights, with those on the host that have no dense gradient cut to a share of `Budget.bytes`.

    They may be mapped from a file, and reading them would bring them all into memory. The optimizer does that anyway to
    a weight that has a dense gradient.
    """
    weights = dict(named)
    on_host = [name for name, weight in weights.items() if field(weight, "is_cpu")]
    untouched = [name for name in on_host if not _is_updated_whole(weights[name])]
    for name in untouched:
        dense = local(weights[name])
        weights[name] = None if dense is None else bounded(dense, Budget.bytes // len(untouched))
    return list(weights.items())


def _is_updated_whole(weight: Any) -> bool:
    gradient = gradient_of(weight) if field(weight, "is_leaf") else None
    return gradient is not None and not field(gradient, "is_sparse")


def value_range(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest value, or two NaNs. It waits for the device but, unlike `isfinite`, copies nothing."""
    if tensor.is_contiguous():  # or `aminmax`, which reads it only once, would make a copy
        low, high = tensor.aminmax()
        return low.item(), high.item()
    return tensor.amin().item(), tensor.amax().item()


def magnitude(tensor: Tensor) -> float:
    """Waits for the device. The largest absolute value, or NaN."""
    low, high = value_range(tensor)
    return max(-low, high)


def size_of_gradient(vector: Any) -> float:
    """The norm of a short parameter's gradient on the host, or NaN if unsure.

    It calls no operator, as one is slow when its code is cold.
    """
    gradient = vector.grad
    if type(gradient) is not Tensor or gradient.is_sparse:
        return math.nan
    if gradient.ndim != 1 or not gradient.data_ptr():
        return math.nan
    return math.hypot(*gradient.tolist())


def is_sum_finite(tensors: Iterable[Any]) -> bool:
    """Whether these tensors on the host add up to a finite number: the quick test, which every step pays for.

    Finite values fail it too if their sum overflows.
    """
    total = 0.0
    small = []
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN or tensor.layout is not torch.strided):
            tensor = local(tensor)
        if tensor is None or not tensor.data_ptr():
            continue
        if tensor.numel() > SMALL:
            total += tensor.sum().item()
        else:
            small.append(tensor)
    for start in range(0, len(small), _MOST_JOINED):
        total += _flatten(small[start : start + _MOST_JOINED]).sum().item()
    return total - total == 0  # which is false for NaN and infinity


class Magnitudes:
    """The largest absolute value of each tensor. Those on a device are sent to the host in the background."""

    def __init__(self, named: Iterable[tuple[str, Any]] = ()) -> None:
        self._values: dict[str, float] = {}
        self._transfers: list[tuple[list[str], Transfer]] = []
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, given in named:
            tensor = None if given is None else local_floats(given)
            if tensor is None:
                continue
            if tensor.is_cpu:
                self._values[name] = magnitude(tensor)
            else:
                self._values[name] = 0.0
                groups.setdefault((tensor.device, tensor.dtype), {})[name] = tensor
        for group in groups.values():  # torch fuses the kernels of one device and type
            norms = torch.stack(torch._foreach_norm(list(group.values()), math.inf))
            self._transfers.append((list(group), Transfer(norms)))

    def has_arrived(self, wait: bool = False) -> bool:
        while self._transfers:
            names, transfer = self._transfers[-1]
            if not transfer.has_arrived(wait):
                return False
            self._values.update(zip(names, transfer.tensor.tolist(), strict=True))
            self._transfers.pop()
        return True

    def values(self) -> dict[str, float]:
        """The magnitudes by name. They are right only once `has_arrived` has returned True."""
        return self._values

    def non_finite(self) -> dict[str, float]:
        if math.isfinite(sum(self._values.values())):
            return {}
        return {name: value for name, value in self._values.items() if not math.isfinite(value)}
