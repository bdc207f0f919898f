"""Reading tensors of any kind, unseen by the job's modes and by autograd."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

_KEYS = ("Python", "PythonTLSSnapshot", "AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
SMALL = 4096
"""Up to this many elements, a tensor costs less to copy than to reduce by a call of its own."""

_torch: Any = torch._C
_flatten = _torch._nn.flatten_dense_tensors
_keys = functools.reduce(DispatchKeySet.__or__, (DispatchKeySet(getattr(DispatchKey, key)) for key in _KEYS))
below_dispatch_modes = functools.partial(_torch._ExcludeDispatchKeyGuard, _keys)
below_function_modes = _torch.DisableTorchFunction


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """All else in this module is called within this, or within its two parts, which cost no Python call."""
    with below_dispatch_modes(), below_function_modes():
        yield


def local(tensor: Any) -> Tensor | None:
    """This rank's own numbers, as a dense real tensor. None if there are none that can be read."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if not (tensor.is_cpu or tensor.is_cuda) or not _torch._has_storage(tensor) or tensor._is_zerotensor():
        return None
    if not (tensor.numel() and tensor.untyped_storage().nbytes()):  # sharding frees storage and keeps the shape
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    dense: Tensor = tensor
    return dense


def local_floats(tensor: Any) -> Tensor | None:
    dense = local(tensor)
    return dense if dense is not None and dense.dtype in _FLOATS else None


def value_range(tensor: Tensor) -> tuple[float, float]:
    """Waits for the device. Both are NaN if any element is. Unlike `isfinite` and `aminmax`, it copies nothing."""
    return tensor.amin().item(), tensor.amax().item()


def magnitude(tensor: Tensor) -> float:
    """Waits for the device. The largest absolute value, or NaN."""
    low, high = value_range(tensor)
    return max(-low, high)


def are_gradients_finite(vectors: list[Any]) -> bool:
    """Of a few short parameters on the host, with no operator, which is dear when its code is cold. False if unsure."""
    total = 0.0
    for vector in vectors:
        gradient = vector.grad
        if type(gradient) is not Tensor or gradient.is_sparse or gradient.ndim != 1 or not gradient.data_ptr():
            return False
        total += sum(gradient.tolist())
    return total - total == 0


def is_sum_finite(tensors: Iterable[Any]) -> bool:
    """The quick test of tensors on the host, which every step pays for. Finite values may overflow, and fail it."""
    total, small = 0.0, []
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or tensor.is_sparse:
            tensor = getattr(tensor, "_local_tensor", tensor)
            if (type(tensor) is not Tensor or tensor.is_sparse) and (tensor := local(tensor)) is None:
                continue
        if not tensor.data_ptr():
            continue
        if tensor.numel() > SMALL:
            total += tensor.sum().item()
        else:
            small.append(tensor)
            if len(small) == 256:
                total, small = total + _flatten(small).sum().item(), []
    if small:
        total += _flatten(small).sum().item()
    return total - total == 0


class Magnitudes:
    """The largest absolute value of each tensor. Those on a device are sent to the host in the background."""

    def __init__(self, named: Iterable[tuple[str, Any]] = ()) -> None:
        self._values: dict[str, float] = {}
        self._copies: list[tuple[list[str], Tensor, Any]] = []
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, tensor in named:
            is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.dtype in _FLOATS
            is_plain = is_plain and tensor.is_cuda and not tensor.is_nested and tensor.data_ptr()
            if tensor is None or (not is_plain and (tensor := local_floats(tensor)) is None):
                continue
            self._values[name] = magnitude(tensor) if tensor.is_cpu else 0.0
            if not tensor.is_cpu:
                groups.setdefault((tensor.device, tensor.dtype), {})[name] = tensor
        for (device, _), group in groups.items():  # torch fuses the kernels of one device and type
            copy = torch.stack(torch._foreach_norm(list(group.values()), math.inf)).to("cpu", non_blocking=True)
            self._copies.append((list(group), copy, torch.cuda.current_stream(device).record_event()))

    def has_arrived(self, wait: bool = False) -> bool:
        while self._copies:
            names, copy, event = self._copies[-1]
            if wait:
                event.synchronize()
            elif not event.query():
                return False
            self._values.update(zip(names, copy.tolist(), strict=True))
            self._copies.pop()
        return True

    def values(self) -> dict[str, float]:
        """Once they have arrived."""
        return self._values

    def non_finite(self) -> dict[str, float]:
        if math.isfinite(sum(self._values.values())):
            return {}
        return {name: value for name, value in self._values.items() if not math.isfinite(value)}
