"""Compares a step with those that it should be like: earlier ones, its neighbours, or another rank's.

A slower machine or a larger batch lengthens every phase, while a fault in the code lengthens one, at one line.
"""

from collections import defaultdict
from typing import NamedTuple

from fkat_doctor._limits import DOUBT, NOTICEABLE
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Place

_OTHER_PASS = {"forward": "backward", "backward": "forward"}


class Excess(NamedTuple):
    """How much longer a step is than it should be, and where. All figures are seconds of one step."""

    growth: float
    """The growth of all the work, without the time spent waiting for a core."""
    phase: str
    """The phase that grew most."""
    costs: Costs
    """What that phase's places take beyond what the other phases would lead one to expect."""

    @property
    def place(self) -> Place | None:
        return self.costs.hottest()

    @property
    def is_local(self) -> bool:
        """Whether most of the growth is in this one phase, and not spread over the step."""
        return self.costs.own > self.growth / 2 > 0

    @property
    def doubt(self) -> int:
        """The factor by which the excess has to exceed the usual thresholds.

        That is 1 if most of it is at one line of the user's that does the work itself, or that recompiles.
        """
        place = self.place
        if place is None or place.line is None:
            return DOUBT
        if self.costs.around(place.line).own < self.costs.own / 2:
            return DOUBT
        if place.doing == "gc":  # with torch imported, any job has a long collection now and then
            return 1 if "collect(" in place.line.source else DOUBT
        return 1 if place.is_direct or place.doing == "compile" else DOUBT


def excess_of(after: Costs, before: Costs) -> Excess:
    phases_after = after.by_part()
    phases_before = before.by_part()

    def growth_of(part: str) -> float:
        return phases_after[part].own - phases_before[part].own

    phase = max(phases_after, key=growth_of, default="other")

    # With this added to both sides, a phase that is too short to tell anything counts as one that has not grown.
    ballast = NOTICEABLE * before.own or 1.0

    def ratio(now: float, was: float) -> float:
        return (now + ballast) / (was + ballast)

    rest = ratio(after.own - phases_after[phase].own, before.own - phases_before[phase].own)
    other = _OTHER_PASS.get(phase, "")
    other_pass = ratio(phases_after[other].own, phases_before[other].own)
    expected = phases_before[phase].times(max(rest, other_pass, 1.0))
    return Excess(after.own - before.own, phase, _beyond(phases_after[phase], expected))


def _beyond(costs: Costs, expected: Costs) -> Costs:
    """What each line costs beyond what is expected of it, scaled to add up to the difference of the two."""
    allowance: dict[object, float] = defaultdict(float)
    for place, cost in expected.items():
        allowance[_name_of_line(place)] += cost.own
    extra = Costs()
    for place, cost in costs.items():
        allowed = min(allowance[_name_of_line(place)], cost.own)
        allowance[_name_of_line(place)] -= allowed
        if cost.own > allowed:
            extra[place] = cost.times(1 - allowed / cost.own)
    difference = costs.own - expected.own
    return extra.times(difference / extra.own) if difference > 0 and extra else Costs()


def _name_of_line(place: Place) -> tuple[str, int] | None:
    """The function and number of a place's line. The file is left out, as its folder may differ between nodes."""
    if place.line is None:
        return None
    return place.line.function, place.line.number
