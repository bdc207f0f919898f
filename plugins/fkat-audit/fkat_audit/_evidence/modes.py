"""The parts of the model that stay in eval mode through an audit."""

import sys
from collections.abc import Callable
from typing import Any

import attrs
from torch import nn

from fkat_audit._evidence.inventory import Inventory
from fkat_audit._evidence.origins import Origin, origins
from fkat_core import frames_of
from fkat_torch import models
from fkat_torch.copies import Copies, Samples
from fkat_torch.models import Submodule
from fkat_torch.objects import attributes, is_a

# Layers that apply dropout as a function keep its probability under one of these names.
_PROBABILITIES = (
    "dropout",
    "attention_dropout",
    "dropout_p",
    "dropout_prob",
    "drop_prob",
    "drop_rate",
)


@attrs.define
class EvalPart:
    """A module with trainable weights, all of whose submodules are in eval mode, and which lies in no larger one."""

    name: str
    owners: set[int]
    """The ids of the modules in it that have trainable parameters, other than batch norm."""
    dropouts: list[str]
    batch_norms: list[str]
    follows_trained: set[str]
    """The dropout and batch norm layers that act on the output of a trainable layer."""
    origin: Origin | None
    """The call that put it in eval mode."""
    has_no_statistics: bool = False
    """Its batch norm has never seen a batch."""
    is_left_by_evaluation: bool = False


def read_eval_parts(
    inventory: Inventory,
    in_training: set[int],
    copies: Copies,
    then: Callable[[list[EvalPart]], None],
) -> None:
    """Find the parts that stayed in eval mode and have dropout or batch norm, and have `then` called with them.

    `in_training` has the ids of the modules that were in train mode at any time.
    """
    owners = {id(weight.module) for weight in inventory.parameters}
    parts = []
    means = []
    for group in _groups_in_eval(inventory.entries, in_training):
        part = _describe(group, owners)
        if part.owners and (part.dropouts or part.batch_norms):
            part.origin = _eval_call(group[0].module)
            if part.origin is not None:
                part.is_left_by_evaluation = _is_of_an_evaluation(part.origin)
            parts.append(part)
            means.append(_first_running_mean(group))

    def fill(samples: Samples) -> None:
        for part, sample in zip(parts, samples, strict=True):
            part.has_no_statistics = sample is not None and not any(sample)
        then(parts)

    copies.read(means, fill)


def _groups_in_eval(entries: list[Submodule], in_training: set[int]) -> list[list[Submodule]]:
    """Each largest module that is wholly in eval mode, followed by its submodules."""
    is_eval = {id(entry.module): id(entry.module) not in in_training for entry in entries}
    for _, module, parent in reversed(entries):
        if not is_eval[id(module)] and parent is not None:
            is_eval[id(parent)] = False
    groups: dict[int, list[Submodule]] = {}
    tops: dict[int, int] = {}
    for entry in entries:
        if is_eval[id(entry.module)]:
            top = tops.get(id(entry.parent), id(entry.module))
            tops[id(entry.module)] = top
            groups.setdefault(top, []).append(entry)
    return list(groups.values())


def _first_running_mean(group: list[Submodule]) -> Any:
    for entry in group:
        if is_batch_norm(entry.module):
            return models.own_weights(entry.module, "_buffers").get("running_mean")
    return None


def _describe(group: list[Submodule], owners: set[int]) -> EvalPart:
    top = group[0]
    part = EvalPart(
        name=top.name or type(top.module).__name__,
        owners=set(),
        dropouts=[],
        batch_norms=[],
        follows_trained=set(),
        origin=None,
    )
    is_last_layer_trained = False
    for name, module, _ in group:
        if models.own_weights(module):
            is_last_layer_trained = id(module) in owners
        if is_batch_norm(module):
            part.batch_norms.append(name)
        else:
            if id(module) in owners:
                part.owners.add(id(module))
            if not has_dropout(module):
                continue
            part.dropouts.append(name)
        if is_last_layer_trained:
            part.follows_trained.add(name)
    return part


def is_batch_norm(module: Any) -> bool:
    if not is_a(module, nn.modules.batchnorm._BatchNorm):
        return False
    return bool(attributes(module).get("track_running_stats"))


def has_dropout(module: Any) -> bool:
    settings = attributes(module)
    if is_a(module, nn.RNNBase) and settings.get("num_layers") == 1:  # it drops out between layers only
        return False
    names = ("p",) if is_a(module, nn.modules.dropout._DropoutNd) else _PROBABILITIES
    probabilities = map(settings.get, names)
    return any(type(probability) is float and probability > 0 for probability in probabilities)


def _eval_call(module: Any) -> Origin | None:
    """The latest call of `eval()` on this module or on one around it, which has not been undone."""
    calls = []
    for called, origin in origins.evals.items():
        if models.is_training(called):
            continue
        if any(inner.module is module for inner in models.modules_of(called)):
            calls.append(origin)
    return max(calls, key=lambda origin: origin.serial, default=None)


def _is_of_an_evaluation(call: Origin) -> bool:
    """Whether a call of `eval()` was made for forward passes without gradients, and not for the training."""
    if call.is_without_gradients:
        return True
    if not (call.caller_disables_gradients and call.frame):
        return False
    in_progress = {(frame.file, frame.function) for frame in frames_of(sys._getframe())}
    return (call.frame.file, call.frame.function) not in in_progress
