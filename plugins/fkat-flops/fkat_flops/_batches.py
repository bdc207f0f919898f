"""The samples and tokens in a batch, from shapes alone. It runs on every batch, and never waits for a device."""

import functools
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from fkat_core.toolkit import reraise_if_from_handler
from fkat_torch.batches import is_array, plain_array
from fkat_torch.objects import attributes, container_of, is_a, is_plain, members, unwrapped
from fkat_torch.tensors import field

Size = tuple[int, int]
"""Samples, and tokens with padding. Either is 0 if it is not known."""

_UNKNOWN = (0, 0)
_TOKEN_KEYS = ("input_ids", "tokens", "input_tokens", "token_ids")
# Each key as a subscript, and then as an attribute.
_TOKEN_FIELDS = list(chain.from_iterable((f'["{key}"]', key) for key in _TOKEN_KEYS))
_MAX_DEPTH = 4
_MAX_FIELDS = 16
_MAX_KEYS = 64


def size_of(batch: Any) -> Size:
    try:
        with torch._C.DisableTorchFunction():
            return _size(batch, 0)
    except Exception as error:  # a batch can be anything at all
        reraise_if_from_handler(error)
        return _UNKNOWN


def _size(value: Any, depth: int) -> Size:
    if type(value) in (list, tuple) and value:
        first = value[0]
        if type(first) is torch.Tensor and first.dim():  # inputs and targets, as most batches are
            return _array(first)
    if is_plain(value):
        return _UNKNOWN
    if is_a(value, torch.Tensor) or is_array(value):
        return _array(value)
    if type(value) is PackedSequence:
        return int(value.batch_sizes[0]), len(value.data)  # batch_sizes is always on the host
    value = unwrapped(value)
    container = container_of(value)
    if container in (list, tuple) and not hasattr(type(value), "_fields"):
        first_items = list(islice(container.__iter__(value), _MAX_FIELDS))
        return _sequence(first_items, container.__len__(value), depth)
    stored = attributes(value)
    graph_store = stored.get("_store", stored.get("_global_store"))  # of a batch of PyTorch Geometric
    graphs = attributes(graph_store).get("_num_graphs")
    if type(graphs) is int:
        return graphs, 0
    return _record(dict(members(value, _MAX_KEYS)), is_ordered=container is tuple, depth=depth)


def _array(array: Any) -> Size:
    shape, count, dtype = _layout(array)
    samples = shape[0] if shape else 0
    tokens = count if len(shape) == 2 and _holds_ids(dtype) else 0
    return samples, tokens


def _layout(array: Any) -> tuple[tuple[int, ...], int, object]:
    """An array's shape, number of elements and element type. A nested tensor's ragged dimensions read as 0."""
    if type(array) is torch.Tensor and not array.is_nested:
        return array.shape, array.numel(), array.dtype
    if not is_a(array, torch.Tensor):
        array = plain_array(array)
        return array.shape, array.size, array.dtype
    if field(array, "is_nested"):
        ragged = (0,) * (array.dim() - 1)
        shape = (array.size(0), *ragged)
    else:
        shape = field(array, "shape")
    return shape, torch.Tensor.numel(array), field(array, "dtype")


def _record(fields: dict[str, Any], is_ordered: bool, depth: int) -> Size:
    """The size of a batch whose fields have names, as a mapping's or a dataclass's do."""
    ids = next((fields[name] for name in _TOKEN_FIELDS if name in fields), None)
    if type(ids) is list and ids and all(type(row) is list for row in ids):
        return len(ids), sum(map(len, ids))
    if is_a(ids, torch.Tensor) or is_array(ids):
        shape, count, _ = _layout(ids)
        if shape:
            samples = shape[0] if len(shape) > 1 else 1
            return samples, count
    samples, tokens = _first_known(fields.values(), depth)
    if not is_ordered:  # under any other name, a table of integers is more likely labels or categories than text
        tokens = 0
    return samples, tokens


def _sequence(first_items: list[Any], length: int, depth: int) -> Size:
    if first_items and type(first_items[0]) in (str, bytes):
        return length, 0
    if all(map(is_plain, first_items)):
        return _UNKNOWN
    if length == 2 and _is_detection_batch(*first_items):
        return len(first_items[0]), 0
    return _first_known(first_items, depth)


def _is_detection_batch(images: Any, targets: Any) -> bool:
    """Whether these are a list of images and a list of their targets, as when images differ too much to be stacked."""
    are_lists = type(images) in (list, tuple) and type(targets) in (list, tuple)
    return are_lists and len(images) == len(targets) > 0 and is_a(targets[0], Mapping)


def _first_known(fields: Iterable[Any], depth: int) -> Size:
    if depth >= _MAX_DEPTH:
        return _UNKNOWN
    for value in islice(fields, _MAX_FIELDS):
        size = _size(value, depth + 1)
        samples, _ = size
        if samples:
            return size
    return _UNKNOWN


@functools.cache
def _holds_ids(dtype: Any) -> bool:
    return str(dtype).endswith(("int64", "int32", "uint16"))
