"""Marks the time in which this rank waits for others, so that it is not taken for its own work."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _current_graph_task_id
from torch.compiler import is_compiling

from fkat_core import Driver
from fkat_core.toolkit import never_compiled
from fkat_dpsync._marks import Marks
from fkat_dpsync._streams import Streams

_WAIT_TENSOR = "_c10d_functional::wait_tensor"
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


class Waits:
    def __init__(self, driver: Driver) -> None:
        self._marks = Marks(driver)
        self.undo = self._marks.undo
        self._streams: Streams | None = None
        self._backward = -1

    def remove(self) -> None:
        self._marks.undo.close()

    def mark_collectives(self) -> None:
        self._marks.count_as_wait(dist.Work, "wait", self._note_collective)
        self._marks.count_as_wait(dist, "_broadcast_coalesced", self._note_collective)  # DDP's buffers
        self._mark_functional_collectives("CPU")

    def mark_streams(self, device: Any) -> None:
        """For a device that has them."""
        if self._streams is None:
            self._streams = Streams(device)
            self._streams.mark(self._marks)
            self._mark_functional_collectives(torch._C._dispatch_key_for_device(device.type))

    def mark_all_reduce(self, parameter_lists: Iterable[Iterable[Any]]) -> None:
        """DDP waits in a callback that it queues with the last gradient, to run at the end of backward.

        One queued with any earlier gradient runs just before it. We hook a few, in case some go unused.
        """
        chosen: dict[int, Any] = {}
        for parameters in parameter_lists:
            trained = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
            chosen |= {id(p): p for p in (*trained[:1], *trained[len(trained) // 2 :][:1], *trained[-1:])}
        for parameter in chosen.values():
            self._marks.undo.callback(parameter.register_post_accumulate_grad_hook(self._gradient_ready).remove)

    def _mark_functional_collectives(self, key: str) -> None:
        """DTensor and compiled code wait in an operator. A kernel for it lies below all that torch.compile traces."""
        has_kernel, general = torch._C._dispatch_has_kernel_for_dispatch_key, "CompositeExplicitAutograd"
        if has_kernel(_WAIT_TENSOR, key) or not has_kernel(_WAIT_TENSOR, general):
            return
        operator = torch.ops._c10d_functional.wait_tensor.default
        # Unlike the kernel from `torch.library.get_kernel`, this lets go of the GIL.
        original = functools.partial(operator._op_dk, getattr(torch._C.DispatchKey, general))
        library: Any = torch.library.Library("_c10d_functional", "IMPL")
        self._marks.undo.callback(library._destroy)
        library.impl("wait_tensor", self._marks.as_wait(original, self._note_collective), key)

    def _note_collective(self, *_: Any, **__: Any) -> bool:
        return self._streams is None or self._streams.note_collective()

    @never_compiled
    def _gradient_ready(self, parameter: Any) -> None:
        if not is_compiling() and (backward := _current_graph_task_id()) not in (self._backward, -1):
            self._backward = backward
            _queue_callback(self._last_gradient_ready)

    @never_compiled
    def _last_gradient_ready(self) -> None:
        if before := self._marks.begin(in_backward=True):
            _queue_callback(functools.partial(self._marks.end, before))
