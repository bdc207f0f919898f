"""Which modules run in an audited batch, in which mode and on what, as seen by one global hook."""

import sys
from collections.abc import Callable
from typing import Any

import attrs
import torch

from fkat_core import Frame, frames_of, user_frame
from fkat_torch.models import is_training, own_weights
from fkat_torch.module_calls import ModuleCalls
from fkat_torch.objects import ByIdentity, is_a

_MAX_CALLS = 5000
_MAX_STACKS = 16


@attrs.frozen
class Call:
    """A call of a module that has parameters of its own, while gradients were enabled."""

    module: int
    constant_input: int | None
    """Identifies the storage of its first input, if that has floating-point numbers and is in no graph."""
    frame: Frame | None


class ForwardWatch:
    """Between `start` and `stop`, notes each module that is called with gradients enabled."""

    def __init__(self) -> None:
        self.modules: ByIdentity[bool] = ByIdentity()
        """All that have run with gradients enabled, each after the one that called it."""
        self.ran_in_training: set[int] = set()
        self.calls: list[Call] = []
        self.on_inputs: Callable[[list[Any]], None] | None = None
        """Gets the tensors of the next call that has any."""
        self.on_call: Callable[[Any, tuple[Any, ...]], None] | None = None
        """Gets each module with its arguments."""
        self._stacks = 0
        self._module_calls = ModuleCalls(self._note)

    def start(self) -> None:
        self._module_calls.start()

    def stop(self) -> None:
        self._module_calls.stop()

    def take_calls(self) -> list[Call]:
        calls = self.calls
        self.calls = []
        self._stacks = 0
        return calls

    def _note(self, module: Any, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled() or len(self.calls) >= _MAX_CALLS:
            return
        if not self.modules.get(module):
            self.modules.set(module, True)
        if is_training(module):
            self.ran_in_training.add(id(module))
        if self.on_inputs:
            tensors = [argument for argument in args if is_a(argument, torch.Tensor)]
            if tensors:
                on_inputs = self.on_inputs
                self.on_inputs = None
                on_inputs(tensors)
        if self.on_call:
            self.on_call(module, args)
        if own_weights(module):
            address = _constant_address(args[0]) if args else None
            frame = None
            if address and self.calls and self._stacks < _MAX_STACKS:
                self._stacks += 1
                frame = user_frame(frames_of(sys._getframe()))
            self.calls.append(Call(id(module), address, frame))


def _constant_address(value: Any) -> int | None:
    if type(value) is not torch.Tensor:
        return None
    with torch._C.DisableTorchFunction():
        is_constant = value.is_floating_point() and not value.requires_grad
        has_address = is_constant and torch._C._has_storage(value)
        return value.untyped_storage()._cdata if has_address else None
