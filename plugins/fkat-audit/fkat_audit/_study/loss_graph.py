"""Finds the loss functions in a loss's graph, be they modules, functions or written out by hand."""

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

from fkat_torch.graphs import nodes_under, operation, saved, shape_of, sources
from fkat_torch.scalars import number_in
from fkat_torch.tensors import unobserved

LAYERS = frozenset(["Addmm", "Mm", "Linear", "Convolution"])
REARRANGING = frozenset(
    [
        *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T"),
        *("Slice", "Select", "Index", "Expand"),
    ]
)
COPYING = frozenset(["ToCopy", "Clone", "Alias"])
_ACTIVATIONS = frozenset(["Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Relu"])
_FUNCTIONS = {
    "NllLoss": "nll",
    "NllLoss2D": "nll",
    "CtcLoss": "ctc",
    "CudnnCtcLoss": "ctc",
    "BinaryCrossEntropy": "bce",
    "BinaryCrossEntropyWithLogits": "bce_with_logits",
    "MseLoss": "mse",
    "SmoothL1Loss": "huber",
    "HuberLoss": "huber",
}
_COMBINING = COPYING | {"Add", "Mean", "Sum", "Stack", "Sqrt", "View", "Squeeze"}
_MOST_NODES = 64
_MOST_TERMS = 8


class Term(NamedTuple):
    """A loss `function`, whose `node` compares the result of the node `output` with a target."""

    function: str
    node: Any
    output: Any
    is_minimized: bool
    is_by_hand: bool = False
    """It is a difference that is squared or made absolute, so the graph does not keep its target."""

    @property
    def is_swapped(self) -> bool:
        return self.node.next_functions[0][0] is None


class Head(NamedTuple):
    """The way from the model's last layer to a loss function."""

    activations: list[tuple[Any, bool]]
    """The last one first, each with whether its result is rearranged."""
    operations: list[str]
    """The operations of all its nodes, down to the first that is no activation and does not only move numbers."""
    source: Any
    """That last node."""


class Loss(NamedTuple):
    """The loss functions that a loss is made of."""

    terms: list[Term]
    has_other_parts: bool
    """Something else is minimized too, or a term is weighted or negated."""

    @property
    def main_term(self) -> Term | None:
        return next((term for term in self.terms if term.is_minimized), None)


def read_loss(root: Any) -> Loss:
    """Find the loss functions in the graph under `root`, which is the loss's `grad_fn`."""
    terms: list[Term] = []
    other_parts = []
    waiting = deque([(root, True)])
    seen = {root}
    while waiting and len(seen) < _MOST_NODES and len(terms) < _MOST_TERMS:
        node, is_minimized = waiting.popleft()
        term = _term_at(node, is_minimized)
        if term is not None:
            terms.append(term)
            continue
        if is_minimized and not _only_combines(node):
            other_parts.append(node)
            is_minimized = False
        if operation(node) not in LAYERS:
            unseen = [source for source in sources(node) if source not in seen]
            seen.update(unseen)
            waiting += [(source, is_minimized) for source in unseen]
    has_other_parts = any(not _smooths_labels(part, terms) for part in other_parts)
    return Loss(terms, has_other_parts)


def head_of(term: Term) -> Head:
    activations = []
    operations = []
    node = term.output
    is_rearranged = False
    while True:
        name = operation(node)
        operations.append(name)
        if name in _ACTIVATIONS:
            activations.append((node, is_rearranged))
        elif name in REARRANGING:
            is_rearranged = True
        elif name not in COPYING:
            return Head(activations, operations, node)
        node = sources(node)[0]


def output_shape(term: Term) -> list[int]:
    """The shape of the model's output, before it was broadcast."""
    is_expanded = operation(term.output) == "Expand"
    if is_expanded:
        return _shape_from(term.output)
    return _shape_from(sources(term.node)[0] if term.is_by_hand else term.node)


def compared_shape(term: Term) -> list[int]:
    return shape_of(sources(term.node)[0]) if term.is_by_hand else _shape_from(term.node)


def _shape_from(node: Any) -> list[int]:
    """The shape of its first input that needs a gradient. It is unknown for one result of several."""
    source, number = next(edge for edge in node.next_functions if edge[0] is not None)
    return shape_of(source) if number == 0 else []


def _only_combines(node: Any) -> bool:
    if operation(node) in ("Mul", "Div"):
        return len(sources(node)) == 1 and not shape_of(node) and not _reverses_the_sign(node)
    return operation(node) in _COMBINING


def _reverses_the_sign(node: Any) -> bool:
    """Whether this product or quotient of a loss has a negative factor. One that lies on a device is not read."""
    if type(node).__name__ not in ("MulBackward0", "DivBackward0"):
        return False
    loss_comes_first = node.next_functions[0][0] is not None
    with unobserved():
        factor = saved(node, "other" if loss_comes_first else "self")
        return factor is not None and factor.is_cpu and number_in(factor) < 0


def _term_at(node: Any, is_minimized: bool) -> Term | None:
    name = operation(node)
    inputs = sources(node)
    if len(inputs) != 1:
        return None
    source = inputs[0]
    if name in _FUNCTIONS:
        return Term(_FUNCTIONS[name], node, source, is_minimized)
    if not is_minimized:
        return None
    if name in ("Pow", "Abs") and _has_one_source(source, "Sub"):
        function = "mse" if name == "Pow" else "l1"
        return Term(function, node, sources(source)[0], is_minimized, is_by_hand=True)
    if name == "Sub" and node.next_functions[0][0] is None and _has_one_source(source, "Mul"):
        return Term("kl_div", source, sources(source)[0], is_minimized)
    if name == "Neg" and operation(source) == "Sum":
        product = sources(source)[0]
        if _has_one_source(product, "Mul") and operation(sources(product)[0]) == "LogSoftmax":
            return Term("soft_nll", product, sources(product)[0], is_minimized)
    return None


def _has_one_source(node: Any, name: str) -> bool:
    return operation(node) == name and len(sources(node)) == 1


def _smooths_labels(part: Any, terms: list[Term]) -> bool:
    """Whether this node is label smoothing, which adds the mean of the log-probabilities that cross-entropy has."""
    log_softmaxes = set()
    for term in terms:
        for node, _ in head_of(term).activations:
            if operation(node) == "LogSoftmax":
                log_softmaxes.add(node)
    if operation(part) != "MaskedFill":
        return False
    return not log_softmaxes.isdisjoint(islice(nodes_under(part), 5))
