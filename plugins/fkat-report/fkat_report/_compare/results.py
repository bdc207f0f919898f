"""What each part of a comparison hands back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fkat_report._compare.noise import Margin

Outcome = Literal["fail", "inconclusive", "note"]

Details = tuple[tuple[str, str], ...]
"""Lines under a message, each with a label such as `where`."""

LEAST_CHANGE = 0.02  # two runs of one job differ by more than the spread within either suggests


class Change(NamedTuple):
    """A row of the table. A difference under the `floor` is never significant."""

    a: float
    b: float
    margin: Margin = Margin()
    floor: float = 0.0
    unit: Literal["seconds", "bytes", ""] = "seconds"
    rank: int | None = None
    unmeasured: tuple[str, ...] = ()
    """The runs, "a" or "b", that did not measure this. Their figure is 0."""

    @property
    def growth(self) -> float:
        return self.b - self.a

    @property
    def noise(self) -> float:
        return max(self.margin.noise, self.floor)

    @property
    def significant(self) -> bool:
        return not self.unmeasured and abs(self.growth) > self.noise

    def as_json(self) -> dict[str, Any]:
        change = self.growth / abs(self.a) if self.a and not self.unmeasured else None
        return {
            "a": self.a,
            "b": self.b,
            "change": change,
            "noise": self.noise,
            "significant": self.significant,
            "unit": self.unit,
            "rank": self.rank,
            "unmeasured": list(self.unmeasured),
        }


class Reason(NamedTuple):
    """Something to tell about the row or subject of this `name`, with labelled `details` such as where it is."""

    name: str
    outcome: Outcome
    message: str
    details: Details = ()

    def in_doubt(self, why: str) -> "Reason":
        return self._replace(outcome="inconclusive", details=(*self.details, ("but", why)))

    def as_json(self) -> dict[str, Any]:
        details = [{"label": label, "text": text} for label, text in self.details]
        return self._asdict() | {"details": details}


@dataclass
class Result:
    """The rows of the table and the reasons that one part of a comparison has found."""

    changes: dict[str, Change] = field(default_factory=dict)
    reasons: list[Reason] = field(default_factory=list)


def details_of(**texts: str | None) -> Details:
    """Details with the keywords as labels. Those whose text is empty or None are left out."""
    return tuple((label, text) for label, text in texts.items() if text)
