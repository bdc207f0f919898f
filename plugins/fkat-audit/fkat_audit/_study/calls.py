"""The modules that run in one forward pass, and the user's lines that the nodes of its graph come from.

A node does not know its line. But nodes are numbered as they are made, which places each after a call of a module.
A function's line is then looked up by its name, in the code that was running at that call.
"""

import dis
import functools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from fkat_core import Frame, user_frame
from fkat_torch.models import own_weights
from fkat_torch.objects import attributes, is_a

_LAST_CALLS = 32
_DEEPEST = 32
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_NAMES = {
    "nll": ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"),
    "soft_nll": ("cross_entropy", "CrossEntropyLoss"),
    "ctc": ("ctc_loss", "CTCLoss"),
    "bce": ("binary_cross_entropy", "BCELoss"),
    "bce_with_logits": ("binary_cross_entropy_with_logits", "BCEWithLogitsLoss"),
    "mse": ("mse_loss", "MSELoss"),
    "mse by hand": ("square", "pow", "**"),
    "l1": ("l1_loss", "L1Loss", "abs"),
    "huber": ("huber_loss", "smooth_l1_loss", "HuberLoss", "SmoothL1Loss"),
    "kl_div": ("kl_div", "KLDivLoss"),
    "softmax": ("softmax", "Softmax"),
    "log_softmax": ("log_softmax", "LogSoftmax"),
    "sigmoid": ("sigmoid", "Sigmoid"),
    "tanh": ("tanh", "Tanh"),
    "relu": ("relu", "ReLU"),
}

Stack = list[tuple[CodeType, int]]
"""Code and its current line, innermost first."""


class _Call(NamedTuple):
    """One call of a module."""

    first_node: int
    """The sequence number of the first autograd node that was made after the call began."""
    kind: type
    stack: Stack


class SequenceCall(NamedTuple):
    """A call of a recurrent or attention layer, with the shape of its input."""

    kind: str
    shape: list[int]
    stack: Stack


class Calls:
    """What is kept of the module calls in one forward pass, to find the user's lines from."""

    def __init__(self) -> None:
        self.first_layer: weakref.ref[Any] | None = None
        """The first module with parameters of its own."""
        self.first_stack: Stack = []
        self.layers: deque[tuple[weakref.ref[Any], Stack]] = deque(maxlen=_LAST_CALLS)
        """The last few modules with parameters of their own."""
        self.sequence_call: SequenceCall | None = None
        """The first call of a layer that takes the second axis for the batch."""
        self._last: deque[_Call] = deque(maxlen=_LAST_CALLS)
        self._constructors: dict[CodeType, None] = {}

    def note(self, module: Any, first_input: Any) -> None:
        stack = current_stack()
        self._last.append(_Call(torch._C._autograd._get_sequence_nr(), type(module), stack))
        if attributes(module).get("_modules"):
            constructor = vars(type(module)).get("__init__")
            if type(constructor) is FunctionType:
                self._constructors[constructor.__code__] = None
        if own_weights(module):
            self.layers.append((weakref.ref(module), stack))
            if self.first_layer is None:
                self.first_layer = weakref.ref(module)
                self.first_stack = stack
        is_sequence_first = _is_sequence_first(module)
        if is_sequence_first and self.sequence_call is None and type(first_input) is torch.Tensor:
            with torch._C.DisableTorchFunction():
                if first_input.dim() == 3 and not first_input.is_nested:
                    shape = list(first_input.shape)
                    self.sequence_call = SequenceCall(type(module).__name__, shape, stack)

    def line_of_loss(self, function: str, node: Any, at_backward: Stack) -> Frame | None:
        call = self._call_before(node)
        if call and call.kind.__name__ in _NAMES[function]:
            return users_line(call.stack)
        stacks = [call.stack if call else [], at_backward]
        return _named_in(stacks, _NAMES[function]) or users_line(at_backward)

    def line_of_activation(self, function: str, node: Any) -> Frame | None:
        """The user's line that applies an activation. For a module it is the line that made it, where it is removed."""
        call = self._call_before(node)
        if call is None:
            return None
        name = call.kind.__name__
        if name not in _NAMES[function]:
            return _named_in([call.stack], _NAMES[function])
        running = [code for code, _ in call.stack]
        for code in [*reversed(self._constructors), *running]:
            lines = _lines_with(code, (name,))
            if lines:
                return Frame(code.co_filename, max(lines), code.co_name)
        return users_line(call.stack)

    def _call_before(self, node: Any) -> _Call | None:
        number = node._sequence_nr()
        return next((call for call in reversed(self._last) if call.first_node <= number), None)


def _is_sequence_first(module: Any) -> bool:
    return is_a(module, _SEQUENCE_LAYERS) and attributes(module).get("batch_first") is False


def current_stack() -> Stack:
    stack: Stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(stack) < _DEEPEST:
        stack.append((frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def users_line(stack: Stack) -> Frame | None:
    frames = [Frame(code.co_filename, line, code.co_name) for code, line in reversed(stack)]
    return user_frame(frames)


def line_with(names: tuple[str, ...]) -> Frame | None:
    """A line with one of these names, in the user's code that is running now."""
    return _named_in([current_stack()], names)


def _named_in(stacks: Iterable[Stack], names: tuple[str, ...]) -> Frame | None:
    """The line with one of these names that comes next in the innermost code, or else came last.

    A helper that has returned is on no stack. It is found where it was defined, those that are called by name first.
    """
    running: Stack = []
    for stack in stacks:
        running += [entry for entry in stack if users_line([entry])]
    called: set[str] = set()
    for code, _ in running:
        called.update(code.co_names)
    for outer, current in running:
        helpers = sorted(_defined_in(outer), key=lambda helper: helper.co_name not in called)
        for code in [outer, *helpers]:
            lines = _lines_with(code, names)
            if lines:
                line = min((line for line in lines if line >= current), default=max(lines))
                return Frame(code.co_filename, line, code.co_name)
    return None


def _defined_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from _defined_in(constant)


@functools.lru_cache(maxsize=256)
def _lines_with(code: CodeType, names: tuple[str, ...]) -> list[int]:
    """The lines of this code that use one of the names. A library's code has none."""
    may_have_them = "**" in names or not set(names).isdisjoint(code.co_names)
    if not may_have_them or users_line([(code, 0)]) is None:
        return []
    lines = []
    for instruction in dis.get_instructions(code):
        if instruction.argrepr == "**":
            word = "**"
        elif instruction.opcode in dis.hasname and instruction.opname != "IMPORT_FROM":
            word = instruction.argval
        else:
            continue
        if word in names and instruction.positions:
            lines.append(instruction.positions.lineno or code.co_firstlineno)
    return lines
