"""Finds what autograd has saved for backward, by reading the graph.

Saved-tensor hooks would see the same tensors. But they break torch.func, switch off the check for in-place
changes, and displace the job's own hooks, such as those that offload. Reading changes nothing.
"""

import bisect
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fkat_core.toolkit import reraise_if_from_handler
from fkat_torch.models import own_weights
from fkat_torch.objects import Member, Path, container_of, is_a, members, reachable, unwrapped

_MAX_MEMBERS = 1024
_MAX_NODES = 15_000  # torch frees the nodes that Python has seen recursively, and a long chain overflows the stack

# torch's own StorageWeakRef has a __del__, in which Python would swallow a signal handler's exception.
_StorageRef = weakref.ref[torch.UntypedStorage]


class _Storage(NamedTuple):
    """A tensor's memory. Its key is weak, and stays distinct even if the address is used again."""

    tensor: torch.Tensor
    key: _StorageRef
    size: int


class _Saved(NamedTuple):
    """The number of the node that saved a storage, and the storage's bytes."""

    node: int
    size: int


def position() -> int:
    """The number that the next autograd node of this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


def has_hooks() -> bool:
    """Whether any saved-tensor hooks are in force."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


class SavedTensors:
    """Keeps track of the storages that autograd's nodes have saved, without keeping any tensor or node alive.

    Each storage belongs to the first node that saved it.
    """

    def __init__(self) -> None:
        self._first_node = position()
        self._visited: set[int] = set()
        self._saved: dict[_StorageRef, _Saved] = {}
        self._weights: set[_StorageRef] = set()
        # The bytes of each view of an input's storage, by the view's offset and length.
        self._inputs: dict[_StorageRef, dict[tuple[int, int], int]] = {}

    def leave_out_weights(self, module: torch.nn.Module) -> None:
        weights = [*own_weights(module).values(), *own_weights(module, "_buffers").values()]
        with torch._C.DisableTorchFunction():
            self._weights.update(storage.key for storage in _storages(weights))

    def note_inputs(self, inputs: Any) -> None:
        """Note how much of its storage each input covers, so that only that counts as saved.

        A batch may be a slice of the whole data set, which would stay in memory without the backward pass too.
        """
        with torch._C.DisableTorchFunction():
            for tensor, key, _ in _storages(_tensors(inputs)):
                if tensor.grad_fn is None and not tensor.is_nested:
                    views = self._inputs.setdefault(key, {})
                    views[int(tensor.storage_offset()), tensor.numel()] = tensor.nbytes

    def read_graph(self, outputs: Any) -> None:
        """Visit the nodes behind these outputs that have not been visited."""
        with torch._C.DisableTorchFunction():
            self._visit([tensor.grad_fn for tensor in _tensors(outputs)])

    def _visit(self, nodes: list[Any]) -> None:
        while nodes:
            node = nodes.pop()
            if node is None:
                continue
            if type(node).__name__ == "AccumulateGrad":
                if isinstance(node.variable, torch.nn.Parameter):
                    self._weights.update(storage.key for storage in _storages([node.variable]))
                continue
            number = node._sequence_nr()
            if number < self._first_node or number in self._visited:
                continue
            if len(self._visited) >= _MAX_NODES:
                raise OverflowError(f"a batch's graph may have {_MAX_NODES:,} nodes")
            self._visited.add(number)
            nodes.extend(following for following, _ in node.next_functions)
            self._note_saved(node, number)

    def _note_saved(self, node: Any, number: int) -> None:
        tensors = _tensors(list(_saved_by(node)))
        for storage in _storages(tensors):
            if not _is_python_number(storage.tensor):
                saved = _Saved(number, storage.size)
                self._saved[storage.key] = min(saved, self._saved.get(storage.key, saved))

    def still_held_from(self) -> int | None:
        """The first node whose saved tensors are alive, after the last whose were freed. None if there is none."""
        activations = self._activations()
        freed = [saved.node for key, saved in activations.items() if key() is None]
        if not freed:
            return None
        last_freed = max(freed)
        later = [saved.node for saved in activations.values() if saved.node > last_freed]
        return min(later, default=None)

    def running_total(self) -> Callable[[int], int]:
        """A function that gives the bytes which were saved before a position."""
        entries = []
        for key, (node, size) in self._activations().items():
            if key in self._inputs:
                size = min(size, sum(self._inputs[key].values()))
            entries.append(_Saved(node, size))
        entries.sort()
        nodes = [entry.node for entry in entries]
        totals = list(itertools.accumulate((entry.size for entry in entries), initial=0))
        return lambda node: totals[bisect.bisect_left(nodes, node)]

    def _activations(self) -> dict[_StorageRef, _Saved]:
        return {key: saved for key, saved in self._saved.items() if key not in self._weights}


def checked_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any] | None = None) -> Any:
    """The user's own saved-tensor hooks, with the check for in-place changes that torch drops under hooks."""

    def checked_pack(tensor: torch.Tensor) -> tuple[Any, "_Version"]:
        return pack(tensor.detach()), _Version(tensor)  # detached, or a graph that never runs would leak

    def checked_unpack(saved: tuple[Any, "_Version"]) -> Any:
        packed, version = saved
        version.check()
        return unpack(packed) if unpack else packed

    return torch.autograd.graph.saved_tensors_hooks(checked_pack, checked_unpack)


class _Version:
    """Remembers a tensor's version, to tell later whether it has been changed in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._expected = tensor._version
        self._dtype = tensor.dtype
        self._alias = tensor.detach()  # it shares the version counter
        is_plain = type(self._alias) is torch.Tensor
        if is_plain and tensor.layout == torch.strided and not tensor.is_nested:
            self._alias.data = tensor.new_empty(0)  # but need not hold memory that the hook has moved

    def check(self) -> None:
        if self._alias._version != self._expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._dtype} tensor is at version {self._alias._version}; expected {self._expected}"
            )


def _saved_by(node: Any) -> Iterator[Any]:
    """What a node has saved, as it is stored. Unpacking would run hooks, and so a checkpoint's recomputation."""
    for name in _slots(node.__class__):
        try:
            slot = getattr(node, name)
        except RuntimeError as error:  # a backward pass has been through it
            reraise_if_from_handler(error)
            continue
        contents = slot if isinstance(slot, tuple | list) else [slot]
        for saved in contents:
            if saved is not None:
                yield saved.data
                yield from _checkpoint_inputs(saved.unpack_hook)


def _checkpoint_inputs(unpack_hook: Any) -> list[Any]:
    """The inputs that a non-reentrant checkpoint has saved. It has no node, so they are found through its hook."""
    is_checkpoints = getattr(unpack_hook, "__module__", None) == "torch.utils.checkpoint"
    if not is_checkpoints or not inspect.isfunction(unpack_hook):
        return []
    cells = dict(zip(unpack_hook.__code__.co_freevars, unpack_hook.__closure__ or (), strict=True))
    if "frame" not in cells:
        return []
    inputs = getattr(cells["frame"].cell_contents, "saved_args", ())
    autograd: Any = torch._C._autograd
    return [saved.data for saved in inputs if isinstance(saved, autograd.SavedTensor)]


@functools.lru_cache(maxsize=1024)
def _slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _is_python_number(tensor: torch.Tensor) -> bool:
    """Whether the tensor looks like a wrapped Python number: `x * 0.5` saves the 0.5 as a tensor."""
    return not tensor.dim() and tensor.is_cpu and tensor.dtype in (torch.float64, torch.int64)


def _tensors(value: Any) -> list[Any]:
    everything = reachable([((), value)], _parts, 4 * _MAX_MEMBERS)
    return [found for _, found in everything if is_a(found, torch.Tensor)]


def _parts(path: Path, value: Any) -> list[Member]:
    """The members of a container, dataclass or distribution, to search for tensors.

    Other objects are not opened, or a tokenizer that passes between modules would be searched at each.
    """
    is_distribution = is_a(value, torch.distributions.Distribution)
    is_dataclass = hasattr(type(value), "__dataclass_fields__")
    if is_distribution or is_dataclass or container_of(unwrapped(value)):
        return members(value, _MAX_MEMBERS)
    return []


def _storages(tensors: list[Any]) -> Iterator[_Storage]:
    for tensor in tensors:
        if hasattr(type(tensor), "__tensor_flatten__"):  # DTensor and its kin wrap this rank's own tensors
            names = tensor.__tensor_flatten__()[0]
            inner = [getattr(tensor, name) for name in names]
            yield from _storages(_tensors(inner))
        elif tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            try:
                storage = tensor.untyped_storage()
            except RuntimeError as error:  # a wrapper of torch.func's
                reraise_if_from_handler(error)
                continue
            yield _Storage(tensor, weakref.ref(storage), storage.nbytes())
