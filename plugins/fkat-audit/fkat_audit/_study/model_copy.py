"""Recognises a second instance of the model that is being trained, such as one that a checkpoint is tested in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fkat_audit._evidence.modes import has_dropout, is_batch_norm
from fkat_torch.models import Submodule, modules_of
from fkat_torch.objects import ByIdentity


class ModelCopy(NamedTuple):
    """The layers by which an evaluation of the copy is noticed and judged."""

    first_layer: Any
    mode_layers: ByIdentity[str]
    """Its dropout and batch norm layers, with their names."""


def as_copy(model: Any, trained_modules: Iterable[Any], first_layer: Any) -> ModelCopy | None:
    """Return the layers to watch if `model` is a copy of the trained one, and otherwise None.

    A copy is built like one of the `trained_modules` that has the `first_layer`, and has dropout or batch norm.
    """
    alike = [module for module in trained_modules if type(module) is type(model)]
    if not alike or any(module is model for module in alike):
        return None
    parts = modules_of(model)
    mode_layers: ByIdentity[str] = ByIdentity()
    for name, module, _ in parts:
        if has_dropout(module) or is_batch_norm(module):
            mode_layers.set(module, name)
    if not mode_layers.items():
        return None
    for original in map(modules_of, alike):
        if _build(original) != _build(parts):
            continue
        for own, copied in zip(original, parts, strict=True):
            if own.module is first_layer and copied.module is not first_layer:
                return ModelCopy(copied.module, mode_layers)
    return None


def _build(parts: list[Submodule]) -> list[tuple[str, type]]:
    return [(name, type(module)) for name, module, _ in parts]
