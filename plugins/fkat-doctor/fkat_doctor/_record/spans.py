"""The time of one model's training, cut into spans of consecutive steps."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fkat_doctor._record.costs import Cost, Costs
from fkat_doctor._record.places import Place

OWN_PHASES = ("input", "forward", "backward", "optimizer", "other")
"""The phases in which a step does its own work, as against saving and waiting for other ranks."""

PLACES_KEPT = 32
_MICROSECONDS = 1e6
_SLOWEST_SHARE = 0.02


@dataclass
class Span:
    """Some steps in a row, with what came between them. Warm-up and profiled steps are in none."""

    first: int
    steps: int = 0
    batches: int = 0
    epochs: int = 0
    """How many epochs began in it."""
    phases: dict[str, float] = field(default_factory=dict)
    """The steps' exact seconds."""
    between: dict[str, float] = field(default_factory=dict)
    """The exact seconds between the steps, by phase or stage."""
    sampled: Costs = field(default_factory=Costs)

    @property
    def own_seconds(self) -> float:
        """The seconds of the average step, without saving and waiting for other ranks."""
        return sum(self.phases.get(phase, 0.0) for phase in OWN_PHASES) / self.steps

    @property
    def step_seconds(self) -> float:
        """The average step, with all of its phases."""
        return sum(self.phases.values()) / self.steps

    def per_step(self, phase: str) -> float:
        return self.phases.get(phase, 0.0) / self.steps

    def own_work(self, has_unmarked_waits: bool) -> Costs:
        """The costs of the average step that are this rank's own: not waits for other ranks, nor hidden by a device."""
        in_steps = self.exact().where(lambda place: place.is_of_a_step and not place.is_hidden)
        own = in_steps.where(lambda place: not place.may_wait(has_unmarked_waits))
        return own.times(1 / self.steps)

    def exact(self) -> Costs:
        """The sampled costs, scaled to the exact seconds of each phase."""
        return self.sampled.adding_up_to(added(self.phases, self.between))


def added(*parts: dict[str, float]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for seconds in parts:
        total.update(seconds)
    return dict(total)


def joined(spans: Sequence[Span]) -> Span:
    whole = Span(
        spans[0].first,
        sum(span.steps for span in spans),
        sum(span.batches for span in spans),
        sum(span.epochs for span in spans),
        added(*(span.phases for span in spans)),
        added(*(span.between for span in spans)),
    )
    for span in spans:
        whole.sampled.add_all(span.sampled)
    return whole


def without_slowest(spans: Sequence[Span]) -> list[Span]:
    """The spans without the few slowest, so that a single pause does not look like a cost of every step."""

    def length(span: Span) -> float:
        return span.own_seconds + span.between.get("other", 0.0) / span.steps

    by_length = sorted(spans, key=length)
    left_out = min(2 + int(_SLOWEST_SHARE * len(spans)), len(spans) // 4)
    return sorted(by_length[: len(spans) - left_out], key=lambda span: span.first)


def write_spans(spans: Iterable[Span]) -> dict[str, Any]:
    """The spans in a form for JSON. Each place is written once, and times are whole microseconds."""
    numbers: dict[Place, int] = {}
    rows = []
    for span in spans:
        sampled = []
        for place, cost in span.sampled.items():
            number = numbers.setdefault(place, len(numbers))
            sampled.append([number, _micro(cost.seconds), _micro(cost.own), round(cost.samples)])
        phases = _in_microseconds(span.phases)
        between = _in_microseconds(span.between)
        rows.append([span.first, span.steps, span.batches, span.epochs, phases, between, sampled])
    return {"places": list(numbers), "spans": rows}


def read_spans(data: dict[str, Any]) -> list[Span]:
    places = [Place.read(place) for place in data["places"]]
    spans = []
    for first, steps, batches, epochs, phases, between, sampled in data["spans"]:
        span = Span(first, steps, batches, epochs, _in_seconds(phases), _in_seconds(between))
        for number, seconds, own, samples in sampled:
            cost = Cost(seconds / _MICROSECONDS, own / _MICROSECONDS, samples)
            span.sampled[places[number]] = cost
        spans.append(span)
    return spans


def _micro(seconds: float) -> int:
    return round(seconds * _MICROSECONDS)


def _in_microseconds(parts: dict[str, float]) -> dict[str, int]:
    return {part: _micro(seconds) for part, seconds in parts.items() if seconds}


def _in_seconds(parts: dict[str, int]) -> dict[str, float]:
    return {part: microseconds / _MICROSECONDS for part, microseconds in parts.items()}
