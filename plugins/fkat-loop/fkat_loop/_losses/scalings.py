"""Reads from a loss's graph what it was last multiplied or divided by, as for accumulation."""

from typing import Any, NamedTuple

import torch

from fkat_torch import versions
from fkat_torch.scalars import number_in
from fkat_torch.tensors import PLAIN, unobserved

_MULTIPLICATIONS = ("MulBackward0", "DivBackward0")
_CHANGES_OF_FORM = (
    "AliasBackward0",
    "CloneBackward0",
    "ToCopyBackward0",
    "NegBackward0",
    "SqueezeBackward0",
)
_LOOKED_INTO = frozenset(_MULTIPLICATIONS + _CHANGES_OF_FORM)
_LOSS_FUNCTIONS = (
    "NllLossBackward0",
    "NllLoss2DBackward0",
    "MseLossBackward0",
    "SmoothL1LossBackward0",
    "HuberLossBackward0",
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
)
_COMBINATIONS = ("AddBackward0", "SubBackward0", "MeanBackward0", "SumBackward0")
# Compiled code, and what was done in place to a view.
_OPAQUE = ("CompiledFunctionBackward", "AsStridedBackward0", "CopySlices")
_DEEPEST = 8
_SMALL_INTEGER = torch.tensor(1, dtype=torch.int8, device="cpu")
SUMMED = 2
"""torch's number for `reduction="sum"`."""


class Scaling(NamedTuple):
    """One multiplication of a loss, or one division, by something that has no gradient."""

    divides: bool
    number: float | None = None
    """None if it is on a device, or cannot be read without running the job's hooks."""
    tensor: Any = None
    """Set if the job gave a tensor, and not a Python number."""
    is_a_count: bool = False
    """That tensor holds an integer."""

    @property
    def is_unread(self) -> bool:
        return self.number is None and self.tensor is None

    @property
    def factor(self) -> float | None:
        if not self.number:
            return None
        return 1 / self.number if self.divides else self.number


class Makeup(NamedTuple):
    """How a loss was made."""

    scalings: tuple[Scaling, ...]
    """The scaling that was applied last comes first. Those by the Python number 1 are left out."""
    nodes: tuple[Any, ...]
    """The graph's nodes, from the loss to the operation before its first scaling."""
    operation: str
    """The name of that last node."""

    @property
    def scales_a_sum(self) -> bool:
        """Whether the operation is a sum, so that a division may be what makes it a mean."""
        if self.operation in _LOSS_FUNCTIONS:
            return bool(self.nodes[-1]._saved_reduction == SUMMED)
        return self.operation.startswith("SumBackward")

    @property
    def is_opaque(self) -> bool:
        """Whether a scaling may be hidden in the operation."""
        return self.operation in _OPAQUE

    def inner_divisors(self) -> tuple[float | None, ...]:
        """What each of its parts was last divided by, as in `a / 4 + b / 4`. None stands for what cannot be read."""
        if self.operation not in _COMBINATIONS:
            return ()
        divisors: list[float | None] = []
        for source, _ in self.nodes[-1].next_functions:
            if source is None:
                continue
            scalings = makeup_of(source).scalings
            is_divided = scalings and scalings[0].divides
            divisors.append(scalings[0].number if is_divided else 1.0)
        return tuple(divisors)


def makeup_of(node: Any) -> Makeup:
    """How the loss with this `grad_fn` was made. Call it before the backward pass, which frees what it reads."""
    scalings = []
    nodes = [node]
    while type(node).__name__ in _LOOKED_INTO and len(nodes) < _DEEPEST:
        inputs = [source for source, _ in node.next_functions]
        with_gradients = [source for source in inputs if source is not None]
        if len(with_gradients) != 1:
            break
        if type(node).__name__ in _MULTIPLICATIONS:
            scaling = _scaling_in(node, loss_comes_first=inputs[0] is not None)
            if scaling is None:
                break
            if scaling.number != 1 or scaling.tensor is not None:
                scalings.append(scaling)
        node = with_gradients[0]
        nodes.append(node)
    return Makeup(tuple(scalings), tuple(nodes), type(node).__name__)


def _scaling_in(node: Any, loss_comes_first: bool) -> Scaling | None:
    divides = type(node).__name__ == "DivBackward0"
    if divides and not loss_comes_first:
        return None
    if not versions.shows_saved_tensors():
        return Scaling(divides)
    saved = node._raw_saved_other if loss_comes_first else node._raw_saved_self
    operand = saved.data
    if saved.unpack_hook is not None or type(operand) not in PLAIN:
        return Scaling(divides)
    with unobserved():
        if operand.numel() != 1:
            return None
        number = number_in(operand) if operand.is_cpu else None
        if _was_a_python_number(operand):
            return Scaling(divides, number)
        return Scaling(divides, number, operand, is_a_count=not operand.is_floating_point())


def _was_a_python_number(operand: torch.Tensor) -> bool:
    """Whether the job gave this operand as a Python number.

    Autograd keeps one as a tensor of 64 bits which, unlike a real one, gives way to a narrower type in promotion.
    """
    if operand.element_size() != 8:
        return False
    return torch.result_type(operand, _SMALL_INTEGER) != operand.dtype
