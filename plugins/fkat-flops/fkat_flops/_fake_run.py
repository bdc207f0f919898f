"""Counts a graph that Dynamo captured, by running it on fake tensors: shapes without data.

Only torch's own functions are run. The job's code, weights, buffers and random numbers are out of reach.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Interpreter
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fkat_core.toolkit import start_thread
from fkat_flops._count import Count
from fkat_flops._operators import is_matmul_like
from fkat_flops._tracer import Tracer

_SAFE_MODULES = {"torch", "_operator", "operator", "builtins", "math", "einops"}
# Functions that change a setting of the whole process.
_SETTINGS = re.compile(r"_sdpa_kernel$|_?set_(?!.*(grad|autocast))|.*manual_seed")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class NotCountable(Exception):
    """A graph cannot be counted. The message completes a sentence that begins with "the graph"."""


class _Tensor(NamedTuple):
    """What is needed to make a fake copy of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    number: float | None
    """The tensor's value, if it stands for a Python float. Dynamo passes one that varies as a tensor on the host."""

    def fake(self) -> torch.Tensor:
        if self.number is not None:
            return torch.tensor(self.number, dtype=self.dtype)
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)
        with torch.enable_grad():
            tensor.requires_grad_(self.requires_grad)
            return tensor if self.is_leaf else tensor.clone()


class _Unsupported(NamedTuple):
    """Stands for an input of which no fake copy can be made."""

    kind: str


class Call(NamedTuple):
    """All that decides a graph's count. It refers to none of the job's tensors."""

    graph: GraphModule
    inputs: tuple[Any, ...]
    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def of(cls, graph: GraphModule, args: Sequence[Any]) -> Self:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return cls(graph, tuple(map(_describe, args)), torch.is_grad_enabled(), autocast)


def may_multiply(graph: GraphModule) -> bool:
    """Whether the graph may hold a matrix product. A compiled optimizer's thousands of operators, say, have none."""
    return any(_is_opaque(node) or is_matmul_like(_name(node)) for node in _calls(graph))


def count(call: Call, outputs_with_gradients: tuple[int, ...]) -> tuple[Count, Count]:
    """The counts of the forward pass, and of a backward pass from these outputs."""
    for given in call.inputs:
        if isinstance(given, _Unsupported):
            raise NotCountable(f"takes a {given.kind}")
    for node in _calls(call.graph):
        if _is_opaque(node):
            raise NotCountable(f"calls {_name(node)}")
    outcome: list[tuple[Count, Count] | Exception] = []

    def run() -> None:
        try:
            outcome.append(_run(call, outputs_with_gradients))
        except Exception as error:
            outcome.append(error)

    # A new thread has none of the job's modes and hooks, and takes with it whatever state the graph leaves behind.
    thread = start_thread("flops-graph", run)
    try:
        thread.join()
    finally:
        thread.join()  # even if a signal's handler has raised, as torch keeps a few flags for all threads
    result = outcome.pop()
    if isinstance(result, NotCountable):
        raise NotCountable(str(result))
    if isinstance(result, Exception):
        raise NotCountable(f"does not run on fake tensors ({type(result).__name__})")
    return result


def _run(call: Call, outputs_with_gradients: tuple[int, ...]) -> tuple[Count, Count]:
    tracer = Tracer(counts_fakes=True)
    _choose_gpu(call)
    with FakeTensorMode(), torch.autograd.set_multithreading_enabled(False):
        inputs = [given.fake() if isinstance(given, _Tensor) else given for given in call.inputs]
        tracer.start()
        try:
            outputs = _forward(call, inputs)
            forward = tracer.take()
            used = [outputs[index] for index in outputs_with_gradients]
            if used:
                torch.autograd.backward(used, [torch.empty_like(output) for output in used])
            return forward, tracer.take()
        finally:
            tracer.stop()


def _choose_gpu(call: Call) -> None:
    """Switch to the GPU of the call's inputs. A new thread starts on GPU 0, and would make a context there."""
    for given in call.inputs:
        if isinstance(given, _Tensor) and given.device.type == "cuda":
            torch.cuda.set_device(given.device)
            return


def _forward(call: Call, inputs: list[Any]) -> list[Any]:
    with torch.set_grad_enabled(call.has_grad), contextlib.ExitStack() as autocast:
        for device, dtype in call.autocast:
            autocast.callback(torch.set_autocast_enabled, device, False)
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, dtype)
        # Cached casts are shared by all threads, and leaving the outermost autocast block would clear them.
        torch.set_autocast_cache_enabled(False)
        torch.autocast_increment_nesting()
        return tree_leaves(_Runner(call.graph).run(*inputs))


class _Runner(Interpreter):
    """Runs a graph with fake copies of its constants, and skips the calls that would affect the job."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, torch.Tensor):
            return _describe(found).fake()
        return _Subgraph(found) if isinstance(found, GraphModule) else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            return _HIGHER_ORDER[target.__name__](*args, **kwargs)
        is_setter = _SETTINGS.match(getattr(target, "__name__", ""))
        if is_setter and not any(map(torch.is_tensor, args)):
            return None
        if target is torch.amp.autocast_mode._enter_autocast and len(args) > 3:
            args = (*args[:3], False)  # cache_enabled
        return target(*args, **kwargs)


class _Subgraph(NamedTuple):
    """The body of a higher-order operator, which `_Runner` runs too."""

    graph: GraphModule

    def __call__(self, *args: Any) -> Any:
        return _Runner(self.graph).run(*args)


def _checkpoint(body: _Subgraph, *args: Any, **options: Any) -> Any:
    if "_checkpoint_context_fn" in body.graph.meta:
        raise NotCountable("has a checkpoint with a context_fn")
    use_reentrant = bool(options.get("use_reentrant"))
    return checkpoint(body, *args, use_reentrant=use_reentrant, preserve_rng_state=False)


def _flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    """Run plain attention in place of flex attention. They count the same, as a mask takes nothing off."""
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    statistic = result.sum(-1).float()
    return result, statistic, statistic.detach()


def _custom_function(forward: _Subgraph, backward: _Subgraph, *args: Any, **options: Any) -> Any:
    apply = torch.ops.higher_order.autograd_function_apply
    return apply(forward.graph, backward.graph, *args, **options)


_HIGHER_ORDER: dict[str, Any] = {
    "tag_activation_checkpoint": _checkpoint,
    "flex_attention": _flex_attention,
    "autograd_function_apply": _custom_function,
    "invoke_subgraph": lambda body, _, *args: body(*args),
    "triton_kernel_wrapper_mutation": lambda *args, **kwargs: None,
}


def _calls(graph: GraphModule) -> Iterator[torch.fx.Node]:
    for part in graph.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


def _name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_opaque(node: torch.fx.Node) -> bool:
    """Whether the node calls a module, code that Dynamo has let in unread, or data-dependent control flow."""
    target = node.target
    if node.op != "call_function":
        return node.op == "call_module"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return False
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.__name__ not in _HIGHER_ORDER
    module = getattr(target, "__module__", None)
    if not module:  # a method of a built-in class
        module = getattr(target, "__objclass__", object).__module__
    package = module.partition(".")[0]
    return package not in _SAFE_MODULES or "trampoline" in getattr(target, "__name__", "")


def _describe(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if type(value) not in _PLAIN_TENSORS or value.layout != torch.strided or value.is_nested:
        return _Unsupported(type(value).__name__)
    is_host_double = not value.dim() and value.is_cpu and value.dtype == torch.float64
    is_number = is_host_double and not value.requires_grad
    return _Tensor(
        shape=tuple(value.shape),
        stride=value.stride(),
        dtype=value.dtype,
        device=value.device,
        requires_grad=value.requires_grad,
        is_leaf=value.is_leaf,
        number=value.item() if is_number else None,
    )
