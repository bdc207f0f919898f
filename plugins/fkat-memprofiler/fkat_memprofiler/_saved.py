"""Finds what autograd has saved for backward, by reading the graph.

Saved-tensor hooks would see the same tensors. But they break torch.func, switch off the check for in-place
changes, and displace the job's own hooks, such as those that offload. Reading changes nothing.
"""

import bisect
import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fkat_core.toolkit import reraise_if_from_handler
from fkat_torch.models import own_weights
from fkat_torch.objects import Member, Path, container_of, is_a, members, reachable, unwrapped

_MAX_MEMBERS = 1024
_MAX_NODES = 15_000  # torch frees the nodes that Python has seen recursively, and a long chain overflows the stack

# torch's own StorageWeakRef has a __del__, in which Python would swallow a signal handler's exception.
_StorageRef = weakref.ref[torch.UntypedStorage]


def position() -> int:
    """The number that the next autograd node of this thread will get."""
    return int(torch._C._autograd._get_sequence_nr())


class SavedTensors:
    """Each storage belongs to the first node that saved it. No tensor and no node is kept alive."""

    def __init__(self) -> None:
        self._first_node = position()
        self._visited: set[int] = set()
        self._saved: dict[_StorageRef, tuple[int, int]] = {}  # the node, and the bytes
        self._weights: set[_StorageRef] = set()
        self._inputs: dict[_StorageRef, dict[tuple[int, int], int]] = {}

    def leave_out_weights(self, module: torch.nn.Module) -> None:
        weights = [*own_weights(module).values(), *own_weights(module, "_buffers").values()]
        with torch._C.DisableTorchFunction():
            self._weights.update(key for _, key, _ in _storages(weights))

    def note_inputs(self, inputs: Any) -> None:
        """A batch may be a slice of the whole data set, which backward is not the one to keep alive."""
        with torch._C.DisableTorchFunction():
            for tensor, key, _ in _storages(_tensors(inputs)):
                if tensor.grad_fn is None and not tensor.is_nested:
                    self._inputs.setdefault(key, {})[int(tensor.storage_offset()), tensor.numel()] = tensor.nbytes

    def read_graph(self, outputs: Any) -> None:
        """Visit the nodes behind these outputs that have not been visited."""
        with torch._C.DisableTorchFunction():
            self._visit([tensor.grad_fn for tensor in _tensors(outputs)])

    def _visit(self, nodes: list[Any]) -> None:
        while nodes:
            if (node := nodes.pop()) is None:
                continue
            if type(node).__name__ == "AccumulateGrad":
                if isinstance(node.variable, torch.nn.Parameter):
                    self._weights.update(key for _, key, _ in _storages([node.variable]))
                continue
            number = node._sequence_nr()
            if number < self._first_node or number in self._visited:
                continue
            if len(self._visited) >= _MAX_NODES:
                raise OverflowError(f"a batch's graph may have {_MAX_NODES:,} nodes")
            self._visited.add(number)
            nodes.extend(following for following, _ in node.next_functions)
            for tensor, key, size in _storages(_tensors(list(_saved_by(node)))):
                if not _is_python_number(tensor):
                    self._saved[key] = min((number, size), self._saved.get(key, (number, size)))

    def still_held_from(self) -> int | None:
        """If a backward pass has freed the earlier nodes' tensors, the first of the later nodes that hold theirs."""
        saved = [(number, key() is None) for key, (number, _) in self._saved.items() if key not in self._weights]
        last_freed = max((number for number, is_freed in saved if is_freed), default=math.inf)
        return min((number for number, _ in saved if number > last_freed), default=None)

    def running_total(self) -> Callable[[int], int]:
        """The bytes saved before a position."""
        entries = sorted(
            (number, min(size, sum(self._inputs[key].values())) if key in self._inputs else size)
            for key, (number, size) in self._saved.items()
            if key not in self._weights
        )
        totals = [0, *itertools.accumulate(size for _, size in entries)]
        return lambda at: totals[bisect.bisect_left(entries, (at, 0))]


def checked_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any] | None = None) -> Any:
    """The user's own saved-tensor hooks, with the check for in-place changes that torch drops under hooks."""

    def checked_pack(tensor: torch.Tensor) -> tuple[Any, "_Version"]:
        return pack(tensor.detach()), _Version(tensor)  # detached, or a graph that never runs would leak

    def checked_unpack(saved: tuple[Any, "_Version"]) -> Any:
        saved[1].check()
        return unpack(saved[0]) if unpack else saved[0]

    return torch.autograd.graph.saved_tensors_hooks(checked_pack, checked_unpack)


class _Version:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._expected, self._dtype = tensor._version, tensor.dtype
        self._witness = tensor.detach()  # it shares the version counter
        if type(self._witness) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            self._witness.data = tensor.new_empty(0)  # but need not hold memory that the hook has moved

    def check(self) -> None:
        if self._witness._version != self._expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._dtype} tensor is at version {self._witness._version}; expected {self._expected}"
            )


def _saved_by(node: Any) -> Iterator[Any]:
    """As it is stored. Unpacking would run hooks, and with them a checkpoint's recomputation."""
    for name in _slots(node.__class__):
        try:
            slot = getattr(node, name)
        except RuntimeError as error:  # a backward pass has been through it
            reraise_if_from_handler(error)
            continue
        for saved in slot if isinstance(slot, tuple | list) else [slot]:
            if saved is not None:
                yield saved.data
                yield from _checkpoint_inputs(saved.unpack_hook)


def _checkpoint_inputs(unpack_hook: Any) -> list[Any]:
    """A checkpoint that is not reentrant has no node. Its inputs hang on the hook that stands in for the rest."""
    if getattr(unpack_hook, "__module__", None) != "torch.utils.checkpoint" or not inspect.isfunction(unpack_hook):
        return []
    cells = dict(zip(unpack_hook.__code__.co_freevars, unpack_hook.__closure__ or (), strict=True))
    inputs = getattr(cells["frame"].cell_contents, "saved_args", ()) if "frame" in cells else ()
    return [saved.data for saved in inputs if isinstance(saved, torch._C._autograd.SavedTensor)]  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _is_python_number(tensor: torch.Tensor) -> bool:
    """`x * 0.5` saves the 0.5 as a tensor."""
    return not tensor.dim() and tensor.is_cpu and tensor.dtype in (torch.float64, torch.int64)


def _tensors(value: Any) -> list[Any]:
    return [found for _, found in reachable([((), value)], _parts, 4 * _MAX_MEMBERS) if is_a(found, torch.Tensor)]


def _parts(path: Path, value: Any) -> list[Member]:
    """Any other object that passes from module to module, such as a tokenizer, would be searched at each."""
    is_record = is_a(value, torch.distributions.Distribution) or hasattr(type(value), "__dataclass_fields__")
    return members(value, _MAX_MEMBERS) if is_record or container_of(unwrapped(value)) else []


def _storages(tensors: list[Any]) -> Iterator[tuple[torch.Tensor, _StorageRef, int]]:
    """The keys are weak, and stay distinct even if an address is used again."""
    for tensor in tensors:
        if hasattr(type(tensor), "__tensor_flatten__"):  # DTensor and its kin wrap this rank's own tensors
            yield from _storages(_tensors([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]))
        elif tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            try:
                storage = tensor.untyped_storage()
            except RuntimeError as error:  # a wrapper of torch.func's
                reraise_if_from_handler(error)
                continue
            yield tensor, weakref.ref(storage), storage.nbytes()
