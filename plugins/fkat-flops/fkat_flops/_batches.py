"""The samples and tokens in a batch, from shapes alone. It runs on every batch, and never waits for a device."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fkat_core.toolkit import reraise_if_from_handler

Size = tuple[int, int]
"""Samples, and tokens with padding. Either is 0 if it is not known."""

_UNKNOWN = (0, 0)
_TOKEN_KEYS = ("input_ids", "tokens", "input_tokens", "token_ids")
_MAX_DEPTH = 4
_MAX_FIELDS = 16


def size_of(batch: Any, depth: int = 0) -> Size:
    try:
        reader = _READERS.get(type(batch)) or _choose_reader(batch)
        if reader is _sequence and _READERS.get(type(batch[0])) is _array and (size := _array(batch[0], depth))[0]:
            return size  # inputs and targets, as most batches are
        return reader(batch, depth)
    except Exception as error:  # a batch can be anything at all
        reraise_if_from_handler(error)
        return _UNKNOWN


def _array(array: Any, depth: int) -> Size:
    try:
        shape = array.shape
    except RuntimeError as error:  # a nested tensor
        reraise_if_from_handler(error)
        return array.size(0), array.numel() if array.dim() == 2 and _holds_ids(array.dtype) else 0
    if len(shape) == 2 and _holds_ids(array.dtype):
        return shape[0], array.numel() if getattr(array, "is_nested", False) else shape[0] * shape[1]
    return shape[0] if shape else 0, 0


def _mapping(mapping: Any, depth: int) -> Size:
    for key in _TOKEN_KEYS:
        if key in mapping:
            ids = mapping[key]
            if isinstance(ids, list) and ids and isinstance(ids[0], list):
                return len(ids), sum(map(len, ids))
            if shape := getattr(ids, "shape", None):
                if len(shape) == 2 and type(shape[1]) is int:
                    return shape[0], shape[0] * shape[1]
                return shape[0] if len(shape) > 1 else 1, ids.numel() if hasattr(ids, "numel") else ids.size
    # Under any other name, a table of integers is more likely labels or categories than text.
    return _first_known(mapping.values(), depth)[0], 0


def _sequence(items: Any, depth: int) -> Size:
    first = items[0]
    if isinstance(first, str | bytes):
        return len(items), 0
    if _is_detection_batch(items):
        return len(first), 0
    return _first_known(items, depth)


def _is_detection_batch(items: Any) -> bool:
    """Images of different sizes cannot be stacked, so they come as a list, beside a list of targets."""
    if len(items) != 2 or not all(isinstance(part, list | tuple) and part for part in items):
        return False
    return len(items[0]) == len(items[1]) and isinstance(items[1][0], Mapping)


def _first_known(fields: Iterable[Any], depth: int) -> Size:
    if depth < _MAX_DEPTH:
        for field in itertools.islice(fields, _MAX_FIELDS):
            if (size := size_of(field, depth + 1))[0]:
                return size
    return _UNKNOWN


@functools.cache
def _holds_ids(dtype: Any) -> bool:
    return str(dtype).endswith(("int64", "int32", "uint16"))


def _choose_reader(batch: Any) -> Callable[[Any, int], Size]:
    kind = type(batch)
    reader: Callable[[Any, int], Size]
    if kind.__name__ == "PackedSequence":
        reader = _packed
    elif hasattr(kind, "num_graphs"):
        reader = _graphs
    elif isinstance(getattr(batch, "data", None), dict) and isinstance(batch, Mapping):
        reader = _wrapped_mapping
    elif isinstance(batch, Mapping):
        reader = _mapping
    elif hasattr(kind, "shape"):
        reader = _array
    elif isinstance(batch, list | tuple):
        reader = _sequence
    else:
        reader = _record if hasattr(batch, "__dict__") or hasattr(kind, "__slots__") else _nothing
    if len(_READERS) < 256:  # a job may make a class for each batch
        _READERS[kind] = reader
    return reader


def _packed(sequences: Any, depth: int) -> Size:
    return int(sequences.batch_sizes[0]), len(sequences.data)  # batch_sizes is always on the host


def _graphs(graphs: Any, depth: int) -> Size:
    return int(graphs.num_graphs), 0


def _wrapped_mapping(wrapper: Any, depth: int) -> Size:
    """Hugging Face's BatchEncoding is a UserDict, whose own look-ups are slow."""
    return _mapping(wrapper.data, depth)


def _record(record: Any, depth: int) -> Size:
    fields = getattr(record, "__dict__", None) or {name: getattr(record, name, None) for name in record.__slots__}
    return _mapping(fields, depth)


def _nothing(batch: Any, depth: int) -> Size:
    return _UNKNOWN


_READERS: dict[type, Callable[[Any, int], Size]] = {}
