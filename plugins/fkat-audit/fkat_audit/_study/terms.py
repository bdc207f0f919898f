"""Describes the loss functions of a graph, and the model under them."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from fkat_audit._study import loss_graph
from fkat_audit._study.calls import Calls, Stack
from fkat_audit._study.loss_graph import COPYING, LAYERS, REARRANGING, Term
from fkat_audit._study_facts import Activation, LossTerm, Structure
from fkat_core import Budget, Frame
from fkat_torch.copies import Copies, Samples
from fkat_torch.graphs import axis_of, nodes_under, operation, saved, shape_of, sources
from fkat_torch.tensors import unobserved

LineOf = Callable[[Frame | None], str | None]

_FUNCTIONS = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Relu": "relu",
}
_CHOOSING = frozenset(["Gather", "Index", "Max", "Sum"])
_LINEAR = LAYERS | REARRANGING | COPYING | {"AccumulateGrad", "Add", "Cat", "Mean", "NativeDropout"}
_SQUASHING = {"Sigmoid": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
_MOST_SQUASHED = 8
_NEAR_ITS_END = 0.01


def describe_term(term: Term, calls: Calls, at_backward: Stack, line_of: LineOf) -> LossTerm:
    head = loss_graph.head_of(term)
    is_squared_by_hand = term.is_by_hand and term.function == "mse"
    written_as = "mse by hand" if is_squared_by_hand else term.function
    line = calls.line_of_loss(written_as, term.node, at_backward)
    is_regression = term.function in ("mse", "l1", "huber")
    activations = []
    for node, is_rearranged in head.activations:
        function = _FUNCTIONS[operation(node)]
        axis = axis_of(node) if "softmax" in function else None
        own_line = line_of(calls.line_of_activation(function, node) or line)
        activations.append(Activation(function, shape_of(node), axis, is_rearranged, own_line))
    return LossTerm(
        function=term.function,
        line=line_of(line),
        is_minimized=term.is_minimized,
        shape=loss_graph.compared_shape(term),
        output_shape=loss_graph.output_shape(term),
        is_target_repeated=_is_target_repeated(term),
        is_swapped=term.is_swapped,
        is_chosen=is_regression and not _CHOOSING.isdisjoint(head.operations),
        activations=activations,
        follows_a_layer=head.operations[-1] in LAYERS,
        has_one_score=shape_of(head.source)[1:2] == [1],
    )


def read_structure(term: Term, copies: Copies, then: Callable[[Structure], None]) -> None:
    """Describe the model from the graph under a loss, and have `then` called with that.

    The fields that only the modules can tell are left blank.
    """
    head = {node for node, _ in loss_graph.head_of(term).activations}
    nodes = [node for node in islice(nodes_under(term.output), Budget.tensors) if node not in head]
    operations = [operation(node) for node in nodes]
    is_whole = len(nodes) + len(head) < Budget.tensors
    squashed = [node for node, name in zip(nodes, operations, strict=True) if name in _SQUASHING]
    squashed = squashed[-_MOST_SQUASHED:]
    ends = [_SQUASHING[operation(node)] for node in squashed]
    structure = Structure(
        linear_layers=_count_layers(nodes),
        is_linear=is_whole and all(map(_is_linear, nodes)),
        has_normalization=any("Norm" in name for name in operations),
        saturated=0.0,
        dropout=0.0,
        sequence_layer=None,
        line=None,
        softmax_over_batch=_softmax_over_batch(nodes, loss_graph.compared_shape(term)),
    )

    def see(samples: Samples) -> None:
        shares = []
        for sample, (low, high) in zip(samples, ends, strict=True):
            if sample:
                saturated = sum(min(value - low, high - value) < _NEAR_ITS_END for value in sample)
                shares.append(saturated / len(sample))
        then(structure._replace(saturated=max(shares, default=0.0)))

    with unobserved():
        copies.read([saved(node, "result") for node in squashed], see)


def _count_layers(nodes: list[Any]) -> int:
    """Count the linear layers and convolutions. All those that no other one feeds count as one."""
    layers = [node for node in nodes if operation(node) in LAYERS]
    fed = [layer for layer in layers if _is_fed_by_a_layer(layer)]
    return len(fed) + 1 if layers else 0


def _is_fed_by_a_layer(node: Any) -> bool:
    return any(operation(source) in LAYERS for source in islice(nodes_under(node), 1, Budget.tensors))


def _softmax_over_batch(nodes: list[Any], compared: list[int]) -> list[int] | None:
    for node in nodes:
        if operation(node) == "Softmax" and axis_of(node) == 0:
            shape = shape_of(node)
            if len(shape) > 1 and shape[:1] == compared[:1]:
                return shape
    return None


def _is_linear(node: Any) -> bool:
    """Whether the node is linear. A product with something that has no gradient, as in dropout, counts too."""
    return operation(node) in _LINEAR or (operation(node) == "Mul" and len(sources(node)) == 1)


def _is_target_repeated(term: Term) -> bool:
    """Whether broadcasting repeats the target. For a difference by hand, that shows only if the output is too."""
    if term.function not in ("mse", "huber") or term.is_by_hand:
        return False
    with unobserved():
        target = saved(term.node, "self" if term.is_swapped else "target")
        if target is None:
            return False
        axes = zip(target.shape, target.stride(), strict=True)
        strides = [stride for size, stride in axes if size > 1]
    return any(strides) and not all(strides)
