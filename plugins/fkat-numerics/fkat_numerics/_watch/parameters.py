"""Finds the tensors that the job trains, and their names."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fkat_core import Bridge, Budget
from fkat_torch import models
from fkat_torch.backward import is_trained
from fkat_torch.objects import is_a
from fkat_torch.tensors import PLAIN, field, shard
from fkat_torch.variables import globals_of

_WRAPPERS = ("_orig_mod.", "_forward_module.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
_STATISTICS = ("running_mean", "running_var")
_MAX_GROUPS = 4
_MAX_NAMED_MODELS = 16


class Parameters:
    """The tensors that the job trains, by name.

    It holds them only while their optimizer or model lives. Weak references to them would make `swap_tensors` fail.
    """

    def __init__(self, on_release: Callable[[], None]) -> None:
        self.trained: dict[str, Any] = {}
        self.firsts: list[Any] = []
        """The first trained parameter of each optimizer. Its gradient tends to come last in a backward pass."""
        self.are_all = True
        """False if the job trains more than `Budget.tensors` tensors, so that `trained` has only some."""
        self._on_release = on_release
        self._owners: list[weakref.ref[Any]] = []

    def refresh(self, bridge: Bridge) -> bool:
        """Find the trained tensors again, and return whether they have changed."""
        model = bridge.model
        optimizers = [optimizer for optimizer in bridge.optimizers if models.param_groups(optimizer)]
        # Gradients that are in no optimizer are never cleared, so a loss scaler's overflow would stay in them.
        groups = [models.optimized_by(optimizer) for optimizer in optimizers]
        if not groups:  # the job updates them by hand
            of_model = [tensor for _, tensor in _named(model)]
            groups = [of_model, list(_globals(torch.Tensor).values())]
        groups = list(map(models.requiring_gradients, groups))
        candidates: list[Any] = []
        for group in groups:
            candidates += group
        self.are_all = len(candidates) <= Budget.tensors
        covered = models.first_and_last(candidates)
        found = {id(tensor): tensor for tensor in covered if is_trained(tensor)}
        owners = optimizers
        if not owners and is_a(model, nn.Module):
            owners = [model]
        self._owners = [weakref.ref(owner, self.release) for owner in owners]
        if list(found) == list(map(id, self.trained.values())):
            return False
        names = _names(model, found)
        trained = {}
        for number, (key, tensor) in enumerate(found.items(), 1):
            trained[names.get(key, f"parameter {number}")] = tensor
        self.trained = trained
        firsts = [_first_trained(group) for group in groups[:_MAX_GROUPS]]
        self.firsts = [tensor for tensor in firsts if tensor is not None]
        return True

    def release(self, _: object = None) -> None:
        self.trained = {}
        self.firsts = []
        self._owners = []
        self._on_release()

    def frozen(self, bridge: Bridge) -> list[tuple[str, Any]]:
        """The model's frozen weights, without tensor subclasses, which may hold quantized bits that are no floats."""
        named = _named(bridge.model)
        plain = [(name, tensor) for name, tensor in named if type(shard(tensor)) in PLAIN]
        frozen = [(name, tensor) for name, tensor in plain if not field(tensor, "requires_grad")]
        return models.first_and_last(frozen)

    def statistics(self, bridge: Bridge) -> list[tuple[str, Any]]:
        """The running means and variances of norm layers. A forward pass updates them even if the batch is skipped."""
        buffers = _named(bridge.model, "_buffers")
        return [(name, tensor) for name, tensor in buffers if name.endswith(_STATISTICS)]


def _first_trained(group: list[Any]) -> Any:
    return next(filter(is_trained, group[: Budget.tensors]), None)


def _named(model: Any, table: str = "_parameters") -> list[tuple[str, Any]]:
    """The model's parameters or buffers, each once, under its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for name, tensor, _ in models.weights_of(models.modules_of(model), table):
        found.setdefault(id(tensor), (_plain(name), tensor))
    return list(found.values())


def _globals(kind: type) -> dict[str, Any]:
    variables = globals_of(vars(sys.modules["__main__"]))
    return {name: value for name, value in variables.items() if is_a(value, kind)}


def _names(model: Any, wanted: dict[int, Any]) -> dict[int, str]:
    """The tensors' names by their ids. In a script with several models, each begins with its model's variable."""
    own = {id(tensor): name for name, tensor in _named(model)}
    if own.keys() >= wanted.keys():
        return own
    names = {id(tensor): name for name, tensor in _globals(torch.Tensor).items()}
    variables = list(_globals(nn.Module).items())[:_MAX_NAMED_MODELS]
    owners = [(variable, _named(module)) for variable, module in variables]
    owners.sort(key=lambda owner: len(owner[1]))  # so that the outermost has the last word
    for variable, parameters in owners:
        names |= {id(tensor): f"{variable}.{name}" for name, tensor in parameters}
    return own | names


def _plain(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name
