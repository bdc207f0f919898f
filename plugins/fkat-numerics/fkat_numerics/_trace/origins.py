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
_OVERWRITERS = frozenset(
    [
        "copy_",
        "fill_",
        "zero_",
        "normal_",
        "uniform_",
        "_foreach_copy_",
        "_foreach_zero_",
        "set_",
    ]
)
_TESTS = frozenset(["isnan", "isinf", "ne", "eq", "_local_scalar_dense"])
_MOVERS = frozenset(
    [
        "stack",
        "cat",
        "copy",
        "clone",
        "a cast",
        "index",
        "index_select",
        "pin_memory",
        "lift_fresh",
    ]
)
_BLAME = ("computed", "given", "remote", "weights", "constant", "uninitialised")  # the likeliest cause first
_MAX_MARKS = 10_000
_MOST_INPUTS_DESCRIBED = 3


class Input(NamedTuple):
    """A tensor that an operation was given, with the range of values that it had then."""

    tensor: Tensor
    low: float
    high: float
    is_parameter: bool = False


class _Written(NamedTuple):
    """The arguments that an operator changes."""

    positions: list[int]
    keywords: list[str]


class Origins:
    """Marks each storage that holds a non-finite value with the operation at which that began."""

    def __init__(self, phase: Callable[[], Phase]) -> None:
        self.sites = Sites()
        self.tested: Origin | None = None
        """The origin of the first non-finite loss that the job itself tested or read, perhaps to skip the batch."""
        self.latest: Origin | None = None
        """The origin of the last non-finite result, for a job that has crashed on it."""
        self._phase = phase
        self._marks: dict[StorageWeakRef, Origin] = {}
        self._order = 0

    def of(self, tensors: Iterable[Any]) -> Origin | None:
        """The likeliest origin of the non-finite values in these tensors."""
        if not self._marks:
            return None
        found = []
        for tensor in _floats(tensors):
            mark = self._marks.get(_key(tensor))
            if mark is None:
                continue
            value = _bad_value(*value_range(tensor))
            if value is not None:
                found.append((mark, value))
        if not found:
            return None
        mark, value = min(found, key=lambda pair: _order_of_blame(pair[0]))
        return attrs.evolve(mark, value=value) if mark.how == "uninitialised" else mark

    def before(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, Input]:
        """Note an operation that is about to run. Return the inputs that it will change, as they are now, by id."""
        self._order += 1
        self.sites.note(operator)
        name = operator.overloadpacket.__name__
        if operator.namespace in ("c10d", "_c10d_functional") and name != "wait_tensor":
            self._note_collective(operator, args)
            return {}
        if name in _TESTS and not self.tested and _is_loss(args[0]):
            self.tested = self.of(args[:1])
        if name in _OVERWRITERS:
            return {}
        changed = _tensors(_written_positionals(operator, args))
        return {id(tensor): _read(tensor) for tensor in changed if local_floats(tensor) is not None}

    def after(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        changed: dict[int, Input],
    ) -> None:
        """Mark the operation's results. `changed` is what `before` returned."""
        name = operator.overloadpacket.__name__
        written = _written_positionals(operator, args)
        written += [kwargs.get(keyword) for keyword in _written(operator).keywords]
        outputs = list({id(tensor): tensor for tensor in _floats([result, *written])}.values())
        if name.startswith(_ALLOCATORS):
            self._mark(outputs, self._new(operator, "uninitialised", math.nan))
        elif operator.namespace == "_c10d_functional":  # its result may not be there yet
            self._mark(outputs, self._marks_of(args) or self._new(operator, "remote", math.nan))
        elif operator.namespace != "c10d":
            self._check_outputs(operator, [*args, *kwargs.values()], written, changed, outputs)

    def forget_freed(self) -> None:
        self._marks = {key: mark for key, mark in self._marks.items() if not key.expired()}

    def _check_outputs(
        self,
        operator: Any,
        arguments: list[Any],
        written: list[Any],
        changed: dict[int, Input],
        outputs: list[Tensor],
    ) -> None:
        bad = []
        for output in outputs:
            value = _bad_value(*value_range(output))
            if value is not None:
                bad.append((output, value))
        if not bad:
            return
        values = [value for _, value in bad]
        worst = next(filter(math.isnan, values), values[0])
        origin = self._origin(operator, arguments, _inputs(arguments, written, changed), worst)
        # As when gloo hands over a collective's result.
        if operator.overloadpacket.__name__ == "copy_" and origin.how == "given":
            origin = self._marks_of(outputs) or origin
        self.latest = origin
        is_new = origin.order == self._order and origin.how == "computed"
        for output, value in bad:
            self._mark([output], attrs.evolve(origin, value=value) if is_new else origin)

    def _origin(
        self,
        operator: Any,
        arguments: list[Any],
        inputs: list[Input],
        value: float,
    ) -> Origin:
        """Where the non-finite `value` in an operation's result began."""
        bad = []
        for operand in inputs:
            found = _bad_value(operand.low, operand.high)
            if found is not None:
                bad.append((operand, found))
        if not bad:
            if any(type(argument) is float and not math.isfinite(argument) for argument in arguments):
                return self._new(operator, "constant", value)
            return self._new(operator, "computed", value, inputs)
        # A NaN among the inputs is cause enough for a NaN.
        with_nan = [(operand, found) for operand, found in bad if math.isnan(found)]
        marks = [self._mark_of(operator, operand, found) for operand, found in with_nan or bad]
        mark = min(marks, key=_order_of_blame)
        if _is_mask(mark) and math.isnan(value) and not with_nan:
            return attrs.evolve(self._new(operator, "computed", value), mask=mark)
        return mark

    def _mark_of(self, operator: Any, operand: Input, value: float) -> Origin:
        tensor = operand.tensor
        dense = local_floats(tensor)
        mark = None if dense is None else self._marks.get(_key(dense))
        if mark and not _was_only_moved(mark):
            return mark
        if operand.is_parameter:
            return self._new(operator, "weights", value)
        is_literal = not tensor.dim() and not tensor.requires_grad and math.isinf(value)
        return self._new(operator, "constant" if is_literal else "given", value)

    def _marks_of(self, args: Sequence[Any]) -> Origin | None:
        mark = self.of(args)
        return mark if mark and mark.how != "uninitialised" else None

    def _note_collective(self, operator: Any, args: Sequence[Any]) -> None:
        """Mark a collective's tensors. Unless this rank sends a bad value, any that they get is another rank's."""
        if operator.namespace == "c10d":
            origin = self._marks_of(args) or self._new(operator, "remote", math.nan)
            self._mark(_floats(args), origin)

    def _new(self, operator: Any, how: Any, value: float, inputs: Sequence[Input] = ()) -> Origin:
        call = self.sites.current(operator)
        phase = "backward" if in_backward() else self._phase()
        described = tuple(map(_describe, inputs)) if len(inputs) <= _MOST_INPUTS_DESCRIBED else ()
        return Origin(
            how=how,
            operation=call.operation,
            site=call.site,
            phase=phase,
            value=value,
            order=self._order,
            is_derivative=call.is_derivative,
            inputs=described,
        )

    def _mark(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        if len(self._marks) % _MAX_MARKS == _MAX_MARKS - 1:
            self.forget_freed()
        for tensor in tensors:
            self._marks[_key(tensor)] = origin


def _order_of_blame(origin: Origin) -> tuple[int, int]:
    return _BLAME.index(origin.how), origin.order


def _is_mask(origin: Origin) -> bool:
    if origin.how in ("given", "weights"):
        return origin.value == -math.inf
    return origin.how == "constant"


def _was_only_moved(origin: Origin) -> bool:
    """Whether a bad value from outside has only been loaded or copied. The first to compute with it is blamed."""
    return origin.how == "given" and (origin.phase == "input" or origin.operation in _MOVERS)


def _inputs(arguments: list[Any], written: list[Any], changed: dict[int, Input]) -> list[Input]:
    """The tensors that an operation has read, as they were before it ran."""
    overwritten = {id(tensor) for tensor in _tensors(written)} - changed.keys()
    given = [tensor for tensor in _tensors(arguments) if id(tensor) not in overwritten]
    return [changed.get(id(tensor)) or _read(tensor) for tensor in given]


def _key(tensor: Tensor) -> StorageWeakRef:
    """A key for the tensor's storage. It keeps no data alive, and no other storage takes its address meanwhile."""
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


def _floats(values: Iterable[Any]) -> Iterator[Tensor]:
    for tensor in _tensors(values):
        dense = local_floats(tensor)
        if dense is not None:
            yield dense


def _is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not value.dim()


def _read(tensor: Tensor) -> Input:
    dense = local(tensor)
    base = tensor if tensor._base is None else tensor._base
    is_parameter = isinstance(base, torch.nn.Parameter)
    if dense is None:
        return Input(tensor, 0.0, 0.0, is_parameter)
    try:
        low, high = value_range(dense)
    except RuntimeError:  # torch cannot compare this type
        return Input(tensor, 0.0, 0.0, is_parameter)
    return Input(tensor, low, high, is_parameter)


def _bad_value(low: float, high: float) -> float | None:
    if not math.isfinite(high):
        return high
    if not math.isfinite(low):
        return low
    return None


def _describe(operand: Input) -> str:
    tensor = operand.tensor
    kind = str(tensor.dtype).removeprefix("torch.")
    if not tensor.is_nested and tensor.shape:
        kind += str(list(tensor.shape))
    if not tensor.numel():
        return f"an empty {kind}"
    if operand.low == operand.high:
        return f"{kind} of {operand.low:.3g}"
    return f"{kind} from {operand.low:.3g} to {operand.high:.3g}"


def _written_positionals(operator: Any, args: Sequence[Any]) -> list[Any]:
    return [args[position] for position in _written(operator).positions if position < len(args)]


@functools.cache
def _written(operator: Any) -> _Written:
    written = _Written([], [])
    for position, argument in enumerate(operator._schema.arguments):
        # Batch norm does not declare that it changes its statistics.
        if not (argument.is_write or argument.name in ("running_mean", "running_var")):
            continue
        if argument.kwarg_only:
            written.keywords.append(argument.name)
        else:
            written.positions.append(position)
    return written
