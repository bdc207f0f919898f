"""A dispatch mode that runs each operator as it is, so that the job's results stay the same to the bit."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fkat_core.toolkit import never_compiled
from fkat_torch import versions
from fkat_torch.dynamo import is_making_a_graph
from fkat_torch.tensors import unobserved

_torch: Any = torch._C

# With any mode on the stack torch takes another route through these, which rounds differently.
_MODE_SENSITIVE_IN_BACKWARD = frozenset(["prod", "cumprod", "_linalg_det", "_linalg_slogdet"])
_MODE_SENSITIVE_IN_FORWARD = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")
_NUMBER_TYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


class Observer(TorchDispatchMode):
    """A dispatch mode whose subclass sees each operator in `observe`.

    It may be started and stopped in different frames, whatever modes the job enters and leaves in between.
    """

    supports_higher_order_operators = True
    """`observe` gets `torch.cond` and its kin too."""

    def __init__(self, sees_fake_tensors: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sees_fake_tensors = sees_fake_tensors
        self._is_observing = False
        self._began_in_inference_mode = torch.is_inference_mode_enabled()
        self._sensitive_result: weakref.ref[torch.Tensor] | None = None

    def observe(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        """Call `run` once, and return its result. Nothing else may raise, as this is inside the job's operator."""
        return run()

    def hand_on(self, operator: Any) -> None:
        """Called instead of `observe` for an operator on a DTensor or a similar subclass.

        The subclass then runs operators on this rank's own tensors, and those do reach `observe`.
        """

    def start(self) -> None:
        """Start observing this thread. This goes beneath the job's modes, as each pops the top one when it ends."""
        versions.route_higher_order_operators(type(self))
        _set_stack([self, *_stack()])
        self._is_observing = True
        _shields.hold(self)

    def stop(self, may_leave: bool = True) -> bool:
        """Stop observing. False if the mode has to stay on the stack for now, and then call this again later.

        On leaving `inference_mode`, torch restores the dispatch keys that it found on entering. Had the mode gone
        in between, every operator would then fail for lack of it.
        """
        self._is_observing = False
        self._sensitive_result = None
        if not may_leave:
            return False
        if torch.is_inference_mode_enabled() and not self._began_in_inference_mode:
            return False
        self.leave_stack()
        _shields.release(self)
        return True

    @never_compiled
    def leave_stack(self, *_: object) -> None:
        """Take this mode off the stack. In a hook of an autograd node, autograd puts it back after that node."""
        _set_stack([mode for mode in _stack() if mode is not self])

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tell torch to compile as usual. Otherwise a compiled function called under this mode stays eager for good."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that, without spending seconds on importing Dynamo

    @never_compiled
    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_plain_operator = isinstance(func, torch._ops.OpOverload)
        arguments = _with_tensors_for_numbers(func, args) if is_plain_operator else args
        run = functools.partial(func, *arguments, **kwargs)
        if not self._is_observing or (not self._sees_fake_tensors and is_making_a_graph()):
            return run()
        if not is_plain_operator:
            return self.observe(func, args, kwargs, run)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            self.hand_on(func)
            return NotImplemented
        if self._sensitive_result is not None:
            self._hide_from_backward()
        result = self.observe(func, args, kwargs, run)
        name = func.overloadpacket.__name__
        if name in _MODE_SENSITIVE_IN_BACKWARD and args[0].requires_grad:
            self._sensitive_result = weakref.ref(_differentiable_part(name, result))
        return result

    def _hide_from_backward(self) -> None:
        """Leave the stack for the backward pass of the last sensitive operator, whose result has its node by now."""
        result = self._sensitive_result() if self._sensitive_result else None
        self._sensitive_result = None
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(self.leave_stack)


class _Shields:
    """Kernels that run the mode-sensitive operators with no observer on the stack. They exist while there is one."""

    def __init__(self) -> None:
        self._holders: set[int] = set()
        self._library: Any = None

    def hold(self, observer: Observer) -> None:
        self._holders.add(id(observer))
        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            for name in _MODE_SENSITIVE_IN_FORWARD:
                kernel = functools.partial(_run_unobserved, getattr(torch.ops.aten, name).default)
                self._library.impl(name, kernel, "AutogradCPU")
                self._library.impl(name, kernel, "AutogradCUDA")

    def release(self, observer: Observer) -> None:
        self._holders.discard(id(observer))
        if self._library is not None and not self._holders:
            self._library._destroy()
            self._library = None


def _differentiable_part(operator_name: str, result: Any) -> Any:
    """The result that has a gradient. The determinants return several tensors, and `slogdet` its sign first."""
    if operator_name == "_linalg_slogdet":
        return result[1]
    if operator_name == "_linalg_det":
        return result[0]
    return result


@never_compiled
def _run_unobserved(operator: Any, *args: Any, **kwargs: Any) -> Any:
    key = _torch.DispatchKey.CompositeImplicitAutograd
    run = functools.partial(operator._op_dk, key, *args, **kwargs)
    # These transforms take the other route anyway, and fail if the stack changes.
    if _torch._are_functorch_transforms_active():
        return run()
    modes = _stack()
    _set_stack([mode for mode in modes if not isinstance(mode, Observer)])
    try:
        return run()
    finally:
        _set_stack(modes)


def _with_tensors_for_numbers(operator: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with a tensor in place of each number where the operator needs one.

    A mode gets a number where torch had wrapped one in a tensor, and few operators take it back as such.
    """
    positions = [
        position
        for position in _tensor_positions(operator)
        if position < len(args) and type(args[position]) in _NUMBER_TYPES
    ]
    if not positions:
        return args
    restored = list(args)
    with unobserved():
        for position in positions:
            number = args[position]
            dtype = _NUMBER_TYPES[type(number)]
            restored[position] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
    return restored


@functools.cache
def _tensor_positions(operator: Any) -> list[int]:
    """The positions of the arguments that must be tensors."""
    if _torch._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return []
    return [
        position
        for position, argument in enumerate(operator._schema.arguments)
        if isinstance(argument.type, torch.TensorType)
    ]


def _stack() -> list[Any]:
    depth = _torch._len_torch_dispatch_stack()
    return [_torch._get_dispatch_stack_at(index) for index in range(depth)]


def _set_stack(modes: list[Any]) -> None:
    for _ in range(_torch._len_torch_dispatch_stack()):
        _torch._pop_torch_dispatch_stack(None)
    for mode in modes:
        _torch._push_on_torch_dispatch_stack(mode)


def _stop_in_child() -> None:
    """Stop all observers after a fork, or a DataLoader worker would be observed for its whole life."""
    for mode in _stack():
        if isinstance(mode, Observer):
            mode.stop()


_shields = _Shields()
os.register_at_fork(after_in_child=_stop_in_child)
