"""Encodes whatever was logged as strictly valid JSON. A value that cannot be encoded spoils no other."""

import json
import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_MAX_DEPTH = 16
_MAX_ELEMENTS = 100_000


def encode(results: Mapping[Any, Any]) -> bytes:
    return json.dumps(_safely(results, ()), indent=1, allow_nan=False).encode() + b"\n"


def _safely(value: Any, within: tuple[int, ...]) -> object:
    """The value in plain form, or a note in its place. `within` has the ids of the containers that hold it."""
    if len(within) > _MAX_DEPTH or id(value) in within:
        return f"<{type(value).__name__} nested too deeply>"
    try:
        return _plain(value, (*within, id(value)))
    except Exception as error:
        return f"<{type(value).__name__} that raised {type(error).__name__}>"


def _plain(value: Any, within: tuple[int, ...]) -> object:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(str(int(value)))  # raises now for one too long to print
    if isinstance(value, numbers.Real | Decimal):
        number = float(value)
        return number if math.isfinite(number) else json.dumps(number)  # "NaN", "Infinity" or "-Infinity"
    if isinstance(value, Mapping):
        return _table(value, within)
    if isinstance(value, list | tuple | set | frozenset):
        return [_safely(item, within) for item in value]
    if hasattr(value, "tolist"):  # tensors and arrays, on any device
        shape = tuple(getattr(value, "shape", ()))
        if math.prod(shape) > _MAX_ELEMENTS:
            return f"<{type(value).__name__} of shape {shape}>"
        return _safely(value.tolist(), within)
    return str(value)


def _table(mapping: Mapping[Any, Any], within: tuple[int, ...]) -> dict[str, object]:
    table: dict[str, object] = {}
    for key, item in mapping.items():
        name = str(key)
        while name in table:  # as with the keys 1 and "1"
            name += "'"
        table[name] = _safely(item, within)
    return table
