"""Keeps each step, checkpoint and start of an epoch that took much longer than others of its kind."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from fkat_doctor._evidence.steps import StepTime, span_of
from fkat_doctor._limits import FEWEST_OCCASIONS
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Line
from fkat_doctor._record.spans import OWN_PHASES, PLACES_KEPT, Span
from fkat_doctor._record.statistics import quantile
from fkat_doctor._record.training import Pause

_NEIGHBOURS = 12  # on each side
_UPPER_QUARTILE = 0.75
_MOST_PAUSES = 48
_ROUTINES = ("checkpoint", "epoch_start")


@dataclass
class _LongStep:
    """A step that may be a pause.

    It waits for its samples, and for the steps after it, as it may be the first of a slowdown.
    """

    step: StepTime
    before: list[StepTime]
    after: list[StepTime]
    sampled: Costs = field(default_factory=Costs)
    known_as: int = 0
    """The number by which the user knows the step."""

    def usual_length(self) -> float | None:
        """Return the seconds of own work that are usual around this step, or None if it has too few neighbours.

        That is the highest upper quartile among the steps before it, the last few of those, and the steps after it.
        """
        just_before = self.before[-FEWEST_OCCASIONS:]
        lengths = []
        for side in (self.before, just_before, self.after):
            if len(side) >= FEWEST_OCCASIONS:
                lengths.append(quantile([step.own for step in side], _UPPER_QUARTILE))
        return max(lengths, default=None)


@dataclass
class _Occasion:
    """One checkpoint, or one start of an epoch."""

    step: int
    sampled: Costs
    is_settled: bool = False


class Pauses:
    """Compares each long step, checkpoint and start of an epoch with its neighbours, and keeps what stands out."""

    def __init__(self, min_pause: float) -> None:
        self.kept: list[Pause] = []
        self._min_pause = min_pause
        self._age = 0.0
        self._latest: list[StepTime] = []
        self._long_steps: dict[int, _LongStep] = {}
        self._occasions: dict[str, deque[_Occasion]] = {}
        for routine in _ROUTINES:
            self._occasions[routine] = deque(maxlen=2 * _NEIGHBOURS)

    def add_steps(self, steps: Sequence[StepTime]) -> None:
        for long_step in self._long_steps.values():
            long_step.after += steps[: _NEIGHBOURS - len(long_step.after)]
        known = [*self._latest, *steps]
        for index, step in enumerate(steps, len(self._latest)):
            if step.seconds >= self._min_pause:
                before = known[max(index - _NEIGHBOURS, 0) : index]
                after = known[index + 1 : index + 1 + _NEIGHBOURS]
                self._long_steps[step.number] = _LongStep(step, before, after)
        self._latest = known[-_NEIGHBOURS:]

    def add_sampled(self, step: int, costs: Costs, known_as: int) -> None:
        in_training = costs.where(lambda place: place.part != "validation")
        if step in self._long_steps and in_training:
            self._long_steps[step].known_as = known_as
            self._long_steps[step].sampled.add_all(in_training)
        for routine, occasions in self._occasions.items():
            sampled = in_training.of_activity(routine)
            if sampled:
                occasions.append(_Occasion(known_as, sampled))
                self._settle_occasions(routine, waits_for=FEWEST_OCCASIONS)

    def steps_of(self, routine: str) -> list[int]:
        return [occasion.step for occasion in self._occasions[routine]]

    def settle(self, sampled_step: float, age: float, is_last: bool) -> bool:
        """Decide which long steps were pauses, and return whether one is still waiting for its samples.

        Samples are complete up to `sampled_step`. With `is_last`, it does not wait for later steps or occasions.
        """
        self._age = age
        is_waiting = False
        for number, long_step in list(self._long_steps.items()):
            if len(long_step.after) < _NEIGHBOURS and not is_last:
                break
            usual = long_step.usual_length()
            if usual is not None and self._stands_out(long_step.step.own, usual):
                if number > sampled_step:
                    is_waiting = True
                    break
                self._keep_step(long_step)
            del self._long_steps[number]
        if is_last:
            for routine in _ROUTINES:
                self._settle_occasions(routine, waits_for=0)
        return is_waiting

    def _stands_out(self, seconds: float, usual: float) -> bool:
        return seconds - usual >= max(self._min_pause, usual)

    def _keep_step(self, long_step: _LongStep) -> None:
        span = span_of([long_step.step])
        span.first = long_step.known_as
        span.sampled = long_step.sampled
        neighbours = long_step.before + long_step.after
        usual = {}
        for phase in OWN_PHASES:
            usual[phase] = quantile(getattr(step, phase) for step in neighbours)
        if any(place.is_of_a_step for place in span.sampled):
            self._keep(Pause(span, usual, None, self._age))

    def _settle_occasions(self, routine: str, waits_for: int) -> None:
        """Decide on each occasion that at least `waits_for` others have followed. A wait for a core is left out."""
        occasions = list(self._occasions[routine])
        for occasion in occasions[: max(len(occasions) - waits_for, 0)]:
            if occasion.is_settled:
                continue
            occasion.is_settled = True
            others = [other.sampled.own for other in occasions if other is not occasion]
            usual = quantile(others)
            if self._stands_out(occasion.sampled.own, usual):
                parts = occasion.sampled.by_part()
                phases = {part: costs.seconds for part, costs in parts.items()}
                span = Span(occasion.step, 1, phases=phases, sampled=occasion.sampled)
                self._keep(Pause(span, {routine: usual} if others else {}, routine, self._age))

    def _keep(self, pause: Pause) -> None:
        pause.span.sampled.keep_costliest(PLACES_KEPT // 4)
        self.kept.append(pause)
        if len(self.kept) > _MOST_PAUSES:
            self._make_room()

    def _make_room(self) -> None:
        """Keep only a count of the latest pause at the commonest line. If all lines differ, drop the shortest pause."""
        by_line: dict[Line | None, list[int]] = defaultdict(list)
        for index, kept in enumerate(self.kept):
            by_line[kept.span.sampled.hottest_line()].append(index)
        commonest = max(by_line.values(), key=len)
        if len(commonest) == 1:
            self.kept.remove(min(self.kept, key=lambda kept: kept.span.sampled.seconds))
            return
        latest = self.kept.pop(commonest[-1])
        previous = self.kept[commonest[-2]]
        self.kept[commonest[-2]] = previous._replace(repeats=previous.repeats + latest.repeats + 1)
