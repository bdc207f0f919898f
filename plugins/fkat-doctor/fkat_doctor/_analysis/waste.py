"""How much of the run goes to one activity, at which lines, and what doing it less often would save."""

import math
from typing import NamedTuple

from fkat_core import Frame, format_seconds
from fkat_doctor._account import NOT_TRAINING
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import top_lines

_FEWEST_OCCASIONS = 3
_LEAST_SECONDS, _LEAST_FINAL_SECONDS = 10.0, 0.8
_AFFORDABLE_SHARE = 0.1


class Waste(NamedTuple):
    seconds: float
    whole: float
    """The seconds since training began, without what happens only once."""
    period: int
    """In steps."""
    lines: dict[Frame, float]
    """The user's own, without any that only calls a trainer."""

    @property
    def share(self) -> float:
        return self.seconds / self.whole

    def details(self, what: str) -> list[str]:
        return [f"It took {format_seconds(self.seconds)} of {format_seconds(self.whole)}", *top_lines(self.lines, what)]

    def affordable_period(self, multiple_of: int = 1) -> int:
        """A round number of steps, at which it would take about a tenth of the run."""
        times = self.share / (1 - min(self.share, 0.999)) / (_AFFORDABLE_SHARE / (1 - _AFFORDABLE_SHARE))
        least = max(times, 2) * self.period / multiple_of
        unit = 10 ** max(math.floor(math.log10(least) - 0.3), 0)
        return int(math.ceil(least / unit) * unit * multiple_of)

    def saved_at(self, period: int) -> float:
        return self.seconds * (1 - self.period / period)


def recurring_waste(evidence: Evidence, activity: str, final: bool) -> Waste | None:
    """None if it is too early to say. Ranks all do these things together, so the first speaks for all."""
    time_use = evidence.time_use
    if evidence.run.rank or time_use.occasions(activity) < _FEWEST_OCCASIONS:
        return None
    entries = time_use.cost_of(activity)
    seconds = sum(entries.values())
    if seconds < (_LEAST_FINAL_SECONDS if final else _LEAST_SECONDS):
        return None
    lines: dict[Frame, float] = {}
    for entry, its_seconds in entries.items():
        if entry.line and not entry.in_trainer:
            lines[entry.line] = lines.get(entry.line, 0.0) + its_seconds
    return Waste(seconds, training_seconds(evidence), time_use.period(activity), lines)


def training_seconds(evidence: Evidence) -> float:
    return sum(seconds for name, seconds in evidence.time_use.by_activity().items() if name not in NOT_TRAINING)


def every(steps: int) -> str:
    return "every step" if steps == 1 else f"every {steps:,} steps"
