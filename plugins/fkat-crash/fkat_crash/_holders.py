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
    what: str
    frame: Frame | None


def by_variable(
    error: BaseException | None, others: Iterable[tuple[str, object]], device: int, known: set[int]
) -> Counter[Holder]:
    """Bytes. Storage counts once, for the variable nearest to it, and not if its address is `known` already."""
    variables = [*_variables(error), *((Holder(name, None), value) for name, value in others)]
    models = (holder.frame for holder, value in variables if issubclass(type(value), torch.nn.Module))
    search = _Search(device, known, next(models, None))
    with torch._C.DisableTorchFunction():
        search.follow_references(variables)
        search.follow_graphs()
    return search.held


class _Search:
    def __init__(self, device: int, known: set[int], model_at: Frame | None) -> None:
        self.held: Counter[Holder] = Counter()
        self._device, self._addresses, self._model_at = device, set(known), model_at
        self._graphs: list[tuple[Holder, Any]] = []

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
        """What autograd has saved. The raw form, as unpacking would run the job's hooks and recompute checkpoints."""
        seen, deadline = set(), time.monotonic() + _SECONDS
        saved_by_type: dict[type, list[str]] = {}
        for variable, root in self._graphs:
            holder, nodes = variable._replace(what=f"the autograd graph of {variable.what}"), [root]
            while nodes and time.monotonic() < deadline:
                if (node := nodes.pop()) is None or node in seen:
                    continue
                seen.add(node)
                if (kind := type(node)) not in saved_by_type:
                    saved_by_type[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
                for name in saved_by_type[kind]:
                    with contextlib.suppress(RuntimeError, AttributeError):  # backward has freed it
                        saved = getattr(node, name)
                        for one in saved if isinstance(saved, tuple | list) else [saved]:
                            self._count(holder, one.data)
                nodes += [following for following, _ in node.next_functions]

    def _see_tensor(self, holder: Holder, tensor: Any) -> None:
        if issubclass(type(tensor), torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            is_weight = issubclass(type(tensor), torch.nn.Parameter) or hasattr(tensor, "_is_param")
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
                if (address := storage.data_ptr()) and address not in self._addresses:
                    self._addresses.add(address)
                    self.held[holder] += storage.nbytes()


def _members(path: Path, value: Any) -> list[Member]:
    return [] if is_a(value, (torch.Tensor, types.FunctionType, types.MethodType)) else members(value, _MAX_MEMBERS)


def _variables(error: BaseException | None) -> Iterator[tuple[Holder, object]]:
    """Of the user's own frames, outermost first, and then the unnamed values that libraries' frames work on."""
    frames, traceback = list[tuple[types.FrameType, int]](), error.__traceback__ if error else None
    caller = traceback.tb_frame.f_back if traceback else None
    while caller:
        frames.insert(0, (caller, caller.f_lineno or 0))
        caller = caller.f_back
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    places = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    in_libraries: list[tuple[Holder, object]] = []
    own = None
    for (frame, _), place in zip(frames, places, strict=True):
        values = variables_of(frame)
        if user_frame([place]):
            own, lines = place, lines_that_fill(frame.f_code, place.line)
            for name, value in values.items():
                line = lines.get(name, frame.f_code.co_firstlineno)
                yield Holder(name, place._replace(line=line)), value
            for path, line in lines.items():
                name, _, attribute = path.partition(".")
                if attribute and (member := attributes(values.get(name)).get(attribute)) is not None:
                    yield Holder(path, place._replace(line=line)), member
        elif own:
            holder = Holder("the call under way", own)
            in_libraries += [(holder, value) for value in values.values() if issubclass(type(value), torch.Tensor)]
    yield from in_libraries
