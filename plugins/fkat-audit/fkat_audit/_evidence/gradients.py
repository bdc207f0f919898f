"""The gradients of a few parameters, just before each backward pass."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch

from fkat_audit._evidence.inventory import Inventory
from fkat_core import Frame, frames_of, user_frame
from fkat_torch.copies import Copies, Sample, Samples, digest, version
from fkat_torch.models import Weight, own_weights
from fkat_torch.tensors import field, shard

_FOR_EACH_OPTIMIZER = 6


@attrs.frozen
class Gradient:
    """A sample of one parameter's gradient, with what tells whether that was changed in place or replaced."""

    name: str
    optimizer: str | None
    identity: int
    version: int
    values: Sample
    weights: int
    """A digest of its parameter."""


@attrs.frozen
class BeforeBackward:
    """The watched gradients as a backward pass was about to begin."""

    step: int
    gradients: list[Gradient]
    """Those of the watched parameters that have one."""
    frame: Frame | None
    is_exact: bool
    """No line of the script runs between this moment and the backward pass."""


class _Watched(NamedTuple):
    """A watched parameter. It is reached through its module, as `swap_tensors` refuses one with a weak reference."""

    name: str
    optimizer: str | None
    module: "weakref.ref[Any]"
    key: str

    def tensor(self) -> Any:
        return own_weights(self.module()).get(self.key)


class WatchedParameters:
    """A few parameters of each optimizer, spread over the model, which stand for all of them."""

    def __init__(self, inventory: Inventory) -> None:
        members = defaultdict(list)
        with torch._C.DisableTorchFunction():
            for weight in inventory.weights:
                optimizer, _ = inventory.groups.get(id(weight.tensor), (None, None))
                if weight.module is None or (optimizer is None and inventory.optimizers):
                    continue
                # Networks that take turns are often frozen during each other's.
                if field(weight.tensor, "requires_grad") or field(weight.tensor, "grad") is not None:
                    members[id(optimizer)].append((weight, optimizer))
        self._chosen: list[_Watched] = []
        for group in members.values():
            last = len(group) - 1
            indices = {last * nth // (_FOR_EACH_OPTIMIZER - 1) for nth in range(_FOR_EACH_OPTIMIZER)}
            self._chosen += [_watch(*group[index]) for index in indices]

    def read(
        self,
        copies: Copies,
        step: int,
        is_exact: bool,
        then: Callable[[BeforeBackward], None],
    ) -> None:
        facts = []
        tensors = []
        with torch._C.DisableTorchFunction():
            for watched in self._chosen:
                tensor = watched.tensor()
                if tensor is None or not field(tensor, "is_leaf"):
                    continue
                gradient = field(tensor, "grad")
                if gradient is not None:
                    identity = id(shard(gradient))
                    facts.append((watched.name, watched.optimizer, identity, version(gradient)))
                    tensors += [gradient, tensor]
        frame = user_frame(frames_of(sys._getframe())) if facts else None

        def fill(samples: Samples) -> None:
            gradients = []
            for fact, values, weights in zip(facts, samples[::2], samples[1::2], strict=True):
                if values:
                    gradients.append(Gradient(*fact, values, digest([weights])))
            then(BeforeBackward(step, gradients, frame, is_exact))

        copies.read(tensors, fill)

    def read_weights(self, copies: Copies, then: Callable[[int], object]) -> None:
        """Sample the watched parameters, and have `then` called with a digest of the samples."""
        tensors = [watched.tensor() for watched in self._chosen]
        copies.read(tensors, lambda samples: then(digest(samples)), size=16)


def _watch(weight: Weight, optimizer: Any) -> _Watched:
    return _Watched(
        name=weight.name,
        optimizer=None if optimizer is None else type(optimizer).__name__,
        module=weakref.ref(weight.module),
        key=weight.name.rpartition(".")[2],
    )
