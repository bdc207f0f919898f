"""What keeps memory: a census of the containers and tensors that the user's variables lead to.

It runs on the training thread between two batches, runs none of the job's code, and keeps no reference.
"""

import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from fkat_core import Run
from fkat_core.toolkit import reraise_if_from_handler
from fkat_doctor._evidence.growth import MB
from fkat_doctor._evidence.statistics import quantile
from fkat_doctor._evidence.user_code import own_frames, own_modules
from fkat_torch.objects import Member, Path, attributes, container_of, is_a, is_plain, members, reachable
from fkat_torch.variables import globals_of, variables_of

_DEEPEST = 7
_MOST_ATTRIBUTES = 512
_LONGEST_ENTERED = 32  # a longer container is measured by its newest items, and not looked into
_ITEMS_MEASURED, _PARTS_MEASURED = 5, 8  # of a container, and of each of those items
_LONGEST_GRAPH_WALK = 1000  # torch frees the nodes that Python has seen recursively
_CENSUSES_KEPT = 8
_WORTH_A_CENSUS = 6 * MB
_FEWEST_STEPS_BETWEEN = 3
_NOT_ENTERED = (FunctionType, MethodType, set, frozenset, Run)


class Contents(NamedTuple):
    length: int
    """Of a container. For a tensor with a graph, the number of operations since the oldest that it leads to."""
    size: float = 0.0
    on_device: float = 0.0
    keeps_graph: bool = False
    is_shared: bool = False
    """It holds tensors in shared memory, as DataLoader workers send them."""
    is_bounded: bool = False
    is_tensor: bool = False
    has_tensors: bool = False
    has_objects: bool = False
    """Its items are no numbers, strings, arrays or tensors."""


class Census(NamedTuple):
    step: int
    time: float
    passes: int
    """Epochs and validations so far."""
    host_bytes: float
    operations: int
    """Autograd's count so far."""
    found: dict[Path, Contents]


class Holders:
    def __init__(self, run: Run) -> None:
        self.censuses: list[Census] = []
        """Those taken in training, oldest first."""
        self.in_spike: Census | None = None
        """Taken when memory first stood far above the usual. Its `host_bytes` are that excess."""
        self._run = run
        self._first_step = run.step
        self._is_wanted = False

    def request(self) -> None:
        self._is_wanted = True

    def count_if_due(self, host_bytes: float, passes: int, has_grown: float) -> None:
        """Each census comes a third later than the one before, so a long run has few."""
        last = self.censuses[-1] if self.censuses else None
        grown = host_bytes - last.host_bytes if last else has_grown
        due = last.step + max((last.step - self._first_step) // 3, _FEWEST_STEPS_BETWEEN) if last else 0
        if self._run.step >= due and (self._is_wanted or grown > _WORTH_A_CENSUS):
            self.censuses, self._is_wanted = [*self.censuses, self._take(host_bytes, passes)][-_CENSUSES_KEPT:], False

    def count_in_spike(self, excess: float) -> None:
        self.in_spike = self.in_spike or self._take(excess, 0)

    def _take(self, host_bytes: float, passes: int) -> Census:
        operations = torch.autograd._get_sequence_nr() if (torch := sys.modules.get("torch")) else 0
        return Census(self._run.step, time.monotonic(), passes, host_bytes, operations, _count(self._roots()))

    def _roots(self) -> Iterator[tuple[str, object]]:
        frames = list(own_frames(sys._getframe(1)))
        for frame in frames:
            yield from variables_of(frame).items()
        for table in [*(frame.f_globals for frame in frames), *own_modules()]:
            yield from globals_of(table).items()
        for value in (self._run.bridge.model, self._run.bridge.trainer):
            yield type(value).__name__, value


def _count(roots: Iterable[tuple[str, object]]) -> dict[Path, Contents]:
    found: dict[Path, Contents] = {}
    for path, value in reachable((((name,), value) for name, value in roots), _members):
        try:
            contents = None if is_plain(value) else _measure(value)
        except Exception as error:  # such as a tensor with no storage
            reraise_if_from_handler(error)
            continue
        if contents and (contents.length > 1 or contents.keeps_graph):
            found.setdefault(path, contents)
    return found


def _members(path: Path, value: Any) -> list[Member]:
    """Those that can be named, and may hold something."""
    if len(path) >= _DEEPEST or is_a(value, _NOT_ENTERED) or _length(value) > _LONGEST_ENTERED:
        return []
    found = dict(members(value, _MOST_ATTRIBUTES))
    if "_modules" in found and "_parameters" in found:  # a torch.nn.Module, whose parts go by their own names
        del found["_parameters"]
        for table in (found.pop("_buffers", None), found.pop("_modules")):
            found = dict(islice(table.items(), _MOST_ATTRIBUTES) if type(table) is dict else ()) | found
    named = ((name, member) for name, member in found.items() if name not in ("", "[...]"))
    return [(name, member) for name, member in named if not is_plain(member) and not _is_empty(member)]


def _length(value: object) -> int:
    """Of a built-in container, and 0 of anything else."""
    container = container_of(value)
    return 0 if container is None else int(container.__len__(value))


def _is_empty(value: object) -> bool:
    return container_of(value) is not None and not _length(value)


def _measure(value: Any, depth: int = 0, storages: set[int] | None = None) -> Contents | None:
    kind, storages = type(value), set() if storages is None else storages
    if is_plain(value):
        return Contents(1, sys.getsizeof(value))
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _measure_tensor(value, storages, walks_graph=not depth)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return Contents(value.size, value.nbytes)
    if not (container := container_of(value)):
        is_measured = 0 < depth < 3 and not is_a(value, (type, ModuleType, *_NOT_ENTERED))
        return _measure(dict(attributes(value)), depth, storages) if is_measured else None
    length = container.__len__(value)
    order = getattr(container, "__reversed__", container.__iter__)
    newest = reversed(dict.values(value)) if container is dict else order(value)
    items = list(islice(newest, _PARTS_MEASURED if depth else _ITEMS_MEASURED)) if depth < 3 else []
    has_objects = any(type(item).__dictoffset__ and not hasattr(type(item), "shape") for item in items)
    if not (parts := [part for item in items if (part := _measure(item, depth + 1, storages))]):
        return Contents(length, has_objects=has_objects)
    sizes, on_device = ([getattr(part, name) for part in parts] for name in ("size", "on_device"))
    typical = (lambda values: sum(values) / len(values)) if depth else quantile
    return Contents(
        length,
        length * typical(sizes),
        length * typical(on_device),
        any(part.keeps_graph for part in parts),
        any(part.is_shared for part in parts),
        container is deque and deque.maxlen.__get__(value) is not None,
        has_tensors=any(part.is_tensor or part.has_tensors for part in parts),
        has_objects=has_objects,
    )


def _measure_tensor(tensor: Any, storages: set[int], walks_graph: bool) -> Contents:
    with sys.modules["torch"]._C.DisableTorchFunction():
        storage, node = tensor.untyped_storage(), tensor.grad_fn
        size = 0 if storage._cdata in storages else storage.nbytes()  # a view keeps all of it, but only once
        storages.add(storage._cdata)
        length = _graph_span(node) if node is not None and walks_graph else tensor.numel()
        if not tensor.is_cpu:
            return Contents(length, 0, size, node is not None, is_tensor=True)
        return Contents(length, size, 0, node is not None, storage.is_shared(), is_tensor=True)


def _graph_span(node: Any) -> int:
    newest = node._sequence_nr()
    for _ in range(_LONGEST_GRAPH_WALK):
        if not (inputs := [one for one, _ in node.next_functions if one is not None and one.next_functions]):
            break
        node = min(inputs, key=lambda one: one._sequence_nr())
    return int(newest - node._sequence_nr())
