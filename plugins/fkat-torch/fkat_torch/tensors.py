"""Reading a tensor within a bound on bytes, whatever its class, strides, storage or layout.

All of it is to be called inside `unobserved()`.
"""

import functools
import math
import mmap
import operator
from typing import Any

import torch
from torch import Tensor

from fkat_torch.objects import attributes, is_a

PLAIN = (Tensor, torch.nn.Parameter)
"""The classes whose attributes run no code of the job's."""

_torch: Any = torch._C
_KEYS_LEFT_OUT = (
    "Python",
    "PythonTLSSnapshot",
    "AutogradFunctionality",
    "AutogradOther",
    "ADInplaceOrView",
    "AutocastCPU",
    "AutocastCUDA",
)
_key_sets = [_torch.DispatchKeySet(getattr(_torch.DispatchKey, name)) for name in _KEYS_LEFT_OUT]
_keys_left_out = functools.reduce(operator.or_, _key_sets)


class unobserved:  # in lower case, as `torch.no_grad` is
    """Inside this block, the job's modes and tensor subclasses, autograd and autocast see none of our operations."""

    def __enter__(self) -> None:
        self._below_dispatch_modes = _torch._ExcludeDispatchKeyGuard(_keys_left_out)
        self._below_function_modes = _torch.DisableTorchFunction()
        self._below_dispatch_modes.__enter__()
        self._below_function_modes.__enter__()

    def __exit__(self, *error: object) -> None:
        self._below_function_modes.__exit__(None, None, None)
        self._below_dispatch_modes.__exit__(None, None, None)


def shard(tensor: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    if type(tensor) in PLAIN:
        return tensor
    stored = attributes(tensor)
    # The result of a functional collective, which has been waited for.
    if stored.get("completed") is True:
        return shard(stored.get("elem"))
    return shard(stored["_local_tensor"]) if "_local_tensor" in stored else tensor


def field(tensor: Tensor, name: str) -> Any:
    """An attribute such as `shape` or `grad`, as torch has it, whatever a subclass has put in its place."""
    if type(tensor) in PLAIN:
        return getattr(tensor, name)
    return getattr(_torch.TensorBase, name).__get__(tensor)


def local(value: Any) -> Tensor | None:
    """This rank's own numbers, as a plain, dense and real tensor, with no copy. None if there are none to read."""
    tensor = shard(value)
    if type(tensor) not in PLAIN:
        if not is_a(tensor, Tensor):
            return None
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = _torch.TensorBase.as_subclass(tensor, Tensor)
    if (
        tensor.is_nested
        or tensor.is_mkldnn
        or tensor.is_quantized
        or _torch._functorch.is_functorch_wrapped_tensor(tensor)
    ):
        return None
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    if not _torch._has_storage(tensor) or tensor._is_zerotensor():
        return None
    # Sharding frees the storage and keeps the shape.
    if not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    dense: Tensor = tensor
    return dense


def footprint(tensor: Tensor) -> int:
    """The bytes that reading all of a dense tensor may touch or copy. A lone element brings in its whole page."""
    count = tensor.numel()
    width = tensor.element_size()
    if tensor.is_contiguous():
        return count * width
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return max(count * width, min(span * width, count * mmap.PAGESIZE))


def bounded(tensor: Tensor, most_bytes: float, from_the_end: bool = False) -> Tensor:
    """A view of a dense tensor whose footprint is within the bound. It has as many dimensions.

    What `expand` has repeated goes first, which loses nothing. Then it is cut to the start, or the end, of its memory.
    """
    if footprint(tensor) <= most_bytes:
        return tensor
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    sizes = [size if stride else 1 for size, stride in dimensions]
    tensor = tensor.as_strided(sizes, tensor.stride())
    for dimension in _outermost_first(tensor):
        while tensor.size(dimension) > 1:
            size = footprint(tensor)
            if size <= most_bytes:
                break
            kept = max(int(tensor.size(dimension) * most_bytes / size), 1)
            tensor = tensor.narrow(dimension, -kept if from_the_end else 0, kept)
    return tensor


def spread(tensor: Tensor, count: int) -> Tensor:
    """A flat view of up to so many elements from all over a dense tensor, the same ones each time."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(_outermost_first(tensor))
        while tensor.dim() > 1 and not tensor.is_contiguous():
            tensor = tensor[0]
    total = tensor.numel()
    if total <= count and tensor.dim() == 1:
        return tensor
    step = math.ceil(total / count)
    while math.gcd(step, total) > 1:  # or the elements may all lie in one column
        step += 1
    stride = tensor.stride(0) if tensor.dim() == 1 else 1
    return tensor.as_strided((math.ceil(total / step),), (step * stride,))


def _outermost_first(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
