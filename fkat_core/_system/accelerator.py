"""Which accelerator a job uses. Nothing here imports torch, waits for a device or creates a context on one."""

import sys
from typing import Any

from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library


def initialized_cuda() -> Any:
    """`torch.cuda`, if the job has begun to use it, or None."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def device_of(model: Any = None) -> Any:
    """The `torch.device` that the model is on, else a GPU where the job has memory, the current one first, or None."""
    torch = sys.modules.get("torch")
    models = torch_library("models")
    if models is not None and (device := models.accelerator_of(model)) is not None:
        return device
    if torch and (cuda := initialized_cuda()):
        if not cuda.memory_reserved(index := cuda.current_device()):
            index = max(range(cuda.device_count()), key=cuda.memory_reserved, default=index)
        return torch.device("cuda", index) if cuda.memory_reserved(index) else None
    return None


def is_capturing() -> bool:
    """This thread is capturing a CUDA graph. A launch would become part of the graph, and a query would break it."""
    cuda = sys.modules.get("torch.cuda")
    try:
        return bool(cuda and getattr(cuda, "is_initialized", bool)() and cuda.is_current_stream_capturing())
    except RuntimeError as error:  # a fault of the device, which the job will meet in a call of its own
        reraise_if_from_handler(error)
        return False
