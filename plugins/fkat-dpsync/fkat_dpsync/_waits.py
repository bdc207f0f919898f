"""Marks the time in which this rank waits for others, so that it is not taken for its own work."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from fkat_core import Driver
from fkat_core.toolkit import never_compiled
from fkat_dpsync._marks import Marks
from fkat_dpsync._streams import Streams
from fkat_torch.backward import BackwardEnd, after_the_others, is_trained
from fkat_torch.models import first_and_last, requiring_gradients
from fkat_torch.tensors import unobserved

_WAIT_TENSOR = "_c10d_functional::wait_tensor"


class Waits:
    """Patches the places at which a rank waits for others, for the length of one training stage."""

    def __init__(self, driver: Driver) -> None:
        self._marks = Marks(driver)
        self.undo = self._marks.undo
        self._streams: Streams | None = None

    def remove(self) -> None:
        self._marks.undo.close()

    def mark_collectives(self) -> None:
        self._marks.count_as_wait(dist.Work, "wait", self._note_collective)
        # DDP sends its buffers with this.
        self._marks.count_as_wait(dist, "_broadcast_coalesced", self._note_collective)
        self._mark_functional_collectives("CPU")

    def mark_streams(self, device: Any) -> None:
        """Mark the waits on a device's streams. The device must have streams and events."""
        if self._streams is None:
            self._streams = Streams(device)
            self._streams.mark(self._marks)
            self._mark_functional_collectives(torch._C._dispatch_key_for_device(device.type))

    def mark_all_reduce(self, parameter_lists: Iterable[list[Any]]) -> None:
        """Count the end of each backward pass, where DDP waits for its all-reduce, as a wait.

        DDP waits in a callback that it queues with the last gradient. One queued with any earlier gradient runs just
        before it. We hook a few parameters, in case some go unused.
        """
        chosen = []
        for parameters in parameter_lists:
            with unobserved():
                candidates = first_and_last(requiring_gradients(parameters))
                trained = list(filter(is_trained, candidates))
            if trained:
                chosen += [trained[0], trained[len(trained) // 2], trained[-1]]
        backward_end = BackwardEnd(self._last_gradient_ready)
        backward_end.follow(chosen)
        self._marks.undo.callback(backward_end.remove)

    def _mark_functional_collectives(self, key: str) -> None:
        """Count `wait_tensor`, the operator in which DTensor and compiled code wait, by giving it a kernel for `key`.

        A kernel lies below all that torch.compile traces.
        """
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        general = "CompositeExplicitAutograd"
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
    def _last_gradient_ready(self) -> None:
        before = self._marks.begin(is_in_backward=True)
        if before:
            after_the_others(functools.partial(self._marks.end, before))
