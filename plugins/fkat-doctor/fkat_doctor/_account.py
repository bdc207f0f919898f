"""The account of time as it lies in the run folder: plain data, from which the summary and the rules are made."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from fkat_core import Frame, Process

KEY = "time"
NOT_TRAINING = ("startup", "compile", "fkat", "suspended", "test", "predict")
"""The activities that "training time" leaves out."""

_FILE_OF_OLDER_RUNS = "hotspots.json"


class Row(NamedTuple):
    """The sampled seconds of one activity at one line of the user's."""

    part: str
    """Of the run's record, which has its exact seconds."""
    activity: str
    seconds: float
    device_is_busy: bool
    location: str | None = None
    function: str | None = None
    source: str | None = None
    library: dict[str, str] | None = None
    """The `location`, `function` and `source` of the line beneath it in an installed package."""
    is_plain_work: bool = False
    """No module, trainer or autograd was at work beneath the line."""
    steps: int = 0
    """In how many the line was seen."""
    first_step: int = 0

    @property
    def line(self) -> Frame | None:
        file, _, number = (self.location or "").rpartition(":")
        return Frame(file, int(number), self.function or "") if file else None


class Account(NamedTuple):
    rows: list[Row]
    recorded: Mapping[str, float]
    """The exact seconds of each part, from the first stage on."""
    steps: int

    @staticmethod
    def in_evidence(evidence: Mapping[str, Any]) -> "Account":
        kept = evidence.get(KEY, {})
        return Account(_rows(kept.get("rows", [])), kept.get("recorded", {}), kept.get("steps", 0))

    @staticmethod
    def of(process: Process) -> "Account":
        older = process.folder / _FILE_OF_OLDER_RUNS
        try:
            if older.exists():
                return Account(_rows(json.loads(older.read_bytes())), {}, 0)
            return Account.in_evidence(process.evidence("doctor"))
        except (ValueError, TypeError, LookupError, AttributeError):
            name = older.name if older.exists() else "the doctor's evidence"
            raise ValueError(f"rank {process.rank}: {name} is damaged") from None

    def exact_rows(self) -> list[Row]:
        """With the seconds of each part adding up to its record."""
        return [row._replace(seconds=share * self.recorded.get(row.part, 0.0)) for row, share in shares(self.rows)]

    def training_seconds(self) -> float:
        left_out = sum(row.seconds for row in self.exact_rows() if row.activity in NOT_TRAINING)
        unsampled = self.recorded.keys() - {row.part for row in self.rows}
        left_out += sum(self.recorded[part] for part in unsampled if part in NOT_TRAINING)
        return sum(self.recorded.values()) - left_out


def shares(rows: list[Row]) -> list[tuple[Row, float]]:
    """Each row with its share of its part."""
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        totals[row.part] += row.seconds
    return [(row, row.seconds / totals[row.part]) for row in rows if row.seconds]


def _rows(kept: list[list[Any]]) -> list[Row]:
    return [Row(*row)._replace(seconds=max(float(row[2]), 0)) for row in kept]
