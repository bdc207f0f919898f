"""What a batch holds, found without running any of its code."""

import sys
import types
from typing import Any

import torch

from fkat_torch.objects import Member, Path, expression, is_a, is_plain, members, reachable
from fkat_torch.shapes import Form
from fkat_torch.tensors import field

_MOST_VALUES = 512
_MOST_MEMBERS = 64  # of one container
_NOT_ENTERED = (
    torch.Tensor,
    torch.nn.Module,
    torch.utils.data.Dataset,
    types.FunctionType,
    types.MethodType,
)


def contents(batch: Any) -> list[tuple[str, Any]]:
    """A batch's tensors, NumPy arrays, strings and numbers, each with an expression such as `batch["x"]`.

    The outermost come first. An array of a subclass comes as a plain view.
    """
    found = []
    for path, value in reachable([(("batch",), batch)], _parts, _MOST_VALUES):
        if is_array(value):
            found.append((expression(path), plain_array(value)))
        elif is_a(value, torch.Tensor) or (is_plain(value) and is_a(value, (str, int, float))):
            found.append((expression(path), value))
    return found


def form_of(value: Any) -> Form | None:
    """The shape and type of a tensor or an array, and None for all else. Call it inside `unobserved()`."""
    if is_array(value):
        array = plain_array(value)
        return Form(array.shape, str(array.dtype))
    if not is_a(value, torch.Tensor) or field(value, "is_nested"):
        return None
    try:
        shape = tuple(field(value, "shape"))
    except RuntimeError:  # a lazy module's weight has none yet
        return None
    return Form(shape, str(field(value, "dtype")).removeprefix("torch."))


def is_array(value: object) -> bool:
    """Whether the value is a NumPy array."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, numpy.ndarray)


def plain_array(array: Any) -> Any:
    """A view of the class `ndarray` itself, whose attributes run no code of the job's."""
    ndarray = sys.modules["numpy"].ndarray
    return array if type(array) is ndarray else ndarray.view(array, type=ndarray)


def _parts(path: Path, value: Any) -> list[Member]:
    is_an_end = is_a(value, _NOT_ENTERED) or is_array(value)
    return [] if is_an_end else members(value, _MOST_MEMBERS)
