"""Keeps our dispatch mode from changing how autograd adds up gradients.

Under any mode, the gradients of a tensor that was used twice are added out of place. For tied embeddings, that
is one more copy of the model's largest matrix, at the moment when memory is fullest.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

_LARGE = 100_000  # elements
_MAX_NODES = 10_000  # torch frees the nodes that Python has seen recursively, and a long chain overflows the stack


class InPlaceSums:
    """Takes our mode off the stack after each autograd node whose result goes into a large sum.

    Autograd restores the mode stack after each node.
    """

    def __init__(self, leave_mode_stack: Callable[..., None]) -> None:
        self._leave_mode_stack = leave_mode_stack
        self._task = -1
        self._visited: set[int] = set()
        self._handles: list[Any] = []

    def prepare(self, task: int) -> None:
        """Hook the graph behind the running node, if that is new. Call this for each operator of a backward pass."""
        if task > self._task:  # a pass that began earlier is one that this is nested in
            self._task = task
            self._visited.clear()
        if len(self._visited) >= _MAX_NODES:
            return
        root = torch._C._current_autograd_node()
        if root is None or root._sequence_nr() in self._visited:
            return
        summed = set()
        for (receiver, slot), senders in self._senders_from(root).items():
            if len(senders) > 1 and _is_large(receiver, slot):
                summed.update(senders)
        for node in summed:
            if node.name() != "CompiledFunctionBackward":  # a hook would keep the gradients that it frees early
                self._handles.append(node.register_hook(self._leave_mode_stack))

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _senders_from(self, root: Any) -> dict[tuple[Any, int], list[Any]]:
        """Walk the graph, and find for each input of each node the nodes that send it a gradient."""
        senders: dict[tuple[Any, int], list[Any]] = {}
        self._visited.add(root._sequence_nr())
        waiting = [root]
        while waiting and len(self._visited) < _MAX_NODES:
            node = waiting.pop()
            for receiver, slot in node.next_functions:
                if receiver is None:
                    continue
                senders.setdefault((receiver, slot), []).append(node)
                if receiver.next_functions and receiver._sequence_nr() not in self._visited:
                    self._visited.add(receiver._sequence_nr())
                    waiting.append(receiver)
        return senders


def _is_large(node: Any, slot: int) -> bool:
    gradient = node._input_metadata[slot]
    return not gradient.is_nested_tensor and math.prod(gradient.shape) >= _LARGE
