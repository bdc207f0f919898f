"""Adds up a model's training time into the `Account` that all the rules about time read."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fkat_core import Finding, format_seconds
from fkat_doctor._limits import FEWEST_STEPS, LASTING_COST, SHORTEST
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import NOT_TRAINING, Place
from fkat_doctor._record.spans import Span, joined, without_slowest
from fkat_doctor._record.statistics import quantile
from fkat_doctor._record.training import Training


class Claim(NamedTuple):
    """A finding, with the seconds of the account that it explains."""

    finding: Finding
    costs: Costs


class Account:
    """Where one rank's training time has gone, with the tests and the phrases that the rules share."""

    def __init__(self, training: Training, rank: int, world_size: int) -> None:
        self.training = training
        self.setup = training.setup
        self.rank = rank
        self.world_size = world_size
        self._has_unmarked_waits = world_size > 1 and not training.spans[-1].phases.get("wait")

        whole = joined(training.spans)
        self.steps = whole.steps
        self.batches = whole.batches
        self.epochs = whole.epochs
        self.costs = whole.exact()
        self.seconds = self.costs.where(lambda place: place.activity not in NOT_TRAINING).seconds
        """The training time."""

        usual = joined(without_slowest(training.spans))
        self.habits = usual.exact().times(whole.steps / usual.steps)
        """What the steps would have cost if none had been far longer than the rest."""

    def habit(self, is_wanted: Callable[[Place], object]) -> Costs:
        """What ordinary steps spend at the wanted places, without the time in which a device had work anyway."""
        costly = self.habits.where(lambda place: place.is_of_a_step and not place.is_hidden)
        return costly.where(is_wanted)

    def own_work(self, span: Span) -> Costs:
        return span.own_work(self._has_unmarked_waits)

    def work_by_stages(self) -> dict[tuple[int, ...], dict[int, Costs]]:
        """Each known rank's own work, grouped by the stages that it runs. Without a pipeline, all are in one group."""
        found: dict[tuple[int, ...], dict[int, Costs]] = {}
        profiles = self.training.ranks
        for rank, profile in profiles.items():
            is_comparable = bool(profile.stages) == self.is_a_pipeline
            if is_comparable and profile.usual.steps >= FEWEST_STEPS:
                found.setdefault(profile.stages, {})[rank] = self.own_work(profile.usual)
        return found

    @property
    def is_a_pipeline(self) -> bool:
        return any(profile.stages for profile in self.training.ranks.values())

    def may_wait(self, place: Place) -> bool:
        return place.may_wait(self._has_unmarked_waits)

    def step_on_device(self, before: float = math.inf) -> float:
        """The median seconds of the last few steps on the device, before step `before`. Zero if none was timed."""
        earlier = [step.seconds for step in self.training.device_steps if step.number < before]
        return quantile(earlier[-FEWEST_STEPS:])

    def takes(
        self,
        share: float,
        costs: Costs,
        shortest: float = SHORTEST,
        least: float = LASTING_COST,
    ) -> bool:
        """Whether the costs have that share of the training time, beyond the error of sampling.

        They also have to come to `shortest` seconds a step, and to `least` seconds in all.
        """
        if costs.own < max(least, shortest * self.steps) or not self.seconds:
            return False
        found = min(costs.seconds / self.seconds, 1.0)
        sampling_error = math.sqrt(found * (1 - found) / max(self.costs.samples, 1))
        return found - sampling_error >= share

    def share(self, seconds: float) -> str:
        return f"{min(seconds / self.seconds, 1.0):.0%} of the training time"

    def a_step(self, seconds: float) -> str:
        return format_seconds(seconds / self.steps)

    def took(self, seconds: float) -> str:
        return f"It took {format_seconds(seconds)} of {format_seconds(self.seconds)}, in {self.steps:,} steps"

    def saving(self, seconds: float, how: str = "about") -> str:
        return saving(seconds, self.seconds, how)


def saving(seconds: float, whole: float, how: str = "about") -> str:
    """The sentence that ends a piece of advice."""
    amount = f"{how} {format_seconds(seconds)}"
    share = min(seconds / whole, 0.99)
    return f"That would have saved {amount} so far, or {share:.0%} of {format_seconds(whole)} of training."


def top_lines(costs: Costs, what: str) -> list[str]:
    """The three costliest lines, worded as a finding's evidence."""
    costliest = sorted(costs.by_line().items(), key=lambda item: -item[1])[:3]
    evidence = []
    for line, seconds in costliest:
        share = seconds / costs.seconds if seconds else 0.0
        if share > 0.05:
            evidence.append(f"{share:.0%} of {what} is at {line.location} in {line.function}()")
    return evidence
