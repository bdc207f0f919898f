"""Scores a few of a batch's outputs against their targets, and works out what guessing would score.

The graph keeps both for the backward pass. So the job's own reduction, scaling and accumulation do not matter.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import attrs

from fkat_audit._pooling import pooled
from fkat_audit._study.figures import ELEMENTS, grid, rounded, values_of
from fkat_audit._study.loss_graph import Term
from fkat_audit._study_facts import Look, Targets, Values
from fkat_torch.copies import Copies, Samples
from fkat_torch.graphs import axis_of, saved
from fkat_torch.tensors import unobserved

_MIXED_BATCH = 8
"""So many samples are seldom all of one class by chance."""
_MOST_LOOKS = 128
_MOST_SOFT_CLASSES = 1024
_TINY = 1e-12


@attrs.define
class _Column:
    """The targets that were seen at one place in a sample."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, targets: Sequence[float]) -> None:
        mean = math.fsum(targets) / len(targets)
        distance = math.dist(targets, [mean] * len(targets))
        shift = mean - self.mean
        total = self.count + len(targets)
        self.squares += distance * distance + shift * shift * self.count * len(targets) / total
        self.mean += shift * len(targets) / total
        self.count = total


class Scores:
    """The loss of a few samples in each batch that is looked at, and the figures of all their targets."""

    def __init__(self, copies: Copies) -> None:
        self.looks: list[Look] = []
        self._copies = copies
        self._function = ""
        self._is_weighted = False
        self._values: Values | None = None
        self._highest: float | None = None
        self._classes = 0
        self._labels: Counter[float] = Counter()
        self._columns: dict[int, _Column] = defaultdict(_Column)
        self._floor = _Column()
        self._large_batches = 0
        self._unmixed: Counter[float] = Counter()

    def read(self, term: Term, step: int) -> None:
        self._function = term.function
        if term.is_by_hand or term.function in ("ctc", "kl_div"):
            return
        with unobserved():
            self._is_weighted |= _is_weighted(term)
            if term.function == "nll":
                self._read_classes(term, step)
            elif term.function == "soft_nll":
                self._read_soft_classes(term, step)
            else:
                self._read_numbers(term, step)

    def targets(self) -> Targets | None:
        if self._values is None:
            return None
        return Targets(
            values=self._values,
            guess=None if self._is_weighted else rounded(self._guess()),
            floor=self._floor.mean,
            batches=self._large_batches,
            unmixed_batches=self._unmixed.total(),
            unmixed_classes=len(self._unmixed),
            highest=self._highest,
        )

    # On the tensors' device

    def _read_classes(self, term: Term, step: int) -> None:
        outputs = saved(term.node, "self")
        labels = saved(term.node, "target")
        if outputs is None or labels is None or outputs.dim() < 2:
            return
        self._classes = outputs.size(1)
        self._read_highest(labels)
        labels_of_rows = labels.dim() == 1
        places = grid(labels.shape)
        labels = labels[places].long()
        rows = outputs.movedim(1, -1)[places]
        chosen = rows.gather(-1, labels.clamp(0, self._classes - 1).unsqueeze(-1))
        ignored = term.node._saved_ignore_index
        see = functools.partial(self._see_classes, step, ignored, labels_of_rows)
        self._copies.read([chosen.flatten(), labels.flatten()], see, ELEMENTS)

    def _read_highest(self, labels: Any) -> None:
        """While the sampled labels are all the same, look at the whole batch, as a sample misses a rare class."""
        if self._values and self._values.low == self._values.high:
            self._copies.read([labels.amax().flatten()], self._see_highest)

    def _read_soft_classes(self, term: Term, step: int) -> None:
        outputs = saved(term.output, "result")
        targets = saved(term.node, "self" if term.is_swapped else "other")
        if outputs is None or targets is None:
            return
        if outputs.shape != targets.shape or outputs.dim() not in (1, 2):
            return
        self._classes = outputs.size(-1)
        if axis_of(term.output) == outputs.dim() - 1 and self._classes <= _MOST_SOFT_CLASSES:
            rows = max(ELEMENTS // self._classes, 1) if outputs.dim() == 2 else self._classes
            see = functools.partial(self._see_soft_classes, step, self._classes)
            tensors = [outputs[:rows].flatten(), targets[:rows].flatten()]
            self._copies.read(tensors, see, _MOST_SOFT_CLASSES)

    def _read_numbers(self, term: Term, step: int) -> None:
        outputs = saved(term.node, "self")
        targets = saved(term.node, "target")
        if term.is_swapped:
            outputs, targets = targets, outputs
        if outputs is None or targets is None or outputs.shape != targets.shape:
            return
        places = grid(outputs.shape)
        outputs = outputs[places]
        see = functools.partial(self._see_numbers, step, math.prod(outputs.shape[1:]))
        self._copies.read([outputs.flatten(), targets[places].flatten()], see, ELEMENTS)

    # On the host

    def _see_classes(self, step: int, ignored: int, labels_of_rows: bool, samples: Samples) -> None:
        counted = []
        for output, label in zip(samples[0] or (), samples[1] or (), strict=False):
            if 0 <= label < self._classes and label != ignored:
                counted.append((output, label))
        labels = [label for _, label in counted]
        if not self._add_targets(labels):
            return
        self._labels.update(labels)
        if labels_of_rows and len(labels) >= _MIXED_BATCH:
            self._large_batches += 1
            if min(labels) == max(labels):
                self._unmixed[labels[0]] += 1
        self._add_look(step, -sum(output for output, _ in counted) / len(counted))

    def _see_highest(self, samples: Samples) -> None:
        for label in samples[0] or ():
            self._highest = max(label, self._highest or 0)

    def _see_soft_classes(self, step: int, classes: int, samples: Samples) -> None:
        outputs, targets = samples
        if not (outputs and targets and self._add_targets(targets)) or min(targets) < 0:
            return
        rows = len(targets) // classes
        entropy = -sum(target * math.log(target) for target in targets if target)
        self._floor.add([entropy / rows])
        loss = -sum(output * target for output, target in zip(outputs, targets, strict=True))
        self._add_look(step, loss / rows)

    def _see_numbers(self, step: int, columns: int, samples: Samples) -> None:
        outputs, targets = samples
        if not (outputs and targets and self._add_targets(targets)):
            return
        for column in range(columns):
            self._columns[column].add(targets[column::columns])
        if not self._function.startswith("bce"):
            distance = math.dist(outputs, targets)
            self._add_look(step, distance * distance / len(targets))
            return
        chances = outputs if self._function == "bce" else [_sigmoid(output) for output in outputs]
        self._floor.add([sum(map(_binary_loss, targets, targets)) / len(targets)])
        self._add_look(step, sum(map(_binary_loss, chances, targets)) / len(targets))

    def _add_targets(self, targets: Sequence[float]) -> bool:
        values = values_of(targets)
        if values is None:
            return False
        self._values = pooled([self._values, values]) if self._values else values
        return True

    def _add_look(self, step: int, loss: float) -> None:
        number = rounded(loss)
        if number is None:
            self.looks = []  # a curve that ends in NaN is a matter for another plugin
        else:
            latest = self.looks[1:][-_MOST_LOOKS:]
            self.looks = [*self.looks[:1], *latest, Look(step, number)]

    def _guess(self) -> float:
        if self._function == "nll":
            return _loss_of_guessing_labels(self._labels, self._classes)
        if self._function == "soft_nll":
            return math.log(self._classes or 1)
        columns = [column for column in self._columns.values() if column.count > 1]
        if not columns:
            return math.nan
        if self._function.startswith("bce"):
            # A rare label that has not been seen yet is not impossible.
            chances = [(column.mean * column.count + 0.5) / (column.count + 1) for column in columns]
            return sum(map(_binary_loss, chances, chances)) / len(columns)
        return sum(column.squares / (column.count - 1) for column in columns) / len(columns)


def _is_weighted(term: Term) -> bool:
    """Whether the loss has weights. The model is then not meant to do well by the plain loss."""
    for name in ("weight", "pos_weight"):
        if hasattr(type(term.node), f"_raw_saved_{name}") and saved(term.node, name) is not None:
            return True
    return False


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # which cannot overflow


def _binary_loss(chance: float, target: float) -> float:
    return -target * math.log(max(chance, _TINY)) - (1 - target) * math.log(max(1 - chance, _TINY))


def _loss_of_guessing_labels(labels: Counter[float], classes: int) -> float:
    """The cross-entropy of guessing each label from how common it is among the others. With few, it is ln(classes)."""
    total = labels.total()
    losses = [count * math.log((total - 1 + classes) / count) for count in labels.values()]
    return sum(losses) / total
