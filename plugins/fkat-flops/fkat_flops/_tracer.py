"""Counts each operator as it runs.

torch's own FlopCounterMode decomposes operators, which changes the gradients of SiLU and Mish.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey

from fkat_core.toolkit import reraise_if_from_handler, wrap
from fkat_flops._backward import InPlaceSums
from fkat_flops._count import Count
from fkat_flops._operators import flops_of, is_matmul_like
from fkat_torch import models, versions
from fkat_torch.dispatch import Observer
from fkat_torch.tensors import local, unobserved

_PRECISIONS = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float64: "fp64",
}


class _Description(NamedTuple):
    """An operator's full name, and whether that suggests a matrix product."""

    name: str
    is_matmul_like: bool


class Tracer(Observer):
    """A dispatch mode that adds up the FLOPs and calls of the operators that run under it."""

    def __init__(
        self,
        elsewhere: Callable[[], Count | None] | None = None,
        counts_fakes: bool = False,
    ) -> None:
        """If `elsewhere` returns a count, the running operator is added to that instead of to this tracer's."""
        super().__init__(sees_fake_tensors=counts_fakes)
        self._elsewhere = elsewhere
        self._counts_fakes = counts_fakes
        self._sums = InPlaceSums(self.leave_stack)
        self._count = Count()

    def giving_way_to_profilers(
        self,
        rivals: list[object],
    ) -> contextlib.AbstractContextManager[object]:
        """Stop, and add to `rivals`, if torch's profiler is running or starts while the result is open."""
        module: Any = torch.autograd.profiler

        def give_way(*_: object) -> None:
            rivals.append(module)
            self.stop()

        if module._is_profiler_enabled:
            give_way()
        return wrap(module, "_run_on_profiler_start", give_way)

    def take(self) -> Count:
        """What has been counted since the last call."""
        count = self._count
        self._count = Count()
        self._sums.release()
        return count

    def stop(self, may_leave: bool = True) -> bool:
        self._sums.release()
        return super().stop(may_leave)

    def observe(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        task = torch._C._current_graph_task_id()
        if task != -1 and not self._counts_fakes:
            self._keep_sums_in_place(task)
        is_overload = isinstance(operator, torch._ops.OpOverload)
        if is_overload and _hides_products(operator) and _are_dense(args):
            try:
                torch._C._push_on_torch_dispatch_stack(self)
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        result = run()
        self._record(operator, args, kwargs, result)
        return result

    def _record(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        name, matmul_like = _describe(operator)
        if name == "prim.device":  # how a fake tensor is asked for its device
            return
        count = self._elsewhere() if self._elsewhere else None
        if count is None:
            count = self._count
        count.calls[name] += 1
        try:
            with torch._C.DisableTorchFunction():
                flops = flops_of(operator, args, kwargs, result)
                if flops and _are_strided(args):
                    count.by_hardware[_hardware(name, args)] += flops
                    count.flops[name] += flops
                    return
        except Exception as error:  # a formula that does not fit this call must not fail the job
            reraise_if_from_handler(error)
            flops = None
        if matmul_like and flops != 0:
            count.unknown[name] += 1

    def _keep_sums_in_place(self, task: int) -> None:
        try:
            self._sums.prepare(task)
        except Exception as error:  # a node of a kind that hides its edges costs memory, and no more
            reraise_if_from_handler(error)


def hardware_of_weights(model: Any) -> dict[tuple[str, str], int]:
    """The device and precision of the first weight, for when no operator was counted.

    The result is empty for a weight in fp32, as autocast may be on.
    """
    with unobserved():
        weights = next(map(local, models.parameters_of(model)), None)
        if weights is None or weights.dtype == torch.float32:
            return {}
        return {_hardware("", [weights]): 1}


@functools.cache
def _describe(operator: Any) -> _Description:
    name = getattr(operator, "overloadpacket", operator).__name__
    may_multiply = is_matmul_like(name) or operator.namespace == "higher_order"
    return _Description(f"{operator.namespace}.{name}", may_multiply)


@functools.cache
def _hides_products(operator: Any) -> bool:
    """Whether the operator only calls others, which may be products that we count.

    In inference mode, `linear`, `conv2d` and the like reach a dispatch mode whole.
    """
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    own_kernels = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    if not has_kernel(DispatchKey.CompositeImplicitAutograd) or any(map(has_kernel, own_kernels)):
        return False
    return _describe(operator).is_matmul_like or operator.namespace != "aten"


def _are_strided(args: Sequence[Any]) -> bool:
    return not any(isinstance(arg, torch.Tensor) and arg.layout != torch.strided for arg in args)


def _are_dense(args: Sequence[Any]) -> bool:
    tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
    return not any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors)


def _hardware(name: str, args: Sequence[Any]) -> tuple[str, str]:
    """The name of the device on which an operator runs, and its precision."""
    operands = [arg for arg in args[:2] if isinstance(arg, torch.Tensor)]
    operand = operands[-1]  # the first may be a bias
    precision = _PRECISIONS.get(operand.dtype) or str(operand.dtype).removeprefix("torch.")
    if precision.startswith("float8"):
        precision = "fp8"  # its formats share one peak
    if not operand.is_cuda:
        return operand.device.type, precision
    if precision == "fp32" and versions.uses_tf32(in_convolutions="conv" in name):
        precision = "tf32"
    return torch.cuda.get_device_name(operand.device), precision
