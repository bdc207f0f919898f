"""Possible reasons why a model learns badly, and what the loss must show before each is reported."""

from enum import Enum, auto
from typing import NamedTuple

from fkat_audit._checks.curve import Curve


class Needs(Enum):
    """The symptom without which a cause is not reported."""

    NOTHING = auto()
    POOR_LOSS = auto()
    LOSS_AT_CHANCE = auto()


def is_shown(needs: Needs, curve: Curve | None) -> bool:
    """Whether the loss shows the symptom that a cause `needs`."""
    if needs is Needs.NOTHING:
        return True
    if curve is None:
        return False
    return curve.is_poor if needs is Needs.POOR_LOSS else curve.is_at_chance


class Cause(NamedTuple):
    """A possible reason for poor learning. It becomes a finding once the loss shows what it `needs`."""

    kind: str
    key: str
    message: str
    advice: str
    line: str | None
    needs: Needs
    evidence: str = ""
    is_usual_in_benchmarks: bool = False
    """If set, it is reported only for a job that has real inputs or evaluates its model."""
