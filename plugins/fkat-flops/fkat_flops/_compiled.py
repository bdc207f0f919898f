"""Notes which compiled graphs run, and with which shapes, while they run exactly as they would without us.

Fused kernels and CUDA graphs bypass the dispatcher, so each call is counted later from the graph that Dynamo captured.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import CleanupManager
from torch.utils._pytree import tree_leaves

from fkat_core.toolkit import is_capturing, never_compiled, reraise_if_from_handler, wrap
from fkat_flops import _fake_run
from fkat_flops._count import Count

_PREFIX = "__compiled_fn"  # of the globals through which Dynamo's bytecode calls a graph


@attrs.define
class _Pass:
    """One forward or backward pass through a compiled graph."""

    call: _fake_run.Call
    outputs_with_gradients: tuple[int, ...] | None = None
    """None in a forward pass."""
    seen: Count = attrs.field(factory=Count)
    """The operators that it dispatched, which stand in if the graph cannot be counted."""


class CompiledCalls:
    """Wraps each compiled graph while a window is open, and counts the passes that went through it."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []
        self._forward: _Pass | None = None
        self._backward: dict[int, _Pass] = {}  # by the number of its autograd node
        # A pass's count, or the reason why it cannot be counted.
        self._counts: dict[tuple[_fake_run.Call, tuple[int, ...] | None], Count | str] = {}
        self._undo: list[Callable[[], object]] = []
        self._is_following = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        def follow(args: tuple[Any, ...], outcome: object) -> None:
            graph, name = args[:2]
            self._follow_global(graph.global_scope, name)

        self._is_following = True
        try:
            with wrap(OutputGraph, "install_global_unsafe", after=follow):
                self._follow_earlier_graphs()
                yield
        finally:
            self._is_following = False
            while self._undo:
                self._undo.pop()()

    def seen_by_current_pass(self) -> Count | None:
        """The count to which the running operator belongs if compiled code has called it, or else None."""
        current = self._forward
        if current is None and self._backward:
            node = torch._C._current_autograd_node()
            if node is not None:
                current = self._backward.get(node._sequence_nr())
        return current.seen if current else None

    def take(self) -> Count:
        """The count of the passes since the last call."""
        passes = self._passes
        self._passes = []
        self._backward = {}
        total = Count()
        # Backward passes first, as counting one also counts its forward pass.
        for finished in sorted(passes, key=_is_forward):
            total += self._count_of(finished)
        return total

    def _count_of(self, finished: _Pass) -> Count:
        key = (finished.call, finished.outputs_with_gradients)
        # Even fake tensors allocate on the device once, which the capture of a CUDA graph forbids.
        if key not in self._counts and not is_capturing():
            self._count(finished.call, finished.outputs_with_gradients)
        found = self._counts.get(key, "ran while a CUDA graph was captured")
        if isinstance(found, Count):
            return found
        return attrs.evolve(finished.seen, gaps=frozenset([found]))

    def _count(self, call: _fake_run.Call, outputs: tuple[int, ...] | None) -> None:
        forward: Count | str
        backward: Count | str
        try:
            forward, backward = _fake_run.count(call, outputs or ())
        except _fake_run.NotCountable as reason:
            forward = str(reason)
            backward = str(reason)
        self._counts[call, outputs] = backward
        self._counts[call, None] = forward

    def _follow_earlier_graphs(self) -> None:
        """Wrap the graphs that are compiled already. Dynamo has a cleanup hook for each global that it installs."""
        for hooks in list(CleanupManager.instance.values.values()):
            for hook in hooks:
                self._follow_global(getattr(hook, "scope", {}), getattr(hook, "name", ""))

    def _follow_global(self, scope: dict[str, Any], name: str) -> None:
        if not (self._is_following and name.startswith(_PREFIX) and name in scope):
            return
        compiled = scope[name]
        if not isinstance(compiled, torch.nn.Module):
            self._follow(scope, name)
            return
        for part in compiled.modules():  # under DDP, a graph is cut into parts that are compiled one by one
            if "submod" in vars(part):
                self._follow(vars(part), "submod")

    def _follow(self, scope: dict[str, Any], name: str) -> None:
        compiled = scope[name]
        # AOTAutograd lends its result the source graph's methods. Other backends dispatch the graph's operators.
        graph = getattr(getattr(compiled, "zero_grad", None), "__self__", None)
        if not isinstance(graph, torch.fx.GraphModule) or not _fake_run.may_multiply(graph):
            return

        @functools.wraps(compiled)
        @never_compiled
        def followed(*args: Any) -> Any:
            if not self._is_following or self._forward or torch.compiler.is_compiling():
                return compiled(*args)
            current = _Pass(_fake_run.Call.of(graph, args))
            first_node = torch._C._autograd._get_sequence_nr()
            try:
                self._forward = current
                outputs = compiled(*args)
            finally:
                self._forward = None
            self._passes.append(current)
            try:
                self._await_backward(current.call, outputs, first_node)
            except Exception as error:  # we are inside the job's forward. Its backward's operators are still seen
                reraise_if_from_handler(error)
            return outputs

        def restore() -> None:
            if scope.get(name) is followed:
                scope[name] = compiled

        self._undo.append(restore)
        scope[name] = followed

    def _await_backward(self, call: _fake_run.Call, outputs: Any, first_node: int) -> None:
        if _uses_compiled_autograd():  # it would compile our hook
            return
        node = None
        slots = {}  # for each output, where its gradient enters the node
        for index, output in enumerate(tree_leaves(outputs)):
            if not isinstance(output, torch.Tensor):
                continue
            edge = _edge_to_compiled_node(output, first_node)
            if edge:
                node, slot = edge
                slots[index] = slot
        if node is None:
            return
        number = node._sequence_nr()

        @never_compiled
        def before_backward(gradients: Any) -> None:
            used = tuple(index for index, slot in slots.items() if gradients[slot] is not None)
            current = _Pass(call, used)
            self._backward[number] = current
            self._passes.append(current)

        self._undo.append(node.register_prehook(before_backward).remove)


def _is_forward(finished: _Pass) -> bool:
    return finished.outputs_with_gradients is None


def _uses_compiled_autograd() -> bool:
    dynamo = torch._dynamo
    return dynamo.config.compiled_autograd or dynamo.compiled_autograd.compiled_autograd_enabled


def _edge_to_compiled_node(output: torch.Tensor, first_node: int) -> tuple[Any, int] | None:
    """The compiled graph's backward node behind an output, and the slot at which its gradient enters, or None.

    An output that is a view is made again outside the graph, a few nodes further on.
    """
    node: Any = output.grad_fn
    slot = output.output_nr
    while node is not None and node._sequence_nr() >= first_node and node.next_functions:
        if node.name() == "CompiledFunctionBackward":
            return node, slot
        node, slot = node.next_functions[-1]
    return None
