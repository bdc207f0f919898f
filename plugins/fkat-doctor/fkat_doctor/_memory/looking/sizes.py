"""Estimates how much memory a value holds, without running any of the job's code."""

import functools
import gc
import statistics
import sys
from collections import deque
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from fkat_core import Driver, Run
from fkat_core.toolkit import reraise_if_from_handler
from fkat_torch.objects import attributes, container_of, is_a, is_plain

LRU_CACHE = type(functools.lru_cache(int))
NOT_ENTERED = (FunctionType, MethodType, set, frozenset, Run, Driver)

_ITEMS_MEASURED = 5  # the newest of a container
_PARTS_MEASURED = 8  # of each of those items
_DEEPEST_PART = 3
_LONGEST_GRAPH_WALK = 1000  # torch frees the nodes that Python has seen recursively


class Contents(NamedTuple):
    """How much a container, a tensor or an array holds."""

    length: int
    """The number of items. For a tensor with a graph, the number of operations since the oldest that it leads to."""
    host_bytes: float = 0.0
    device_bytes: float = 0.0
    traits: frozenset[str] = frozenset()
    """The same words as in `Keeper.traits`."""


def bytes_in(value: Any, storages: set[int]) -> tuple[float, float]:
    """The bytes of a tensor, an array or a container, on the host and on a device."""
    contents = None
    try:
        if type(value) is getattr(sys.modules.get("torch.nn"), "Parameter", None):
            with sys.modules["torch"]._C.DisableTorchFunction():
                value = [value.data, value.grad] if value.grad is not None else value.data
        if container_of(value) or not attributes(value):
            contents = measure(value, 1, storages)
    except Exception as error:  # such as a tensor with no storage
        reraise_if_from_handler(error)
    if contents is None:
        return 0.0, 0.0
    return contents.host_bytes, contents.device_bytes


def measure(value: Any, depth: int, storages: set[int]) -> Contents | None:
    """Estimate what a value holds. Returns None for a kind of value that is not measured.

    `depth` is 0 for a variable's own value, and one more within each container. `storages` has the tensors' storages
    that have been counted, and gains those that are counted now.
    """
    if is_plain(value):
        return Contents(1, sys.getsizeof(value))
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        return _measure_tensor(value, storages, walks_graph=not depth)
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        traits = [] if depth else ["tensor"]
        return Contents(value.size, value.nbytes, traits=frozenset(traits))
    if container_of(value):
        return _measure_container(value, depth, storages)
    if type(value) is LRU_CACHE and not depth:
        return _measure_lru_cache(value, storages)
    if 0 < depth < _DEEPEST_PART and not is_a(value, (type, ModuleType, *NOT_ENTERED)):
        return _measure_container(dict(attributes(value)), depth, storages)
    return None


def _measure_container(value: Any, depth: int, storages: set[int]) -> Contents:
    container = container_of(value)
    length = container.__len__(value)
    if depth >= _DEEPEST_PART:
        return Contents(length)

    items = _newest_items(value, container, _PARTS_MEASURED if depth else _ITEMS_MEASURED)
    measured = [measure(item, depth + 1, storages) for item in items]
    parts = [part for part in measured if part] or [Contents(0)]

    traits = _traits_of_holder(parts)
    if any(type(item).__dictoffset__ and not hasattr(type(item), "shape") for item in items):
        traits.add("objects")
    if container is deque and deque.maxlen.__get__(value) is not None:
        traits.add("bounded")

    # A container's items are alike, where the parts of one item are not.
    typical = statistics.fmean if depth else statistics.median_low
    host_bytes = length * typical([part.host_bytes for part in parts])
    device_bytes = length * typical([part.device_bytes for part in parts])
    return Contents(length, host_bytes, device_bytes, frozenset(traits))


def _newest_items(value: Any, container: Any, count: int) -> list[Any]:
    """The last `count` items, read with the built-in `container`'s methods, as a subclass's are the job's code."""
    if container is dict:
        newest_first = reversed(dict.values(value))
    else:
        backwards = getattr(container, "__reversed__", container.__iter__)
        newest_first = backwards(value)
    return list(islice(newest_first, count))


def _traits_of_holder(parts: list[Contents]) -> set[str]:
    traits: set[str] = set()
    for part in parts:
        traits |= part.traits
    traits.discard("bounded")
    if "tensor" in traits:
        traits.remove("tensor")
        traits.add("tensors")
    return traits


def _measure_lru_cache(cache: Any, storages: set[int]) -> Contents | None:
    """Estimate what a bounded `lru_cache` holds. None if it is unbounded or nearly empty.

    Its items are kept in C. The garbage collector lists their keys and results first, with one type between them.
    """
    state = cache.cache_info()
    length = state.currsize
    if state.maxsize is None or length < _ITEMS_MEASURED:
        return None
    referents = gc.get_referents(cache)[:_ITEMS_MEASURED]
    parts = [measure(referent, 1, storages) or Contents(0) for referent in referents]
    host_bytes = length * max(part.host_bytes for part in parts)
    device_bytes = length * max(part.device_bytes for part in parts)
    return Contents(length, host_bytes, device_bytes, frozenset(["bounded"]))


def _measure_tensor(tensor: Any, storages: set[int], walks_graph: bool) -> Contents:
    with sys.modules["torch"]._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        # A view keeps all of its storage, but that counts only once.
        size = 0 if storage._cdata in storages else storage.nbytes()
        storages.add(storage._cdata)
        length = tensor.numel()
        traits = {"tensor"}
        if tensor.grad_fn is not None:
            traits.add("graphs")
            if walks_graph:
                length = _graph_span(tensor.grad_fn)
        if not tensor.is_cpu:
            return Contents(length, 0, size, frozenset(traits))
        if storage.is_shared():
            traits.add("shared")
        return Contents(length, size, 0, frozenset(traits))


def _graph_span(node: Any) -> int:
    """How many operations ago the oldest node that this one leads to was made."""
    newest = node._sequence_nr()
    for _ in range(_LONGEST_GRAPH_WALK):
        sources = [source for source, _ in node.next_functions if source is not None]
        operations = [source for source in sources if source.next_functions]
        if not operations:
            break
        node = min(operations, key=lambda source: source._sequence_nr())
    return int(newest - node._sequence_nr())
