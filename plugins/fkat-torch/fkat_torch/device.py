"""Asking a device how far it has got, and copying from it, without waiting.

torch's own `query` and `elapsed_time` keep the GIL, and can block if the device is wedged. That would freeze all of
Python, the report of the hang included. So these call the runtime through ctypes, which lets go of it.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fkat_core.toolkit import own_threads

_SUCCESS = 0
_NOT_READY = 600  # in CUDA and in HIP


def has_passed(event: Any) -> bool:
    """Whether the device has come to this event. Raises RuntimeError if the device has failed."""
    handle = getattr(event, "cuda_event", None)
    if handle is None or not _is_runtime_exported():  # as on another kind of device
        return bool(event.query())
    return not handle or _call("EventQuery", ctypes.c_void_p(handle))


def is_idle(stream: Any) -> bool:
    """Whether all the work on this stream is done. Raises RuntimeError if the device has failed."""
    handle = getattr(stream, "cuda_stream", None)
    if handle is None or not _is_runtime_exported():
        return bool(stream.query())
    return _call("StreamQuery", ctypes.c_void_p(handle))


def seconds_between(start: Any, end: Any) -> float:
    """The time on the device's clock between two timing events that have passed."""
    if not (hasattr(start, "cuda_event") and _is_runtime_exported()):
        return float(start.elapsed_time(end)) / 1000
    milliseconds = ctypes.c_float()
    events = ctypes.c_void_p(start.cuda_event), ctypes.c_void_p(end.cuda_event)
    _call("EventElapsedTime", ctypes.byref(milliseconds), *events)
    return milliseconds.value / 1000


@contextlib.contextmanager
def selected(stream: Any) -> Iterator[None]:
    """Make this stream's device the current one. A new thread starts on device 0, and would make a context there."""
    can_call_runtime = hasattr(stream, "cuda_stream") and _is_runtime_exported()
    if can_call_runtime and threading.current_thread() in own_threads():
        # It stays selected, as going back to device 0 would make that context.
        _call("SetDevice", stream.device.index)
        yield
    else:
        with torch.get_device_module(stream.device).device(stream.device):
            yield


class Transfer:
    """A small tensor on its way to the host. Start none while a graph is captured."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._event: Any = None
        self.tensor = tensor
        """The copy on the host, which may be read once it has arrived."""
        if not tensor.is_cpu:
            self.tensor = tensor.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def has_arrived(self, wait: bool = False) -> bool:
        """Whether the copy may be read. `wait` blocks until then: set it only in a window that the user asked for."""
        if self._event is not None and wait:
            self._event.synchronize()
        elif self._event is not None and not has_passed(self._event):
            return False
        self._event = None
        return True


def _call(name: str, *arguments: object) -> bool:
    """Call a function of the runtime. Returns False if the device is not through with its work."""
    status = _function(name)(*arguments)
    if status != _SUCCESS:
        _function("GetLastError")()  # or the job's next call would take it for its own error
    if status not in (_SUCCESS, _NOT_READY):
        raise RuntimeError(f"the device's runtime answered {name} with error {status}")
    return status == _SUCCESS


@functools.cache
def _is_runtime_exported() -> bool:
    """Whether ctypes can find the runtime. It cannot in a build of torch that links it statically."""
    try:
        _function("EventQuery")
    except AttributeError:
        return False
    return True


@functools.cache
def _function(name: str) -> Callable[..., int]:
    """A function of the runtime that torch itself is linked to."""
    prefix = "hip" if torch.version.hip else "cuda"
    return ctypes.CDLL(torch._C.__file__)[prefix + name]
