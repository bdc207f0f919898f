"""A model's modules and parameters, and an optimizer's, read without calling any of their methods.

Of a model that is too large for one look, the first and the last are taken, where its embeddings and its head are.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from fkat_core import Budget
from fkat_torch.objects import attributes, is_a
from fkat_torch.tensors import field

Item = TypeVar("Item")

MOST_MODULES = 2 * Budget.tensors
"""About half of a model's modules have no parameter."""
_DEVICE_SEARCH = 256  # modules


class Submodule(NamedTuple):
    """A `module` with its dotted `name`, and the `parent` that holds it, which is None for the model itself."""

    name: str
    module: Any
    parent: Any


class Weight(NamedTuple):
    """A parameter's or a buffer's `tensor`, with its dotted `name` and the `module` that owns it."""

    name: str
    tensor: Any
    module: Any


def modules_of(model: Any, most: int | None = MOST_MODULES) -> list[Submodule]:
    """As `named_modules` orders them, or none if it is no module. If there are `most`, some may be left out."""
    if not is_a(model, nn.Module):
        return []
    found = list(islice(_walk(model, most, backwards=False), None if most is None else most + 1))
    if most is None or len(found) <= most:
        return [submodule for _, submodule in found]
    ends = {id(submodule.module): (place, submodule) for place, submodule in found[: most // 2]}
    for place, submodule in _walk(model, most, backwards=True):
        if len(ends) == most:
            break
        ends.setdefault(id(submodule.module), (place, submodule))
    in_order = sorted(ends.values(), key=lambda end: end[0])
    return [submodule for _, submodule in in_order]


def weights_of(modules: Sequence[Submodule], table: str = "_parameters") -> list[Weight]:
    """Their parameters or, from the table `_buffers`, their buffers. One that is shared comes once for each owner."""
    return [
        Weight(f"{name}.{key}" if name else key, tensor, module)
        for name, module, _ in modules
        for key, tensor in own_weights(module, table).items()
    ]


def own_weights(module: Any, table: str = "_parameters") -> dict[str, Any]:
    """Those of this module itself, by name."""
    entries = attributes(module).get(table)
    if entries is None:
        return {}
    return {key: tensor for key, tensor in islice(entries.items(), Budget.tensors) if tensor is not None}


def parameters_of(model: Any) -> list[Any]:
    """The tensors alone, as many as one look covers."""
    return first_and_last([weight.tensor for weight in weights_of(modules_of(model))])


def has_trained_weights(module: Any) -> bool:
    """Whether one of its own parameters requires a gradient."""
    with torch._C.DisableTorchFunction():
        return any(field(tensor, "requires_grad") for tensor in own_weights(module).values())


def is_training(module: Any) -> bool:
    """Whether it is in train mode."""
    mode = attributes(module).get("training")
    return bool(module.training if mode is None else mode)  # TorchScript keeps it elsewhere


def accelerator_of(model: Any) -> torch.device | None:
    """The device of its first parameter that is not on the host."""
    with torch._C.DisableTorchFunction():
        devices = (field(weight.tensor, "device") for weight in weights_of(modules_of(model, _DEVICE_SEARCH)))
        return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def param_groups(optimizer: Any, depth: int = 3) -> list[dict[str, Any]]:
    """Its own or, if it wraps another optimizer as Accelerate's does, that one's."""
    stored = attributes(optimizer)
    groups = stored.get("param_groups")
    if type(groups) is list:
        return groups
    for value in stored.values() if depth else ():
        if type(value) is list and value and type(value[0]) is dict and "params" in value[0]:
            return value  # a property hands it out
        if is_a(value, torch.optim.Optimizer):
            return param_groups(value, depth - 1)
    return []


def optimized_by(optimizer: Any) -> list[Any]:
    """All of its parameters. This only joins lists, so it costs a small part of what the optimizer's step does."""
    tensors: list[Any] = []
    for group in param_groups(optimizer):
        tensors += group["params"]
    return tensors


def first_and_last(items: list[Item], most: int = Budget.tensors) -> list[Item]:
    """All of them or, if they are more, so many from the two ends."""
    return items if len(items) <= most else items[: most // 2] + items[-(most // 2) :]


def _walk(model: Any, most: int | None, backwards: bool) -> Iterator[tuple[tuple[int, ...], Submodule]]:
    """Parents before their children. Each comes with its place, by which they sort as `named_modules` has them."""
    stack: list[tuple[tuple[int, ...], Submodule]] = [((), Submodule("", model, None))]
    seen = set()
    while stack:
        place, submodule = stack.pop()
        name, module, _ = submodule
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield place, submodule
        table = attributes(module).get("_modules")
        if not table:
            continue
        children = list(islice(reversed(table.items()) if backwards else table.items(), most))
        for index, (key, child) in reversed(list(enumerate(children))):
            position = len(table) - 1 - index if backwards else index
            stack.append(((*place, position), Submodule(f"{name}.{key}" if name else key, child, module)))
