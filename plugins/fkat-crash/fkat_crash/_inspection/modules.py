"""The module that raised, what it was given, and which of those values it cannot take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fkat_core import Budget
from fkat_crash._inspection.frames import Call, describe
from fkat_torch import models
from fkat_torch.batches import form_of
from fkat_torch.loading import Fetch
from fkat_torch.objects import is_a
from fkat_torch.oddities import rows_where
from fkat_torch.tensors import footprint, local

_FUNCTIONAL = "torch.nn.functional"
_MOST_ARGUMENTS = 4


def clues_from_modules(
    calls: Sequence[Call],
    model: Any,
    fetch: Fetch | None,
    with_ranges: bool,
) -> list[str]:
    module_calls = _module_calls(calls)
    module = None
    name = None
    clues = []
    if module_calls:
        module = module_calls[-1]["self"]
        name = _name_of(module, [model, module_calls[0]["self"]])
        clues.append(_what_it_was_given(name, module_calls[-1], with_ranges))
    for call in calls:
        if call.is_torchs(_FUNCTIONAL, "embedding", "embedding_bag"):
            is_its_table = module is not None and _weight_of(module) is call.variables.get("weight")
            return _beyond_the_table(call.variables, name if is_its_table else None, fetch) + clues
        if call.is_torchs(_FUNCTIONAL, "cross_entropy", "nll_loss"):
            beyond = _beyond_the_classes(call.variables, fetch)
            return beyond + (clues or _of_a_function(call, with_ranges))
    functions = [call for call in calls if call.frame.f_globals.get("__name__") == _FUNCTIONAL]
    if functions and not module_calls:
        return _of_a_function(functions[0], with_ranges)
    return clues


def _module_calls(calls: Sequence[Call]) -> list[dict[str, Any]]:
    """The variables of each call of a module, outermost first."""
    entries = [call for call in calls if call.is_torchs("torch.nn.modules.module", "_call_impl")]
    variables = [call.variables for call in entries]
    return [values for values in variables if is_a(values.get("self"), torch.nn.Module)]


def _name_of(module: Any, roots: Sequence[Any]) -> str:
    for root in roots:
        for submodule in models.modules_of(root):
            if submodule.module is module and submodule.name:
                return f"The module `{submodule.name}` ({type(module).__name__})"
    return f"The module {type(module).__name__}"


def _weight_of(module: Any) -> Any:
    return models.own_weights(module).get("weight")


def _what_it_was_given(name: str, call: dict[str, Any], with_ranges: bool) -> str:
    arguments = [("", value) for value in call.get("args", ())]
    arguments += [(f"{key}=", value) for key, value in call.get("kwargs", {}).items()]
    described = [(prefix, describe(value, with_ranges)) for prefix, value in arguments]
    given = [prefix + text for prefix, text in described if text]
    weight = describe(_weight_of(call["self"]), with_range=False)
    sentence = f"{name} raised it"
    if given:
        sentence += f", when given {' and '.join(given[:_MOST_ARGUMENTS])}"
    return f"{sentence}. Its weight is {weight}." if weight else f"{sentence}."


def _of_a_function(call: Call, with_ranges: bool) -> list[str]:
    """A sentence on the tensors that a torch function was given, as the user's line may have no name for them."""
    variables = call.variables
    names = call.frame.f_code.co_varnames[: call.frame.f_code.co_argcount]
    described = {name: describe(variables.get(name), with_ranges) for name in names}
    given = [f"{name}={text}" for name, text in described.items() if text]
    if not given:
        return []
    return [f"{call.place.function}() was given {' and '.join(given[:_MOST_ARGUMENTS])}."]


def _beyond_the_table(
    variables: dict[str, Any],
    name: str | None,
    fetch: Fetch | None,
) -> list[str]:
    table = form_of(variables.get("weight"))
    indices = _integers(variables.get("input"))
    if table is None or not table.shape or indices is None:
        return []
    worst = _outside(indices, table.shape[0], None, fetch)
    if not worst:
        return []
    return [f"{name or 'The embedding'} has {table.shape[0]:,} rows, and got the index {worst}."]


def _beyond_the_classes(variables: dict[str, Any], fetch: Fetch | None) -> list[str]:
    scores = form_of(variables.get("input"))
    targets = _integers(variables.get("target"))
    if scores is None or targets is None or len(scores.shape) < 2:
        return []
    # With other shapes, the classes are not where torch looks for them.
    if tuple(targets.shape) != (scores.shape[0], *scores.shape[2:]):
        return []
    classes = scores.shape[1]
    ignored = variables.get("ignore_index")
    worst = _outside(targets, classes, ignored if type(ignored) is int else None, fetch)
    if not worst:
        return []
    return [f"The loss has {classes:,} classes, 0 to {classes - 1}, and got the target {worst}."]


def _integers(value: Any) -> Tensor | None:
    tensor = local(value) if is_a(value, Tensor) else None
    if tensor is None or not tensor.is_cpu or tensor.dtype not in (torch.int64, torch.int32):
        return None
    return tensor if footprint(tensor) <= 8 * Budget.bytes else None


def _outside(values: Tensor, size: int, ignored: int | None, fetch: Fetch | None) -> str | None:
    """The value that lies furthest outside 0 to `size`, with the samples that have such values."""
    is_outside = (values < 0) | (values >= size)
    if ignored is not None:
        is_outside &= values != ignored
    wrong = values[is_outside]
    if not len(wrong):
        return None
    worst = int(wrong.amax()) if int(wrong.amax()) >= size else int(wrong.amin())
    samples = fetch.name_rows(rows_where(is_outside)) if fetch else None
    return f"{worst}, from {samples}" if samples else str(worst)
