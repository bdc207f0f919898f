"""Which of the job's variables keep a GPU's memory alive. It runs none of the job's code, and keeps no reference."""

import contextlib
import time
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from fkat_core import Frame, user_frame
from fkat_torch.objects import Member, Path, attributes, container_of, is_a, members, reachable
from fkat_torch.tensors import shard
from fkat_torch.variables import lines_that_fill, variables_of

_SECONDS = 2.0
_MAX_MEMBERS = 100_000  # of one container, which may be a data set
_MOST_VALUES = 1_000_000


class Holder(NamedTuple):
    """What keeps some memory alive, and the line that filled it."""

    what: str
    frame: Frame | None


def by_variable(
    error: BaseException | None, others: Iterable[tuple[str, object]], device: int, known: set[int]
) -> Counter[Holder]:
    """The bytes on GPU `device` that each variable holds, among those in the error's frames and the `others`.

    A storage counts once, for the nearest variable, and not at all if its address is `known`.
    """
    variables = list(_variables(error))
    variables += [(Holder(name, None), value) for name, value in others]
    models = [holder for holder, value in variables if issubclass(type(value), torch.nn.Module)]
    search = _Search(device, known, model_at=models[0].frame if models else None)
    with torch._C.DisableTorchFunction():
        search.follow_references(variables)
        search.follow_graphs()
    return search.held


class _Search:
    """Walks from variables to tensors, and adds up their storage on one GPU."""

    def __init__(self, device: int, known: set[int], model_at: Frame | None) -> None:
        self.held: Counter[Holder] = Counter()
        self._device = device
        self._addresses = set(known)
        self._model_at = model_at
        self._graphs: list[tuple[Holder, Any]] = []
        self._saved_names: dict[type, list[str]] = {}  # by the type of an autograd node

    def follow_references(self, variables: list[tuple[Holder, object]]) -> None:
        roots = [((str(index),), value) for index, (_, value) in enumerate(variables)]
        deadline = time.monotonic() + _SECONDS
        for path, value in reachable(roots, _members, _MOST_VALUES):
            if time.monotonic() > deadline:
                return
            if is_a(value, torch.Tensor):
                holder, variable = variables[int(path[0])]
                if len(path) > 1 and container_of(variable) is None and path[1].isidentifier():
                    holder = holder._replace(what=f"{holder.what}.{path[1]}")
                self._see_tensor(holder, value)

    def follow_graphs(self) -> None:
        """Count the tensors that autograd has saved in the graphs found so far.

        They are read in raw form, as unpacking them would run the job's hooks and recompute checkpoints.
        """
        seen = set()
        deadline = time.monotonic() + _SECONDS
        for variable, root in self._graphs:
            holder = variable._replace(what=f"the autograd graph of {variable.what}")
            nodes = [root]
            while nodes and time.monotonic() < deadline:
                node = nodes.pop()
                if node is None or node in seen:
                    continue
                seen.add(node)
                self._see_node(holder, node)
                nodes += [following for following, _ in node.next_functions]

    def _see_node(self, holder: Holder, node: Any) -> None:
        kind = type(node)
        if kind not in self._saved_names:
            self._saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
        for name in self._saved_names[kind]:
            with contextlib.suppress(RuntimeError, AttributeError):  # backward has freed it
                saved = getattr(node, name)
                tensors = saved if isinstance(saved, tuple | list) else [saved]
                for tensor in tensors:
                    self._count(holder, tensor.data)

    def _see_tensor(self, holder: Holder, tensor: Any) -> None:
        is_parameter = issubclass(type(tensor), torch.nn.Parameter)
        if is_parameter or (tensor.requires_grad and tensor.is_leaf):
            is_weight = is_parameter or hasattr(tensor, "_is_param")
            self._count(Holder("the weights", self._model_at) if is_weight else holder, tensor)
            if tensor.is_leaf:
                self._count(Holder("the gradients", self._model_at), tensor.grad)
            return
        self._count(holder, tensor)
        with contextlib.suppress(RuntimeError):  # a view whose base was changed in place
            if tensor.grad_fn is not None:
                self._graphs.append((holder, tensor.grad_fn))

    def _count(self, holder: Holder, tensor: Any) -> None:
        if not issubclass(type(tensor), torch.Tensor):
            return
        tensor = shard(tensor)
        with contextlib.suppress(RuntimeError):  # sparse tensors and wrappers have no storage of their own
            if tensor.is_cuda and tensor.get_device() == self._device:
                storage = tensor.untyped_storage()
                address = storage.data_ptr()
                if address and address not in self._addresses:
                    self._addresses.add(address)
                    self.held[holder] += storage.nbytes()


def _members(path: Path, value: Any) -> list[Member]:
    if is_a(value, (torch.Tensor, types.FunctionType, types.MethodType)):
        return []
    return members(value, _MAX_MEMBERS)


def _variables(error: BaseException | None) -> Iterator[tuple[Holder, object]]:
    """The variables of the user's frames, outermost first, and then the tensors in libraries' frames."""
    in_libraries: list[tuple[Holder, object]] = []
    own = None
    for frame, line in _frames_of(error):
        place = Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        values = variables_of(frame)
        if user_frame([place]):
            own = place
            yield from _users_variables(frame.f_code, place, values)
        elif own:
            tensors = [value for value in values.values() if issubclass(type(value), torch.Tensor)]
            in_libraries += [(Holder("the call under way", own), tensor) for tensor in tensors]
    yield from in_libraries


def _users_variables(
    code: types.CodeType,
    place: Frame,
    values: dict[str, Any],
) -> Iterator[tuple[Holder, object]]:
    """A frame's variables, and the attributes that it assigns to, each with the line that fills it."""
    lines = lines_that_fill(code, place.line)
    for name, value in values.items():
        line = lines.get(name, code.co_firstlineno)
        yield Holder(name, place._replace(line=line)), value
    for path, line in lines.items():
        name, _, attribute = path.partition(".")
        member = attributes(values.get(name)).get(attribute) if attribute else None
        if member is not None:
            yield Holder(path, place._replace(line=line)), member


def _frames_of(error: BaseException | None) -> list[tuple[types.FrameType, int]]:
    """The error's frames with their lines, outermost first, including the callers that its traceback lacks."""
    frames: list[tuple[types.FrameType, int]] = []
    traceback = error.__traceback__ if error else None
    caller = traceback.tb_frame.f_back if traceback else None
    while caller:
        frames.insert(0, (caller, caller.f_lineno or 0))
        caller = caller.f_back
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return frames
