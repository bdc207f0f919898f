"""Follows non-finite values from one operation to the next.

Many do no harm: -inf before a softmax, NaN in the branch that `where` drops, the garbage in `empty`. So the first one
is not the answer. Each storage that holds any is marked with the operation at which they began, results inherit the
mark of their inputs, and the answer is the mark that arrives at the loss, the gradients or the weights.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fkat_core import Phase
from fkat_numerics._records import Origin
from fkat_numerics._tensors import local_floats, value_range
from fkat_numerics._trace.sites import Sites
from fkat_torch.backward import in_backward
from fkat_torch.tensors import local

_ALLOCATORS = ("empty", "new_empty", "resize")
_OVERWRITERS = frozenset(["copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_", "set_"])
_TESTS = frozenset(["isnan", "isinf", "ne", "eq", "_local_scalar_dense"])
_MOVERS = frozenset(["stack", "cat", "copy", "clone", "a cast", "index", "index_select", "pin_memory", "lift_fresh"])
_BLAME = ("computed", "given", "remote", "weights", "constant", "uninitialised")  # the likeliest cause first
_MAX_MARKS = 10_000


class Input(NamedTuple):
    tensor: Tensor
    low: float
    high: float
    is_parameter: bool = False


class Origins:
    def __init__(self, phase: Callable[[], Phase]) -> None:
        self.sites = Sites()
        self.tested: Origin | None = None
        """That of the first non-finite loss at which the job itself looked, perhaps to skip the batch."""
        self.latest: Origin | None = None
        """That of the last non-finite result, for a job that has crashed on it."""
        self._phase = phase
        self._marks: dict[StorageWeakRef, Origin] = {}
        self._order = 0

    def of(self, tensors: Iterable[Any]) -> Origin | None:
        """The earliest among those that are not finite."""
        marked = ((one, self._marks.get(_key(one))) for one in _floats(tensors)) if self._marks else ()
        found = [(mark, value) for one, mark in marked if mark and (value := _bad_value(*value_range(one)))]
        if not found:
            return None
        mark, value = min(found, key=lambda pair: (_BLAME.index(pair[0].how), pair[0].order))
        return attrs.evolve(mark, value=value) if mark.how == "uninitialised" else mark

    def before(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, Input]:
        """The inputs that the operation is about to change, as they are now."""
        self._order += 1
        self.sites.note(operator)
        name = operator.overloadpacket.__name__
        if operator.namespace in ("c10d", "_c10d_functional") and name != "wait_tensor":
            self._note_collective(operator, args)
            return {}
        if name in _TESTS and not self.tested and _is_loss(args[0]):
            self.tested = self.of(args[:1])
        changed = () if name in _OVERWRITERS else (args[at] for at in _written(operator)[0] if at < len(args))
        return {id(one): _read(one) for one in _tensors(changed) if local_floats(one) is not None}

    def after(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, changed: dict[int, Input]
    ) -> None:
        name, (positions, keywords) = operator.overloadpacket.__name__, _written(operator)
        written = [*(args[at] for at in positions if at < len(args)), *map(kwargs.get, keywords)]
        outputs = list({id(one): one for one in _floats([result, *written])}.values())
        if name.startswith(_ALLOCATORS):
            self._mark(outputs, self._new(operator, "uninitialised", math.nan))
        elif operator.namespace == "_c10d_functional":  # its result may not be there yet
            self._mark(outputs, self._marks_of(args) or self._new(operator, "remote", math.nan))
        elif operator.namespace != "c10d":
            bad = [(one, value) for one in outputs if (value := _bad_value(*value_range(one)))]
            if bad:
                skipped = {id(one) for one in _tensors(written)} - changed.keys()
                given = [one for one in _tensors([*args, *kwargs.values()]) if id(one) not in skipped]
                inputs = [changed.get(id(one)) or _read(one) for one in given]
                value = next((value for _, value in bad if math.isnan(value)), bad[0][1])
                self.latest = self._origin(operator, [*args, *kwargs.values()], inputs, value)
                if name == "copy_" and self.latest.how == "given":  # as when gloo hands over a collective's result
                    self.latest = self._marks_of(outputs) or self.latest
                is_new = self.latest.order == self._order and self.latest.how == "computed"
                for one, own_value in bad:
                    self._mark([one], attrs.evolve(self.latest, value=own_value) if is_new else self.latest)

    def forget_freed(self) -> None:
        self._marks = {key: mark for key, mark in self._marks.items() if not key.expired()}

    def _origin(self, operator: Any, arguments: list[Any], inputs: list[Input], value: float) -> Origin:
        bad = [(one, found) for one in inputs if (found := _bad_value(one.low, one.high))]
        if not bad:
            is_asked_for = any(type(one) is float and not math.isfinite(one) for one in arguments)
            return self._new(operator, "constant" if is_asked_for else "computed", value, inputs * (not is_asked_for))
        # A NaN among the inputs is cause enough for a NaN.
        with_nan = [(one, found) for one, found in bad if math.isnan(found)]
        marks = [self._mark_of(operator, one, found) for one, found in with_nan or bad]
        mark = min(marks, key=lambda one: (_BLAME.index(one.how), one.order))
        is_mask = mark.how == "constant" or (mark.how in ("given", "weights") and mark.value == -math.inf)
        if is_mask and math.isnan(value) and not with_nan:
            return attrs.evolve(self._new(operator, "computed", value), mask=mark)
        return mark

    def _mark_of(self, operator: Any, one: Input, value: float) -> Origin:
        dense = local_floats(one.tensor)
        mark = None if dense is None else self._marks.get(_key(dense))
        # A value from outside is put down to the first operation that computes with it, and not to the loader.
        if mark and not (mark.how == "given" and (mark.phase == "input" or mark.operation in _MOVERS)):
            return mark
        is_literal = not one.tensor.dim() and not one.tensor.requires_grad and math.isinf(value)
        return self._new(operator, "weights" if one.is_parameter else "constant" if is_literal else "given", value)

    def _marks_of(self, args: Sequence[Any]) -> Origin | None:
        mark = self.of(args)
        return mark if mark and mark.how != "uninitialised" else None

    def _note_collective(self, operator: Any, args: Sequence[Any]) -> None:
        """Unless this rank sends a non-finite value, any that these tensors hold afterwards is another rank's."""
        if operator.namespace == "c10d":
            self._mark(_floats(args), self._marks_of(args) or self._new(operator, "remote", math.nan))

    def _new(self, operator: Any, how: Any, value: float, inputs: Sequence[Input] = ()) -> Origin:
        call = self.sites.current(operator)
        phase = "backward" if in_backward() else self._phase()
        described = tuple(map(_describe, inputs if len(inputs) <= 3 else ()))
        return Origin(how, call.operation, call.site, phase, value, self._order, call.is_derivative, described)

    def _mark(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        if len(self._marks) % _MAX_MARKS == _MAX_MARKS - 1:
            self.forget_freed()
        self._marks.update((_key(one), origin) for one in tensors)


def _key(tensor: Tensor) -> StorageWeakRef:
    """It keeps no data alive, and while it exists no other storage takes this one's address."""
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _floats(values: Iterable[Any]) -> Iterator[Tensor]:
    return (dense for one in _tensors(values) if (dense := local_floats(one)) is not None)


def _is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not value.dim()


def _read(tensor: Tensor) -> Input:
    dense, base = local(tensor), tensor if tensor._base is None else tensor._base
    try:
        low, high = (0.0, 0.0) if dense is None else value_range(dense)
    except RuntimeError:  # torch cannot compare this type
        low = high = 0.0
    return Input(tensor, low, high, isinstance(base, torch.nn.Parameter))


def _bad_value(low: float, high: float) -> float | None:
    return high if not math.isfinite(high) else low if not math.isfinite(low) else None


def _describe(one: Input) -> str:
    tensor = one.tensor
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{'' if tensor.is_nested else list(tensor.shape) or ''}"
    if not tensor.numel():
        return f"an empty {kind}"
    return f"{kind} {f'of {one.low:.3g}' if one.low == one.high else f'from {one.low:.3g} to {one.high:.3g}'}"


@functools.cache
def _written(operator: Any) -> tuple[list[int], list[str]]:
    """The positions and the keywords of the arguments that it changes."""
    arguments = enumerate(operator._schema.arguments)
    # Batch norm does not declare that it changes its statistics.
    written = [(at, one) for at, one in arguments if one.is_write or one.name in ("running_mean", "running_var")]
    return [at for at, one in written if not one.kwarg_only], [one.name for _, one in written if one.kwarg_only]
