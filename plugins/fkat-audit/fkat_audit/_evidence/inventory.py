"""The job's modules and optimizers at one moment. It holds them strongly, so it must not outlive the hook's call."""

import functools
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fkat_audit._evidence.origins import origins
from fkat_core import Bridge, Budget
from fkat_torch import models
from fkat_torch.backward import is_trained
from fkat_torch.models import Submodule, Weight
from fkat_torch.objects import attributes, is_a

_CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict)
_KEPT_BY_TORCH = frozenset(vars(torch.nn.Module()))
_MOST_OF_A_CONTAINER = 64


class Inventory:
    """Finds the job's modules, weights and optimizers: those that the bridge knows, and any seen made or running."""

    def __init__(self, bridge: Bridge, seen_running: Iterable[Any]) -> None:
        self.entries: list[Submodule] = []
        """Every module, each after its parent."""
        self.weights: list[Weight] = []
        """Frozen ones too, and some more than once. One that only an optimizer has is of no module."""
        self.is_whole = True
        """False if the job is too large to be read whole. Then nothing may be concluded from what is missing."""
        self.optimized = 0
        """How many tensors the optimizers have, those that are left out included."""
        self._known: set[int] = set()
        self._add("", bridge.model)
        for module in seen_running:
            if self.is_whole:  # or it may be a part of the model that was left out
                self._add(type(module).__name__, module)
        for wrapper, _ in origins.wrappers.items():
            self._add(type(wrapper).__name__, wrapper)
        self.optimizers = _optimizers(bridge, self.weights)
        for optimizer in self.optimizers:
            self._add_weights_of(optimizer)

    def _add(self, prefix: str, root: Any) -> None:
        if id(root) in self._known:
            return
        found = models.modules_of(root)
        entries = [entry for entry in found if id(entry.module) not in self._known]
        if prefix:
            entries = [_with_prefix(entry, prefix) for entry in entries]
        weights = models.weights_of(entries)
        self._known.update(id(entry.module) for entry in entries)
        self.entries += entries
        self.weights += models.within_a_look(weights)
        is_too_large = models.is_too_large(root) or len(weights) > Budget.tensors
        are_too_many_in_all = len(self.weights) > 2 * Budget.tensors
        if is_too_large or are_too_many_in_all:
            self.is_whole = False

    def _add_weights_of(self, optimizer: Any) -> None:
        tensors = models.optimized_by(optimizer)
        self.optimized += len(tensors)
        if len(tensors) > Budget.tensors:
            self.is_whole = False
        numbered = enumerate(tensors) if self.is_whole else _first_of_each_group(optimizer)
        for number, tensor in numbered:
            name = f"parameter {number} of {type(optimizer).__name__}"
            self.weights.append(Weight(name, tensor, None))

    @functools.cached_property
    def groups(self) -> dict[int, tuple[Any, dict[str, Any]]]:
        """The optimizer and its group for each parameter's id. Of several, it is the one that was made last."""
        wanted = {id(weight.tensor) for weight in self.weights}
        found: dict[int, tuple[Any, dict[str, Any]]] = {}
        for optimizer in sorted(self.optimizers, key=_order_of_making):
            for group in models.param_groups(optimizer):
                keys = wanted.intersection(map(id, group["params"]))
                found |= dict.fromkeys(keys, (optimizer, group))
        return found

    @functools.cached_property
    def parameters(self) -> list[Weight]:
        """Each weight that requires a gradient, once."""
        found: dict[int, Weight] = {}
        with torch._C.DisableTorchFunction():
            for weight in self.weights:
                if id(weight.tensor) not in found and is_trained(weight.tensor):
                    found[id(weight.tensor)] = weight
        return list(found.values())

    @functools.cached_property
    def roots(self) -> dict[int, int]:
        """For each module's id, that of its outermost ancestor."""
        roots: dict[int, int] = {}
        for _, module, parent in self.entries:
            roots[id(module)] = id(module) if parent is None else roots[id(parent)]
        return roots

    @functools.cached_property
    def roots_in_containers(self) -> set[int]:
        """The ids of the outermost modules that another module keeps in a plain list, tuple or dict."""
        roots = set(self.roots.values())
        if len(roots) < 2:
            return set()
        containers = []
        for entry in self.entries:
            for name, value in attributes(entry.module).items():
                if name not in _KEPT_BY_TORCH and type(value) in _CONTAINERS:
                    containers.append(value)
        contents = itertools.islice(_contents(containers), Budget.objects)
        return roots.intersection(map(id, contents))

    @functools.cached_property
    def held_twice(self) -> set[int]:
        """The ids of the tensors that are in more than one optimizer."""
        if len(self.optimizers) < 2:
            return set()
        wanted = {id(weight.tensor) for weight in self.weights}
        holders: Counter[int] = Counter()
        for optimizer in self.optimizers:
            holders.update(wanted.intersection(map(id, models.optimized_by(optimizer))))
        return {key for key, count in holders.items() if count > 1}

    @functools.cached_property
    def wrappers(self) -> list[Any]:
        modules = [entry.module for entry in self.entries]
        return [module for module in modules if is_a(module, DistributedDataParallel)]

    @functools.cached_property
    def fsdp_modules(self) -> list[Any]:
        """The modules that either version of FSDP has sharded."""
        classes = {type(entry.module) for entry in self.entries}
        sharded = set(filter(_is_fsdp, classes))
        return [entry.module for entry in self.entries if type(entry.module) in sharded]


def _is_fsdp(cls: type) -> bool:
    """Whether this is one of FSDP's classes. They are known by their methods, as importing FSDP takes a second."""
    return hasattr(cls, "summon_full_params") or hasattr(cls, "set_requires_gradient_sync")


def _optimizers(bridge: Bridge, weights: list[Weight]) -> list[Any]:
    """The job's optimizers: the bridge's, and then the others in the order of their making.

    One that the bridge has dropped, and that has none of these weights, is left over from an earlier model and is left
    out. A sweep has many, as a trainer is freed only by a full garbage collection.
    """
    found = {id(optimizer): optimizer for optimizer in bridge.optimizers}
    in_use = {id(weight.tensor) for weight in weights}
    for optimizer, origin in sorted(origins.optimizers.items(), key=lambda item: item[1].serial):
        if id(optimizer) in found:
            origin.was_known_to_bridge = True
        elif not origin.was_known_to_bridge or not in_use.isdisjoint(map(id, models.optimized_by(optimizer))):
            found[id(optimizer)] = optimizer
    return [optimizer for optimizer in found.values() if models.param_groups(optimizer)]


def _order_of_making(optimizer: Any) -> int:
    origin = origins.optimizers.get(optimizer)
    return origin.serial if origin else 0


def _with_prefix(entry: Submodule, prefix: str) -> Submodule:
    return entry._replace(name=f"{prefix}.{entry.name}".removesuffix("."))


def _contents(containers: list[Any], depth: int = 3) -> Iterator[Any]:
    """The first items of each, and of the containers among those."""
    for container in containers:
        values = container.values() if isinstance(container, dict) else container
        items = list(itertools.islice(values, _MOST_OF_A_CONTAINER))
        yield from items
        if depth > 1:
            yield from _contents([item for item in items if type(item) in _CONTAINERS], depth - 1)


def _first_of_each_group(optimizer: Any) -> list[tuple[int, Any]]:
    """Each group's first tensor, with its number. A group that was left out altogether may be the one that learns."""
    found = []
    number = 0
    for group in models.param_groups(optimizer):
        found += [(number, tensor) for tensor in group["params"][:1]]
        number += len(group["params"])
    return models.first_and_last(found)
