"""Seconds by place, and the ways to add them up."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fkat_doctor._record.places import Doing, Line, Place


class Cost(NamedTuple):
    """The sampled time at one place, and the number of samples that it rests on."""

    seconds: float
    own: float
    """The seconds without the wait for a core or for fkat's threads, which is no fault of the code."""
    samples: float

    def times(self, factor: float) -> "Cost":
        return Cost(self.seconds * factor, self.own * factor, self.samples)


class Costs(dict[Place, Cost]):
    """The cost at each place. Methods that select or scale return a new table."""

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.values())

    @property
    def own(self) -> float:
        return sum(cost.own for cost in self.values())

    @property
    def own_share(self) -> float:
        return self.own / self.seconds if self.seconds else 1.0

    @property
    def samples(self) -> float:
        return sum(cost.samples for cost in self.values())

    def add(self, place: Place, cost: Cost) -> None:
        known = self.get(place)
        if known is not None:
            cost = Cost(
                known.seconds + cost.seconds,
                known.own + cost.own,
                known.samples + cost.samples,
            )
        self[place] = cost

    def add_all(self, other: "Costs") -> None:
        for place, cost in other.items():
            self.add(place, cost)

    def where(self, is_wanted: Callable[[Place], object]) -> "Costs":
        return Costs({place: cost for place, cost in self.items() if is_wanted(place)})

    def of_activity(self, activity: str) -> "Costs":
        return self.where(lambda place: place.activity == activity)

    def doing(self, *doings: Doing) -> "Costs":
        return self.where(lambda place: place.doing in doings)

    def is_most_of(self, whole: "Costs") -> bool:
        return self.seconds > whole.seconds / 2

    def times(self, factor: float) -> "Costs":
        return Costs({place: cost.times(factor) for place, cost in self.items()})

    def by_part(self) -> dict[str, "Costs"]:
        parts: dict[str, Costs] = defaultdict(Costs)
        for place, cost in self.items():
            parts[place.part][place] = cost
        return parts

    def by_line(self) -> dict[Line, float]:
        lines: dict[Line, float] = defaultdict(float)
        for place, cost in self.items():
            if place.line:
                lines[place.line] += cost.seconds
        return dict(lines)

    def around(self, line: Line | None) -> "Costs":
        """The costs at this line and at those beside it."""
        return self.where(lambda place: line and place.line and line.is_beside(place.line))

    def hottest(self) -> Place | None:
        """The costliest place among the neighbouring lines that cost most together. None if no line is known."""
        lines = self.by_line()
        if not lines:
            return None

        def with_neighbours(line: Line) -> float:
            return sum(seconds for other, seconds in lines.items() if line.is_beside(other))

        centre = max(lines, key=with_neighbours)
        neighbours = [line for line in lines if centre.is_beside(line)]
        hottest_line = max(neighbours, key=lambda line: lines[line])
        places = [place for place in self if place.line == hottest_line]
        return max(places, key=lambda place: self[place])

    def hottest_line(self) -> Line | None:
        place = self.hottest()
        return place.line if place else None

    def keep_costliest(self, count: int) -> None:
        """Keep the `count` costliest places, and merge the rest by dropping their library line, then their own line."""
        for place in self._cheapest_first()[:-count]:
            self.add(place._replace(library=None), self.pop(place))
        for place in self._cheapest_first()[:-count]:
            self.add(place._replace(line=None), self.pop(place))

    def adding_up_to(self, exact: Mapping[str, float]) -> "Costs":
        """Scale each part to the seconds that the run has measured. Samples only divide a part among its places."""
        sampled = self.with_workers_lines().by_part()
        own_share = self.own_share
        scaled = Costs()
        for part, seconds in exact.items():
            if sampled[part].seconds:
                scaled |= sampled[part].times(seconds / sampled[part].seconds)
            else:
                scaled[Place(part, part)] = Cost(seconds, seconds * own_share, 0)
        return scaled

    def with_workers_lines(self) -> "Costs":
        """A copy in which the wait for unwatched DataLoader workers is shared out among their lines.

        Workers are watched only now and then, so the rest of the wait is divided as it was at those times.
        """
        result = Costs(self)
        for unseen in self.doing("workers"):
            seen = self.of_activity(unseen.activity).doing("in worker", "handover")
            if seen.seconds:
                factor = result.pop(unseen).seconds / seen.seconds
                for place, cost in seen.items():
                    added = cost.times(factor)._replace(samples=cost.samples * factor)
                    result.add(place._replace(part=unseen.part, device=unseen.device), added)
        return result

    def _cheapest_first(self) -> list[Place]:
        return sorted(self, key=lambda place: self[place])
