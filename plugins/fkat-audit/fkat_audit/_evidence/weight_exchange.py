"""Notices that ranks send each other their weights, as in gossip or in averaging that is rare or elastic."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup

from fkat_audit._evidence.inventory import Inventory
from fkat_core import Run
from fkat_core.toolkit import is_capturing
from fkat_torch import patching
from fkat_torch.copies import Copies, Samples
from fkat_torch.models import own_weights
from fkat_torch.tensors import PLAIN, local, unobserved

_SENDERS = (
    "allreduce",
    "allgather",
    "_allgather",
    "all_gather",
    "broadcast",
    "gather",
    "reduce",
    "send",
)
"""How the names of a process group's methods begin. All of torch.distributed's functions end in those."""
_ELEMENTS = 4
_LONGEST_ROUTINE_GAP = 2  # steps
_ROUTINE_STEPS = 64
"""A job that has sent its model's worth in so many steps in a row, and no weights, is averaging its gradients."""


class WeightExchange:
    """Listens to what the job sends to other ranks, and calls `then` on either of two signs that it is weights.

    A tensor that is sent begins as the model's first parameter does. Or a step sends at least half as much as the model
    holds and the steps before it did not, which also shows weights that are scaled, pickled or sent as differences.
    """

    def __init__(
        self,
        run: Run,
        inventory: Inventory,
        copies: Copies,
        then: Callable[[], None],
    ) -> None:
        self._run = run
        self._copies = copies
        self._then = then
        self._thread = threading.get_ident()
        self._step = run.step
        self._sent_in_step = 0
        self._last_busy_step = run.step
        self._busy_steps = 0
        self._listening = contextlib.ExitStack()
        weights = [weight for weight in inventory.parameters if type(weight.tensor) in PLAIN]
        if not weights or weights[0].module is None:
            return
        self._module = weakref.ref(weights[0].module)
        self._key = weights[0].name.rpartition(".")[2]
        with unobserved():
            self._first_size = weights[0].tensor.numel()
            self._model_size = sum(weight.tensor.numel() for weight in weights)
        for name in [name for name in vars(ProcessGroup) if name.startswith(_SENDERS)]:
            patch = patching.wrap(ProcessGroup, name, self._sending, in_subclasses=False)
            self._listening.enter_context(patch)

    def remove(self) -> None:
        self._listening.close()

    def _sending(self, args: patching.Args, kwargs: patching.Kwargs) -> None:
        tensors = _inputs_among(args)
        if threading.get_ident() != self._thread or not tensors or is_capturing():
            return
        with unobserved():
            sizes = [tensor.numel() for tensor in tensors]
            if sizes[0] in (self._first_size, self._model_size):
                own = own_weights(self._module()).get(self._key)
                self._copies.read([_start_of(tensors[0]), _start_of(own)], self._compare)
        self._count(sum(sizes))

    def _compare(self, samples: Samples) -> None:
        sent, own = samples
        if sent and any(sent) and sent == own:
            self._conclude()

    def _count(self, elements: int) -> None:
        step = self._run.step
        if step != self._step:
            self._step = step
            self._sent_in_step = 0
        self._sent_in_step += elements
        if 2 * self._sent_in_step < self._model_size or step == self._last_busy_step:
            return
        self._busy_steps += 1
        if step > self._last_busy_step + _LONGEST_ROUTINE_GAP:
            self._conclude()
        elif self._busy_steps == _ROUTINE_STEPS:
            self.remove()
        self._last_busy_step = step

    def _conclude(self) -> None:
        self.remove()
        self._then()


def _inputs_among(args: patching.Args) -> list[Any]:
    """The tensors that a collective sends. They are a tensor or a list of tensors, and come after the outputs."""
    for argument in reversed(args):
        values = argument if type(argument) is list else [argument]
        tensors = [value for value in values if type(value) in PLAIN]
        if tensors:
            return tensors
    return []


def _start_of(value: Any) -> Any:
    tensor = local(value)
    if tensor is None or not tensor.is_contiguous():
        return None
    return tensor.view(-1)[:_ELEMENTS]
