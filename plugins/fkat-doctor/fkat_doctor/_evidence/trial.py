"""Gathers the evidence about one model's training. The next model's steps cannot be compared with it."""

import math
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import TypeVar

from fkat_core import Run, StepTable
from fkat_doctor._evidence.callers import Callers
from fkat_doctor._evidence.pauses import Pauses
from fkat_doctor._evidence.ranks import Ranks
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.steps import Spans, StepTime, ordinary_steps
from fkat_doctor._evidence.visits import VisitCounter
from fkat_doctor._limits import WARM_UP
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Place
from fkat_doctor._record.statistics import quantile
from fkat_doctor._record.training import DeviceStep, Validation

_LATEST_STEPS = 128
_VALIDATION = 1  # in a StepTable's column of stages
_Item = TypeVar("_Item")


@dataclass
class _Sampled:
    """The samples of one step."""

    costs: Costs = field(default_factory=Costs)
    known_as: Counter[int] = field(default_factory=Counter)
    """Counts the samples by the step number that a user would give them.

    What follows an update is timed with the next step, but users know it by the step that it follows.
    """


class Trial:
    """The steps, samples, pauses and validations of one model's training."""

    def __init__(self, run: Run, min_pause: float) -> None:
        self.number = run.trials.number
        self.began = time.monotonic()
        self.warm_since = math.inf
        """When the first ordinary step was read."""
        self.warm_after = run.step + WARM_UP
        self.spans = Spans()
        self.pauses = Pauses(min_pause)
        self.ranks = Ranks(run)
        self.steps_compared = 0
        self.callers = Callers()
        self.visits = VisitCounter()
        self.latest: deque[StepTime] = deque(maxlen=_LATEST_STEPS)
        self.validations: list[Validation] = []
        self.device_steps: list[DeviceStep] = []
        self._unbooked: dict[int, _Sampled] = defaultdict(_Sampled)
        self._sampled_step = 0

    def usual_step(self) -> float:
        return quantile(step.seconds for step in self.latest)

    def add_steps(self, table: StepTable, outside_steps: dict[str, float]) -> list[StepTime]:
        """Add the table's steps and the time between them. Return the steps after warm-up that were not profiled."""
        steps = ordinary_steps(table, self.warm_after)
        self.spans.add_between(outside_steps)
        self.spans.add_steps(steps)
        self.spans.add_between({"validation": _seconds_validating(table)})
        self.pauses.add_steps(steps)
        self.latest += steps
        if steps:
            self.warm_since = min(self.warm_since, time.monotonic())
        return steps

    def add_sample(self, sample: Sample, place: Place) -> None:
        self._sampled_step = sample.step - 1
        if sample.mark.profiled or sample.step <= self.warm_after:
            return
        sampled = self._unbooked[sample.step]
        sampled.costs.add(place._replace(library=None), sample.cost)
        mark = sample.mark
        known_as = mark.step if mark.stage == "train" else mark.completed
        sampled.known_as[known_as] += 1
        self.callers.add(place.activity, sample.site.stack)
        if place.device and place.is_of_a_step and sample.mark.stage:
            self.visits.add(sample, place)

    def settle(self, completed: int, is_last: bool) -> bool:
        """Book the samples of the steps that have all of theirs. Returns whether a pause still waits for some."""
        until = completed if is_last else min(completed, self._sampled_step)
        for step in sorted(step for step in self._unbooked if step <= until):
            sampled = self._unbooked.pop(step)
            self.spans.add_sampled(step, sampled.costs)
            known_as, _ = sampled.known_as.most_common(1)[0]
            self.pauses.add_sampled(step, sampled.costs, known_as)
        return self.pauses.settle(until, time.monotonic() - self.began, is_last)

    def add_validation(self, validation: Validation) -> None:
        self.validations = _thinned([*self.validations, validation])

    def add_device_step(self, step: DeviceStep) -> None:
        self.device_steps = _thinned([*self.device_steps, step])


def _seconds_validating(table: StepTable) -> float:
    rows = zip(
        table.column("seconds"),
        table.column("stage"),
        table.column("profiled"),
        strict=True,
    )
    total = 0.0
    for seconds, stage, profiled in rows:
        if stage == _VALIDATION and not profiled:
            total += seconds
    return total


def _thinned(items: list[_Item]) -> list[_Item]:
    """Return the items, without every second one of the oldest if there are too many. The latest are all kept."""
    if len(items) <= 2 * _LATEST_STEPS:
        return items
    return items[:_LATEST_STEPS:2] + items[_LATEST_STEPS:]
