"""To fkat's own code, tensors seem to be on the device. To torch and the job they are on the CPU."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from fkat_device._simulation.model import Machine

_base: Any = torch._C.TensorBase
_READING = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__")
_ON_THE_HOST = "_is_a_copy_on_the_host"


def members(machine: Machine) -> dict[str, Any]:
    """The members that replace their namesakes in `torch.Tensor`."""

    def wait_for_the_stream() -> None:
        queue = machine.queue()
        machine.synchronize(queue.device, [queue])

    def reading(original: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor) -> Any:
            if _seems_on_the_device(tensor):
                wait_for_the_stream()
            return original(tensor)

        return read

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_to_the_host = args and type(args[0]) is str and args[0] == "cpu"
        if not (is_to_the_host and _seems_on_the_device(tensor)):
            return _base.to(tensor, *args, **kwargs)
        if not kwargs.get("non_blocking"):
            wait_for_the_stream()
        return _on_the_host(_base.to(tensor, *args, **kwargs, copy=True))

    def cpu(tensor: torch.Tensor, **kwargs: Any) -> Any:
        if not _seems_on_the_device(tensor):
            return _base.cpu(tensor, **kwargs)
        wait_for_the_stream()
        return _on_the_host(_base.clone(tensor))

    def is_cpu(tensor: torch.Tensor) -> Any:
        return not _seems_on_the_device(tensor) and _base.is_cpu.__get__(tensor)

    def is_cuda(tensor: torch.Tensor) -> Any:
        return _seems_on_the_device(tensor) or _base.is_cuda.__get__(tensor)

    def get_device(tensor: torch.Tensor) -> Any:
        return machine.index("cpu") if _seems_on_the_device(tensor) else _base.get_device(tensor)

    readers = {name: reading(getattr(_base, name)) for name in _READING}
    return readers | {
        "is_cpu": property(is_cpu),
        "is_cuda": property(is_cuda),
        "get_device": get_device,
        "to": to,
        "cpu": cpu,
    }


def _seems_on_the_device(tensor: torch.Tensor) -> bool:
    """Whether the tensor is to appear on the device to the code that called our caller, as it does to fkat's own."""
    if torch.compiler.is_dynamo_compiling():
        return False
    asking_module = sys._getframe(2).f_globals.get("__name__", "")
    if not asking_module.startswith("fkat_"):
        return False
    with torch._C.DisableTorchFunction():
        if not _base.is_cpu.__get__(tensor):
            return False
        if not torch._C._has_storage(tensor):
            return True
        return not hasattr(_base.untyped_storage(tensor), _ON_THE_HOST)


def _on_the_host(copy: torch.Tensor) -> torch.Tensor:
    setattr(copy.untyped_storage(), _ON_THE_HOST, True)
    return copy
