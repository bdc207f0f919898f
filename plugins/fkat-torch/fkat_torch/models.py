"""A model's modules and parameters, and an optimizer's, read without calling any of their methods.

One look at a model covers at most `Budget.tensors` parameters. Of a larger model, the first and the last are taken,
where its embeddings and its head are. If those are frozen, the ones that are trained are taken.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from fkat_core import Budget
from fkat_torch.objects import attributes, is_a
from fkat_torch.tensors import field

Item = TypeVar("Item")

MOST_MODULES = 2 * Budget.tensors  # about half of a model's modules have no parameter
AT_EACH_END = Budget.tensors // 8
"""The parameters taken from each end of a model that is too large. As it is not seen whole, a few will do."""
_DEVICE_SEARCH = 256  # modules
_requires_grad = vars(torch._C.TensorBase)["requires_grad"].__get__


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


def modules_of(model: Any) -> list[Submodule]:
    """A model's modules in the order of `named_modules`, or none if it is no module.

    Of a model that is too large it gives some, each with its ancestors.
    """
    if not is_too_large(model):
        return list(every_module(model))
    ends = _ends(model)
    if any(has_trained_weights(submodule.module) for submodule in ends):
        return ends
    return _trained_part(model) or ends


def every_module(model: Any) -> Iterator[Submodule]:
    """As `modules_of`, with no bound but where the caller stops."""
    return _walk(model) if is_a(model, nn.Module) else iter(())


def is_too_large(model: Any) -> bool:
    """Whether `modules_of` leaves some out."""
    return is_a(model, nn.Module) and _has_too_many_modules(model)


def weights_of(modules: Iterable[Submodule], table: str = "_parameters") -> list[Weight]:
    """The modules' parameters or, from the table `_buffers`, their buffers. A shared one comes once for each owner."""
    weights = []
    for name, module, _ in modules:
        prefix = f"{name}." if name else ""
        for key, tensor in own_weights(module, table).items():
            weights.append(Weight(f"{prefix}{key}", tensor, module))
    return weights


def own_weights(module: Any, table: str = "_parameters") -> dict[str, Any]:
    """The parameters or buffers of this module itself, by name."""
    entries = attributes(module).get(table)
    if not entries:
        return {}
    first = islice(entries.items(), Budget.tensors)
    return {key: tensor for key, tensor in first if tensor is not None}


def part_left_out() -> str:
    """What to tell `run.budget.leave_out` about a model that is too large."""
    return f"a part of the model, as one look covers {Budget.tensors:,} parameters."


def parameters_of(model: Any) -> list[Any]:
    """A model's parameters without their names, as many as one look covers."""
    return [weight.tensor for weight in within_a_look(weights_of(modules_of(model)))]


def within_a_look(weights: list[Weight]) -> list[Weight]:
    """All the weights or, if there are more than `Budget.tensors`, some. Trained ones are then preferred."""
    if len(weights) <= Budget.tensors:
        return weights
    trained_ids = set(map(id, requiring_gradients(weight.tensor for weight in weights)))
    trained = [weight for weight in weights if id(weight.tensor) in trained_ids]
    return first_and_last(trained or weights)


def has_trained_weights(module: Any) -> bool:
    """Whether one of the module's own parameters requires a gradient."""
    return bool(requiring_gradients(own_weights(module).values()))


def requiring_gradients(tensors: Iterable[Any]) -> list[Any]:
    """The tensors that are not frozen. This runs in C, so it costs a small part of what an optimizer's step does."""
    with torch._C.DisableTorchFunction():
        return list(filter(_requires_grad, tensors))


def is_training(module: Any) -> bool:
    """Whether the module is in train mode."""
    mode = attributes(module).get("training")
    return bool(module.training if mode is None else mode)  # TorchScript keeps it elsewhere


def accelerator_of(model: Any) -> torch.device | None:
    """The device of the model's first parameter that is not on the host, or None."""
    if not is_a(model, nn.Module):
        return None
    with torch._C.DisableTorchFunction():
        for submodule in islice(_walk(model, _DEVICE_SEARCH), _DEVICE_SEARCH):
            for tensor in own_weights(submodule.module).values():
                device: torch.device = field(tensor, "device")
                if device.type not in ("cpu", "meta"):
                    return device
    return None


def param_groups(optimizer: Any, depth: int = 3) -> list[dict[str, Any]]:
    """An optimizer's groups or, if it wraps another optimizer as Accelerate's does, that one's."""
    stored = attributes(optimizer)
    groups = stored.get("param_groups")
    if type(groups) is list:
        return groups
    if not depth:
        return []
    for value in stored.values():
        if type(value) is list and value and type(value[0]) is dict and "params" in value[0]:
            return value  # a property hands it out
        if is_a(value, torch.optim.Optimizer):
            return param_groups(value, depth - 1)
    return []


def optimized_by(optimizer: Any) -> list[Any]:
    """All of an optimizer's parameters. This only joins lists, so it costs a small part of what its step does."""
    tensors: list[Any] = []
    for group in param_groups(optimizer):
        tensors += group["params"]
    return tensors


def trained_by(optimizer: Any) -> list[Any]:
    """The optimizer's parameters that are not frozen."""
    return requiring_gradients(optimized_by(optimizer))


def first_and_last(items: list[Item]) -> list[Item]:
    """All of these parameters or, if there are more than `Budget.tensors`, those at the two ends."""
    if len(items) <= Budget.tensors:
        return items
    return items[:AT_EACH_END] + items[-AT_EACH_END:]


def _children(module: Any) -> Any:
    return attributes(module).get("_modules") or {}


def _has_too_many_modules(model: Any) -> bool:
    waiting = [model]
    seen = {id(model)}
    while waiting:
        children = _children(waiting.pop())
        if len(children) > MOST_MODULES:
            return True
        for _, child in children.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)
        if len(seen) > MOST_MODULES:
            return True
    return False


def _ends(model: Any) -> list[Submodule]:
    """The first and the last modules of a model."""
    at_each_end = 2 * AT_EACH_END
    first = islice(_walk(model, at_each_end), at_each_end)
    last = list(islice(_walk(model, at_each_end, backwards=True), at_each_end))
    found = {id(submodule.module): submodule for submodule in first}
    for submodule in _forwards(last):
        found.setdefault(id(submodule.module), submodule)
    return list(found.values())


def _trained_part(model: Any) -> list[Submodule]:
    """The first modules that are trained, with their ancestors."""
    walked: dict[int, Submodule] = {}
    chosen: set[int] = set()
    for submodule in islice(_walk(model, Budget.objects), Budget.objects):
        module = submodule.module
        walked[id(module)] = submodule
        if has_trained_weights(module):
            while module is not None and id(module) not in chosen:
                chosen.add(id(module))
                module = walked[id(module)].parent
        if len(chosen) >= 4 * AT_EACH_END:
            break
    return [submodule for key, submodule in walked.items() if key in chosen]


def _walk(
    model: Any,
    most_children: int | None = None,
    backwards: bool = False,
) -> Iterator[Submodule]:
    """Yield each module once, before its children. With `backwards`, the last child comes first."""
    waiting = [Submodule("", model, None)]
    seen = set()
    while waiting:
        submodule = waiting.pop()
        name, module, _ = submodule
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield submodule
        children = _children(module).items()
        if children:
            chosen = list(islice(reversed(children) if backwards else children, most_children))
            prefix = f"{name}." if name else ""
            for key, child in reversed(chosen):
                waiting.append(Submodule(f"{prefix}{key}", child, module))


def _forwards(walked_backwards: list[Submodule]) -> Iterator[Submodule]:
    """The same modules, in their usual order."""
    children: dict[int, list[Submodule]] = defaultdict(list)
    for submodule in walked_backwards[1:]:
        children[id(submodule.parent)].append(submodule)
    waiting = walked_backwards[:1]
    while waiting:
        submodule = waiting.pop()
        yield submodule
        waiting += children[id(submodule.module)]
