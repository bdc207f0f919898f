"""Finds the model and the optimizers through the job's variables, which needs no hook on either."""

from __future__ import annotations

import gc
import operator
import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain, compress, repeat
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fkat_core import Budget
from fkat_torch import models
from fkat_torch.objects import Member, Path, attributes, container_of, is_a, members, reachable
from fkat_torch.tensors import field, unobserved
from fkat_torch.variables import variables_in_scope

if TYPE_CHECKING:
    from fkat_loop._bridge import LoopBridge
    from fkat_loop._optimizers import Optimizers

_MOST_ITEMS = 32  # of a container, as a longer one holds data
_MOST_ATTRIBUTES = 512
_SMALL_HEAP = 4_000_000  # blocks, about four times what importing torch makes
_TORCHS_TABLES = ("_modules", "_parameters", "_buffers", "state", "param_groups")


class ModelFinder:
    """Searches for the model again when the bridge's has none of the parameters that the optimizers train."""

    def __init__(self, optimizers: Optimizers) -> None:
        self.is_stale = False
        """An optimizer has been made since the last look."""
        self.next_search = 0
        """The earliest step for the next search. The gaps grow, as some loops make an optimizer in every step."""
        self._optimizers = optimizers

    def refresh(self, bridge: LoopBridge, steps_done: int) -> None:
        self.is_stale = False
        optimizers = self._optimizers.live()
        if ids_of_parameters(optimizers).isdisjoint(map(id, models.parameters_of(bridge.model))):
            self.next_search = 2 * steps_done
            bridge.model, _ = model_and_optimizers(optimizers)


def model_and_optimizers(optimizers: list[Any] | None = None) -> tuple[Any, list[Any]]:
    """Find the model, and the optimizers unless they are given.

    The search is bounded, and takes what is nearest to a variable first, so it does not grow with the heap.
    If it fails, a small heap is searched whole.
    """
    roots = (((name,), value) for name, value in variables_in_scope())
    found = [value for _, value in reachable(roots, _leads) if is_a(value, (Module, Optimizer))]
    model, trainers = _choose_among(found, optimizers)
    if model is None and sys.getallocatedblocks() < _SMALL_HEAP:
        return _choose_among(_in_the_heap(), optimizers)
    return model, trainers


def ids_of_parameters(optimizers: Iterable[Any]) -> set[int]:
    ids: set[int] = set()
    for optimizer in optimizers:
        ids.update(map(id, models.optimized_by(optimizer)))
    return ids


def _choose_among(found: list[Any], optimizers: list[Any] | None) -> tuple[Any, list[Any]]:
    if optimizers is None:
        optimizers = [value for value in found if _is_unwrapped_optimizer(value)]
    modules = [value for value in found if is_a(value, Module)]
    return _trained_model(modules, optimizers), optimizers


def _is_unwrapped_optimizer(value: Any) -> bool:
    """Whether it is an optimizer with its own `param_groups`, which a wrapper of one does not have."""
    return is_a(value, Optimizer) and "param_groups" in attributes(value)


def _in_the_heap() -> list[Any]:
    """Every module and optimizer in the process.

    The list of all objects comes and goes within one call into C. If another thread ran meanwhile, our reference to a
    tuple that it is building would make that fail.
    """
    objects: list[Any] = []
    found: list[Any] = []
    is_wanted = map(issubclass, map(type, objects), repeat((Module, Optimizer)))
    fetch = partial(objects.extend, chain.from_iterable(map(operator.call, [gc.get_objects])))
    choose = partial(found.extend, compress(objects, is_wanted))
    # The list holds itself, and so would keep everything alive until the next collection.
    let_go = objects.clear
    steps: list[Any] = [fetch, choose, let_go]
    list(map(operator.call, steps))
    return found[: Budget.objects]


def _leads(path: Path, value: Any) -> list[Member]:
    """Return the members of a value that the search should look at next."""
    if is_a(value, torch.Tensor):
        return []
    if is_a(value, (Module, Optimizer)):  # which may keep another, but whose tables need no search
        held = members(value, _MOST_ATTRIBUTES)
        return [(name, member) for name, member in held if not _is_torchs_table(name)]
    return members(value, _MOST_ITEMS if container_of(value) else _MOST_ATTRIBUTES)


def _is_torchs_table(name: str) -> bool:
    return name in _TORCHS_TABLES or "_hooks" in name


def _trained_model(candidates: list[Any], optimizers: list[Any]) -> Any:
    """The outermost module with the most weights in training, without its parallel and compiled wrappers."""
    optimized = ids_of_parameters(optimizers)
    inner: set[int] = set()
    weights: dict[int, int] = {}
    for candidate in candidates:
        if id(candidate) not in inner:
            modules = models.modules_of(candidate)
            inner.update(id(submodule.module) for submodule in modules[1:])
            weights[id(candidate)] = _trained_weights(modules, optimized)
    outermost = [candidate for candidate in candidates if id(candidate) not in inner]
    trained = [candidate for candidate in outermost if weights[id(candidate)]]
    model = max(trained, key=lambda candidate: weights[id(candidate)], default=None)
    return None if model is None else _unwrapped(model)


def _trained_weights(modules: list[models.Submodule], optimized: set[int]) -> int:
    """How many numbers are trained in these modules. A lazy parameter, which has none yet, counts as one."""
    tensors = [weight.tensor for weight in models.weights_of(modules)]
    with unobserved():
        if optimized:
            trained = [tensor for tensor in tensors if id(tensor) in optimized]
        else:
            trained = [tensor for tensor in tensors if field(tensor, "requires_grad")]
        return sum(max(torch.Tensor.numel(tensor), 1) for tensor in trained)


def _unwrapped(model: Any) -> Any:
    children = attributes(model)["_modules"]
    is_parallel = is_a(model, (DistributedDataParallel, DataParallel))
    names = ("module",) if is_parallel else ("_orig_mod", "_forward_module")
    for name in names:
        if name in children:
            return _unwrapped(children[name])
    return model
