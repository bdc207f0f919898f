"""The weights, gradients and updates of a few layers from all depths of the model."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch

from fkat_audit._evidence.inventory import Inventory
from fkat_audit._evidence.origins import origins
from fkat_audit._evidence.provenance import DENSE
from fkat_audit._study.figures import rounded
from fkat_audit._study_facts import Layer, Reading
from fkat_torch.copies import Copies, Sample, Samples
from fkat_torch.graphs import saved, shape_of
from fkat_torch.models import own_weights
from fkat_torch.objects import is_a
from fkat_torch.tensors import field, shard, unobserved

_MOST_LAYERS = 24
_ELEMENTS = 128
_FIRST_READINGS = 4
_LATER_READINGS = 28


class _Followed(NamedTuple):
    """A followed parameter. It is reached through its module, as `swap_tensors` refuses one with a weak reference."""

    name: str
    module: "weakref.ref[Any]"
    key: str
    size: int
    fan_in: int | None

    def tensor(self) -> Any:
        return own_weights(self.module()).get(self.key)


class Layers:
    """Takes readings of a few layers. A reading has one step's weights, then its gradients, then its update."""

    def __init__(self, inventory: Inventory, copies: Copies) -> None:
        self.layers: list[Layer] = []
        self.readings: list[Reading] = []
        self._copies = copies
        self._followed = _choose(inventory)
        self._weights: Samples = []

    def begin_reading(self, step: int) -> None:
        """Sample the weights. Call it before this step's first backward pass."""
        see = functools.partial(self._see_weights, step)
        self._copies.read(self._tensors(), see, _ELEMENTS)

    def read_gradients(self, scale: Any) -> None:
        """Sample the gradients. Call it as a backward pass ends, before anything has unscaled or clipped them."""
        with torch._C.DisableTorchFunction():
            gradients = [_gradient_of(tensor) for tensor in self._tensors()]
        self._copies.read([scale, *gradients], self._see_gradients, _ELEMENTS)

    def end_reading(self) -> None:
        """Sample the weights again, to measure the update. Call it after the step's update."""
        self._copies.read(self._tensors(), self._see_updated, _ELEMENTS)

    def _tensors(self) -> list[Any]:
        return [followed.tensor() for followed in self._followed]

    def _see_weights(self, step: int, samples: Samples) -> None:
        self._weights = samples
        pairs = list(zip(self._followed, samples, strict=True))
        self.layers = self.layers or [_describe(followed, sample) for followed, sample in pairs]
        unknown = [None] * len(samples)
        norms = [_norm(followed, sample) for followed, sample in pairs]
        reading = Reading(step, norms, gradients=unknown, updates=unknown, zeros=unknown)
        later = self.readings[_FIRST_READINGS:]
        if len(later) >= _LATER_READINGS:
            later = later[::2]
        self.readings = [*self.readings[:_FIRST_READINGS], *later, reading]

    def _see_gradients(self, samples: Samples) -> None:
        """Put the gradients' figures in the latest reading. A later pass of the step replaces those that it has."""
        scale = samples[0][0] if samples[0] else math.nan
        reading = self.readings[-1]
        norms = list(reading.gradients)
        zeros = list(reading.zeros)
        for index, (followed, sample) in enumerate(zip(self._followed, samples[1:], strict=True)):
            if sample:
                norms[index] = _norm(followed, sample, abs(scale) or math.nan)
                zeros[index] = rounded(sample.count(0) / len(sample))
        self.readings = [*self.readings[:-1], reading._replace(gradients=norms, zeros=zeros)]

    def _see_updated(self, samples: Samples) -> None:
        updates = list(map(_relative_change, self._weights, samples))
        self.readings = [*self.readings[:-1], self.readings[-1]._replace(updates=updates)]


def scale_of(root: Any) -> Any:
    """The float32 tensor of a final `loss * scale`, as a GradScaler makes, or else 1. None if it cannot be read."""
    with unobserved():
        is_by_a_constant = type(root).__name__ == "MulBackward0" and root.next_functions[1][0] is None
        if is_by_a_constant and not shape_of(root):
            scale = saved(root, "other")
            if scale is None:
                return None
            if scale.dtype is torch.float32:  # a Python number is kept in 64 bits
                return scale.clone()
        return torch.ones((), device="cpu")


def _choose(inventory: Inventory) -> list[_Followed]:
    """The first matrix of each module, from modules that are spread evenly over the model."""
    found: dict[int, tuple[str, Any, Any]] = {}
    with torch._C.DisableTorchFunction():
        for name, tensor, module in inventory.parameters:
            if module is not None and len(field(tensor, "shape")) > 1:
                found.setdefault(id(module), (name, tensor, module))
        candidates = list(found.values())
        count = min(len(candidates), _MOST_LAYERS)
        last = len(candidates) - 1
        chosen = [candidates[last * nth // max(count - 1, 1)] for nth in range(count)]
        return [_follow(*candidate) for candidate in chosen]


def _follow(name: str, tensor: Any, module: Any) -> _Followed:
    owner, _, key = name.rpartition(".")
    fan_in = math.prod(field(tensor, "shape")[1:]) if is_a(module, DENSE) else None
    size = math.prod(field(shard(tensor), "shape"))
    return _Followed(owner or key, weakref.ref(module), key, size, fan_in)


def _gradient_of(tensor: Any) -> Any:
    if tensor is None or not field(tensor, "is_leaf"):
        return None
    return field(tensor, "grad")


def _describe(followed: _Followed, sample: "Sample | None") -> Layer:
    gain = None
    if sample and followed.fan_in and not origins.loaded.get(followed.module()):
        gain = rounded(math.hypot(*sample) * math.sqrt(followed.fan_in / len(sample)))
    is_constant = sample is not None and len(sample) > 1 and min(sample) == max(sample)
    return Layer(
        name=followed.name,
        kind=type(followed.module()).__name__,
        is_dense=followed.fan_in is not None,
        gain=gain,
        began_constant=is_constant,
    )


def _norm(followed: _Followed, sample: "Sample | None", scale: float = 1.0) -> float | None:
    """The norm of the whole tensor, estimated from its sample."""
    if not sample:
        return None
    return rounded(math.hypot(*sample) * math.sqrt(followed.size / len(sample)) / scale)


def _relative_change(before: "Sample | None", after: "Sample | None") -> float | None:
    if not (before and after and len(before) == len(after) and any(before)):
        return None
    return rounded(math.dist(before, after) / math.hypot(*before))
