"""The mean of what torch's loss functions return during a validation."""

import math
from typing import Any, NamedTuple

import attrs
import torch

from fkat_loop._losses.scalings import SUMMED
from fkat_torch.scalars import add_up, number_in
from fkat_torch.tensors import field, local, unobserved

_MOST_TALLIES = 64


class LossFunction(NamedTuple):
    """The operator in torch that both the function and the module of one loss end up calling."""

    owner: Any
    operator: str
    name: str
    reduction_at: int
    """The place of `reduction` among its arguments."""
    operations: tuple[str, ...]
    """The names that its result's `grad_fn` may have."""


_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_nn: Any = torch._C._nn
LOSS_FUNCTIONS = (
    # With label smoothing it ends in an addition.
    LossFunction(_nn, "cross_entropy_loss", "cross_entropy", 3, (*_NLL, "AddBackward0")),
    LossFunction(_nn, "nll_loss_nd", "nll", 3, _NLL),
    LossFunction(_nn, "binary_cross_entropy", "bce", 3, ("BinaryCrossEntropyBackward0",)),
    LossFunction(
        torch,
        "binary_cross_entropy_with_logits",
        "bce",
        4,
        ("BinaryCrossEntropyWithLogitsBackward0",),
    ),
    LossFunction(_nn, "mse_loss", "mse", 2, ("MseLossBackward0",)),
    LossFunction(_nn, "l1_loss", "l1", 2, ("MeanBackward0", "SumBackward0")),
    LossFunction(_nn, "smooth_l1_loss", "smooth_l1", 2, ("SmoothL1LossBackward0",)),
    LossFunction(_nn, "huber_loss", "huber", 2, ("HuberLossBackward0",)),
)


@attrs.define
class Data:
    """What losses are computed on: one pass over a loader, or whatever a validation without a loader uses."""

    is_trained_on: bool = False
    batches: int = 1


@attrs.define
class _Tally:
    """The running sum of one loss function's results on some data."""

    data: Data
    function: LossFunction
    has_gradients: bool
    total: Any = 0.0
    rows: int = 0
    calls: int = 0


class ValidationLosses:
    """Adds up the results of loss functions during a validation, and names their means."""

    def __init__(self) -> None:
        self.tallies: dict[tuple[int, str, bool], _Tally] = {}
        self._step = -1
        self._taken: set[str] = set()

    def add(self, data: Data, function: LossFunction, args: tuple[Any, ...], result: Any) -> None:
        """Add a loss function's result, weighted by the batch's rows. A result with `reduction="none"` is ignored."""
        reduction = args[function.reduction_at] if len(args) > function.reduction_at else None
        if not reduction or type(reduction) is not int or torch._C._get_tracing_state():
            return
        with unobserved():
            inputs = local(args[0])
            rows = 0 if inputs is None else math.prod(inputs.shape[:1])
            has_gradients = field(result, "requires_grad")
        number = number_in(result)
        if not rows or number is None:
            return
        key = id(data), function.name, has_gradients
        if key not in self.tallies and len(self.tallies) == _MOST_TALLIES:
            return
        tally = self.tallies.setdefault(key, _Tally(data, function, has_gradients))
        divisor = 1.0 if reduction == SUMMED else 1 / rows
        sum_of_batch = add_up([number], divisor)
        tally.total = add_up([tally.total, sum_of_batch])
        tally.rows += rows
        tally.calls += 1

    def drop_those_with_gradients(self) -> None:
        tallies = self.tallies.items()
        self.tallies = {key: tally for key, tally in tallies if not tally.has_gradients}

    def take(self, step: int, training_operation: str) -> dict[str, Any]:
        """The means by name, at the end of a validation that came after this step."""
        if step != self._step:
            self._step = step
            self._taken.clear()
        tallies = list(self.tallies.values())
        self.tallies.clear()
        means = {}
        for tally in tallies:
            on_same_data = [other for other in tallies if other.data is tally.data]
            wanted = _name_of(tally, training_operation, is_the_only_one=len(on_same_data) == 1)
            name = self._free_name(wanted)
            if name is not None:
                means[name] = add_up([tally.total], float(tally.rows))
        return means

    def _free_name(self, name: str) -> str | None:
        """Reserve a name that this step has not used, or return None after four. A test set may so get `val_loss_2`."""
        names = (name, *(f"{name}_{number}" for number in range(2, 5)))
        free = next((name for name in names if name not in self._taken), None)
        if free is not None:
            self._taken.add(free)
        return free


def _name_of(tally: _Tally, training_operation: str, is_the_only_one: bool) -> str:
    """Return the name of a tally's curve, such as `val_loss`, `val_l1_loss` or `train_set_loss`.

    The function is left out of the name if training uses it, and it was called at most once for each batch.
    """
    if training_operation in ("", "CompiledFunctionBackward"):  # it is not known
        is_trainings = is_the_only_one
    else:
        is_trainings = training_operation in tally.function.operations
    data = "train_set" if tally.data.is_trained_on else "val"
    if is_trainings and tally.calls <= tally.data.batches:
        return f"{data}_loss"
    return f"{data}_{tally.function.name}_loss"
