"""Which accelerator a job uses. Nothing here imports torch, waits for a device or creates a context on one."""

import sys
from typing import Any

from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library


def initialized_cuda() -> Any:
    """`torch.cuda`, if the job has begun to use it, or None."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)  # missing during its import
    return cuda if is_initialized and is_initialized() else None


def device_of(model: Any = None) -> Any:
    """The `torch.device` that the model is on, else a GPU where the job has memory, the current one first, or None."""
    torch = sys.modules.get("torch")
    models = torch_library("models")
    if models is not None:
        device = models.accelerator_of(model)
        if device is not None:
            return device

    cuda = initialized_cuda()
    if not torch or not cuda:
        return None
    index = cuda.current_device()
    if not cuda.memory_reserved(index):
        index = max(range(cuda.device_count()), key=cuda.memory_reserved, default=index)
    return torch.device("cuda", index) if cuda.memory_reserved(index) else None


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, which a launch would become part of, and a query would break."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None:
        return False
    is_initialized = getattr(cuda, "is_initialized", None)
    try:
        return bool(is_initialized and is_initialized() and cuda.is_current_stream_capturing())
    except RuntimeError as error:  # a fault of the device, which the job will meet in a call of its own
        reraise_if_from_handler(error)
        return False
