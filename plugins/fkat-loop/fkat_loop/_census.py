"""Finds the model and the optimizers among live objects, which needs no hook on either."""

import gc
import itertools
from collections.abc import Iterable
from typing import Any

import torch


def instances(*bases: type) -> list[Any]:
    classes: set[int] = set()
    unvisited = list(bases)
    while unvisited:
        if id(cls := unvisited.pop()) not in classes:
            classes.add(id(cls))
            unvisited += type.__subclasses__(cls)
    # All in one call into C: a thread that ran meanwhile would fail to resize a tuple that we refer to.
    objects, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    return list(itertools.compress(objects, map(classes.__contains__, map(id, map(type, again)))))


def parameters_of(optimizers: Iterable[Any]) -> set[int]:
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def trained_model(objects: Iterable[Any], optimizers: Iterable[Any]) -> Any:
    """The outermost module with the most weights in training, without its parallel and compiled wrappers."""
    modules = [found for found in objects if isinstance(found, torch.nn.Module) and "_modules" in vars(found)]
    children = {id(child) for module in modules for child in module._modules.values()}
    trained = parameters_of(optimizers)

    def weights(module: Any) -> int:
        held = (p for part in torch.nn.Module.modules(module) for p in part._parameters.values() if p is not None)
        ours = (p for p in held if (id(p) in trained if trained else p.requires_grad))
        return sum(1 if torch.nn.parameter.is_lazy(p) else p.numel() for p in ours)

    roots = [(weights(module), module) for module in modules if id(module) not in children]
    count, model = max(roots, key=lambda root: root[0], default=(0, None))
    return _unwrapped(model) if count else None


def _unwrapped(model: Any) -> Any:
    is_parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    for name in ("module",) if is_parallel else ("_orig_mod", "_forward_module"):
        if name in model._modules:
            return _unwrapped(model._modules[name])
    return model
