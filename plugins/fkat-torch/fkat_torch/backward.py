"""Calling a function at the end of each backward pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _current_graph_task_id
from torch.compiler import is_dynamo_compiling

from fkat_core.toolkit import never_compiled
from fkat_torch.dynamo import has_compiled_autograd
from fkat_torch.tensors import field

_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_register_hook: Any = torch.Tensor.register_post_accumulate_grad_hook
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


class BackwardEnd:
    """Has autograd call a function when a backward pass ends, perhaps on a device's thread.

    The function must not raise. The gradients are then as autograd made them: not yet clipped, nor cleared by a job
    that skips the update. Under DDP they are still this rank's own, as DDP queues its wait for the others after our
    call.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._task = -1
        self._handles: list[Any] = []

    def follow(self, parameters: Iterable[Any]) -> None:
        """Call the function after each backward pass that gives one of these parameters a gradient.

        They replace those followed so far, and each costs such a pass two Python calls. Under compiled autograd, this
        does nothing.
        """
        # Hooks are part of compiled autograd's graph, so a change in them would compile it again.
        if has_compiled_autograd():
            return
        self.remove()
        with torch._C.DisableTorchFunction():
            distinct = {id(parameter): parameter for parameter in parameters}
            for parameter in distinct.values():
                if is_trained(parameter):
                    self._handles.append(_register_hook(parameter, self._gradient_ready))

    def remove(self) -> None:
        """Remove our hooks from all parameters."""
        while self._handles:
            self._handles.pop().remove()

    @never_compiled
    def _gradient_ready(self, parameter: Any) -> None:
        if is_dynamo_compiling():
            return
        task = _current_graph_task_id()
        if task not in (self._task, -1):
            self._task = task
            _queue_callback(self._function)


def is_trained(tensor: Any) -> bool:
    """Whether a backward pass leaves a gradient on this tensor. Call it inside `unobserved()`."""
    is_lazy = issubclass(type(tensor), _LAZY)
    return not is_lazy and bool(field(tensor, "requires_grad") and field(tensor, "is_leaf"))


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return _current_graph_task_id() != -1


def after_the_others(function: Callable[[], None]) -> None:
    """Queue a function to run after autograd's other end-of-backward callbacks. Call it from a `BackwardEnd`'s."""
    _queue_callback(function)
