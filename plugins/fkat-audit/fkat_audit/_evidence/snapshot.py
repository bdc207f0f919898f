"""Every trainable parameter at one moment, as plain values."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from fkat_audit._evidence.forward import Call
from fkat_audit._evidence.inventory import Inventory
from fkat_audit._evidence.origins import origins
from fkat_audit._evidence.provenance import Initialisation, initialisation_of
from fkat_core import Frame
from fkat_torch.copies import HALF, Copies, Sample, Samples, version
from fkat_torch.models import Weight, is_training, param_groups
from fkat_torch.objects import attributes
from fkat_torch.tensors import field, shard


@attrs.frozen
class Optimizer:
    """An optimizer, without a reference to it. The `key` is its id."""

    key: int
    name: str
    frame: Frame | None
    """The line that made it."""
    is_set_to_zero: bool = attrs.field(eq=False)
    """It was made with a learning rate of 0, and has no scheduler."""


@attrs.define
class Parameter:
    """A parameter at one moment, with samples of its weights and gradient. The `key` is its id."""

    key: int
    name: str
    size: int
    half_dtype: str | None
    module: int | None
    """The id of the module that owns it."""
    root: int | None
    """The id of that module's outermost ancestor."""
    is_in_layer: bool
    """Its module has no submodules."""
    is_in_container: bool
    in_eval: bool
    optimizer: Optimizer | None
    is_held_twice: bool
    learning_rate: float | None
    version: int
    gradient_stamp: tuple[int, int] | None
    """The gradient's identity and version, if there is one."""
    is_loaded: bool
    initialisation: Initialisation | None
    """Set only for a matrix that is in no optimizer."""
    weights: "Sample | None" = None
    gradient: "Sample | None" = None


@attrs.frozen
class Snapshot:
    """All trainable parameters at one moment of training."""

    step: int
    batch: int
    """The number of batches since training began."""
    parameters: list[Parameter]
    """Those whose weights could be read."""
    calls: list[Call]
    """The calls of modules since the last snapshot."""
    roots: set[int]
    """The ids of the outermost modules, be they frozen or not."""
    is_whole: bool
    """No parameter of the job was left out."""


def take_snapshot(
    inventory: Inventory,
    copies: Copies,
    step: int,
    batch: int,
    calls: list[Call],
    then: Callable[[Snapshot], None],
) -> None:
    """Sample all trainable parameters, and have `then` called with the snapshot once the samples are on the host."""
    optimizers = {id(optimizer): _describe_optimizer(optimizer) for optimizer in inventory.optimizers}
    is_whole = inventory.is_whole
    roots = set(inventory.roots.values())
    parameters = []
    tensors = []
    with torch._C.DisableTorchFunction():
        for weight in inventory.parameters:
            gradient = field(weight.tensor, "grad")
            tensors += [weight.tensor, gradient]
            parameters.append(_describe_parameter(weight, gradient, inventory, optimizers))

    def fill(samples: Samples) -> None:
        for parameter, weights, gradient in zip(parameters, samples[::2], samples[1::2], strict=True):
            parameter.weights = weights
            parameter.gradient = gradient
        readable = [parameter for parameter in parameters if parameter.weights]
        then(Snapshot(step, batch, readable, calls, roots, is_whole))

    copies.read(tensors, fill)


def _describe_parameter(
    weight: Weight,
    gradient: Any,
    inventory: Inventory,
    optimizers: dict[int, Optimizer],
) -> Parameter:
    name, tensor, module = weight
    optimizer, group = inventory.groups.get(id(tensor), (None, {}))
    dtype = field(tensor, "dtype")
    root = inventory.roots.get(id(module))
    return Parameter(
        key=id(tensor),
        name=name,
        size=torch.Tensor.numel(shard(tensor)),
        half_dtype=str(dtype).removeprefix("torch.") if dtype in HALF else None,
        module=None if module is None else id(module),
        root=root,
        is_in_layer=module is not None and not attributes(module).get("_modules"),
        is_in_container=root in inventory.roots_in_containers,
        in_eval=module is not None and not is_training(module),
        optimizer=optimizers.get(id(optimizer)),
        is_held_twice=id(tensor) in inventory.held_twice,
        learning_rate=plain_number(group.get("lr")),
        version=version(tensor),
        is_loaded=origins.loaded.get(module) is not None,
        initialisation=None if optimizer is not None else initialisation_of(module, tensor),
        gradient_stamp=None if gradient is None else (id(gradient), version(gradient)),
    )


def _describe_optimizer(optimizer: Any) -> Optimizer:
    is_scheduled = any("initial_lr" in group for group in param_groups(optimizer))
    first_rate = plain_number(attributes(optimizer).get("defaults", {}).get("lr"))
    origin = origins.optimizers.get(optimizer)
    return Optimizer(
        key=id(optimizer),
        name=type(optimizer).__name__,
        frame=origin.frame if origin else None,
        is_set_to_zero=first_rate == 0 and not is_scheduled,
    )


def plain_number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value.detach()) if value.is_cpu and value.numel() == 1 else None
    return float(value) if isinstance(value, int | float) else None
