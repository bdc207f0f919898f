"""The exact times of ordinary training steps, and the spans that they are gathered in."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from fkat_core import StepTable
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.spans import OWN_PHASES, PLACES_KEPT, Span, added, joined

_MOST_SPANS = 256
_PHASES = (*OWN_PHASES, "wait", "checkpoint")


class StepTime(NamedTuple):
    """The exact seconds of one training step, in all and by phase. The fields are columns of a `StepTable`."""

    number: int
    batches: int
    first_of_epoch: bool
    seconds: float
    input: float
    forward: float
    backward: float
    optimizer: float
    other: float
    wait: float
    checkpoint: float

    @property
    def own(self) -> float:
        """The seconds of its own work, without saving and waiting for other ranks."""
        return self.input + self.forward + self.backward + self.optimizer + self.other


def ordinary_steps(table: StepTable, warm_after: int) -> list[StepTime]:
    """The training steps after warm-up that no profiler has slowed."""
    numbers = table.column("number")
    stages = table.column("stage")  # in which training is 0
    profiled = table.column("profiled")
    are_ordinary = [
        number > warm_after and not stage and not is_profiled
        for number, stage, is_profiled in zip(numbers, stages, profiled, strict=True)
    ]
    rows = zip(*map(table.column, StepTime._fields), strict=True)
    return list(map(StepTime._make, compress(rows, are_ordinary)))


def span_of(steps: Sequence[StepTime]) -> Span:
    columns = zip(*steps, strict=True)
    totals = dict(zip(StepTime._fields, map(sum, columns), strict=True))
    phases = {phase: float(totals[phase]) for phase in _PHASES}
    return Span(steps[0].number, len(steps), totals["batches"], totals["first_of_epoch"], phases)


class Spans:
    """Keeps all of training as a bounded list of spans, which are runs of consecutive steps.

    Each span has one step at first. When the list is full, neighbours are joined in pairs.
    """

    def __init__(self) -> None:
        self.all: list[Span] = []
        self._size = 1
        self._since_last_step: dict[str, float] = {}

    def add_steps(self, steps: Sequence[StepTime]) -> None:
        done = 0
        while done < len(steps):
            room = self._size - self.all[-1].steps if self.all else 0
            if room > 0:
                span = span_of(steps[done : done + room])
                self.all[-1] = joined([self.all[-1], span])
            else:
                if len(self.all) >= _MOST_SPANS:
                    self._join_neighbours()
                span = span_of(steps[done : done + self._size])
                self.all.append(span)
            done += span.steps
        if steps:
            self.all[-1].between = added(self.all[-1].between, self._since_last_step)
            self._since_last_step = {}

    def add_between(self, parts: dict[str, float]) -> None:
        """Add time between steps. Validation counts at once, and the rest only if training goes on after it."""
        if self.all:
            validation = {"validation": parts.get("validation", 0.0)}
            self.all[-1].between = added(self.all[-1].between, validation)
            self._since_last_step = added(self._since_last_step, parts) | {"validation": 0.0}

    def add_sampled(self, step: int, costs: Costs) -> None:
        index = bisect_right(self.all, step, key=lambda span: span.first) - 1
        if index >= 0:
            self.all[index].sampled.add_all(costs)
            if len(self.all[index].sampled) > 2 * PLACES_KEPT:
                self.all[index].sampled.keep_costliest(PLACES_KEPT)

    def _join_neighbours(self) -> None:
        self.all = [joined(pair) for pair in zip(self.all[::2], self.all[1::2], strict=True)]
        self._size *= 2
        for span in self.all:
            span.sampled.keep_costliest(PLACES_KEPT)
