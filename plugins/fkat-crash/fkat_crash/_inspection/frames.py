"""The calls through which an error has passed, and the tensors on the user's line among them."""

import linecache
import re
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch

from fkat_core import Budget, Frame, user_frame
from fkat_torch.batches import form_of
from fkat_torch.objects import attributes, is_a, members
from fkat_torch.tensors import bounded, field, local
from fkat_torch.variables import variables_of

_STEP = r"""\.\w+|\[\d+\]|\[["'][^"']*["']\]"""
_REFERENCE = re.compile(rf"""(?<![\w."'])([A-Za-z_]\w*)((?:{_STEP})*)""")
_ASSIGNED = re.compile(r"^\s*[\w\s,.]+=(?!=)")
_ABOUT_A_RANGE = re.compile(r"index|indices|out of (range|bounds?)|class|device-side assert|between 0 and 1", re.I)
_MOST_NAMED = 6
_MOST_LINES = 20  # of one statement
_MOST_MEMBERS = 256
_MOST_CAUSES = 8


class Call(NamedTuple):
    """One entry of an error's traceback."""

    frame: FrameType
    place: Frame
    instruction: int

    @property
    def variables(self) -> dict[str, Any]:
        return variables_of(self.frame)

    def is_torchs(self, module: str, *functions: str) -> bool:
        return self.frame.f_globals.get("__name__") == module and self.place.function in functions


def causes_of(error: BaseException) -> list[BaseException]:
    """The error, followed by the chain of those that it was raised from or while handling."""
    errors = [error]
    while len(errors) < _MOST_CAUSES:
        cause = errors[-1].__cause__ or errors[-1].__context__
        if cause is None:
            break
        errors.append(cause)
    return errors


def calls_of(error: BaseException) -> list[Call]:
    """The entries of the error's traceback, outermost first."""
    calls = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        place = Frame(code.co_filename, entry.tb_lineno or 0, code.co_name)
        calls.append(Call(entry.tb_frame, place, entry.tb_lasti))
        entry = entry.tb_next
    return calls


def is_about_a_range(message: str) -> bool:
    """Whether the values of a tensor may be at fault, and not only its shape or type."""
    return bool(_ABOUT_A_RANGE.search(message))


def describe(value: Any, with_range: bool) -> str | None:
    """A tensor or an array in words, such as `int64 [8, 60] from 0 to 99`. None for any other value."""
    form = form_of(value)
    if form is None:
        return None
    if not is_a(value, torch.Tensor):
        return f"a NumPy array of {form}"
    if not field(value, "is_cpu"):
        return f"{form} on {field(value, 'device')}"
    tensor = local(value)
    if not with_range or tensor is None or tensor.dtype is torch.bool:
        return str(form)
    try:
        part = bounded(tensor, Budget.bytes)
        low = part.amin().item()
        high = part.amax().item()
    except RuntimeError:  # torch cannot compare this type
        return str(form)
    if low != low:
        return f"{form} with NaN"
    if tensor.is_floating_point():
        return f"{form} from {low:.4g} to {high:.4g}"
    return f"{form} from {low} to {high}"


def tensors_on_the_line(calls: list[Call], with_ranges: bool) -> list[str]:
    """A sentence that describes the tensors named on the user's innermost line. Empty if there are none."""
    own = user_frame([call.place for call in calls])
    call = next((call for call in reversed(calls) if call.place == own), None)
    if call is None:
        return []
    described = {name: describe(value, with_ranges) for name, value in _named_in(call)}
    parts = [f"`{name}` is {text}" for name, text in described.items() if text]
    return [f"At {call.place.location}, {'; '.join(parts[:_MOST_NAMED])}."] if parts else []


def _named_in(call: Call) -> Iterator[tuple[str, Any]]:
    """Each variable of the failing expression, followed through attributes and constant subscripts to a tensor."""
    variables = call.variables
    for match in _REFERENCE.finditer(_expression_of(call)):
        name = match[1]
        value = variables[name] if name in variables else call.frame.f_globals.get(name)
        for step in re.findall(_STEP, match[2]):
            if form_of(value) is not None:
                break
            value = _member(value, step)
            name += step
        yield name, value


def _expression_of(call: Call) -> str:
    """The source of the failing expression, without comments.

    What it assigns to is left out too, as that still has an earlier step's value.
    """
    positions = islice(call.frame.f_code.co_positions(), max(call.instruction, 0) // 2, None)
    first, last, _, _ = next(positions, (None, None, None, None))
    first = first or call.place.line
    numbers = range(first, (last or first) + 1)[:_MOST_LINES]
    lines = [linecache.getline(call.place.file, number).partition("#")[0] for number in numbers]
    if lines and lines[0].lstrip().startswith("for "):
        return lines[0].partition(" in ")[2]
    return _ASSIGNED.sub("", " ".join(lines))


def _member(value: Any, step: str) -> Any:
    if step.startswith("["):
        return dict(members(value, _MOST_MEMBERS)).get(step.replace("'", '"'))
    stored = attributes(value)
    name = step.removeprefix(".")
    tables = [stored.get(table) for table in ("_parameters", "_buffers", "_modules")]
    modules_tables = [table for table in tables if is_a(table, dict)]
    for table in (stored, *modules_tables):
        if table is not None and name in table:
            return table[name]
    return dict(members(value, _MOST_MEMBERS)).get(name)
