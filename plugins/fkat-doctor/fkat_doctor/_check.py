"""What a check is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from fkat_core import Finding, Phase
from fkat_doctor._evidence.collector import Evidence

Trigger = Literal[
    "tick",  # ten times a second at first, and later every one to five seconds
    "trend",  # those ticks at which `Evidence.typical` is worked out anew: later, every five seconds
]


class Result(NamedTuple):
    """The findings are reported. The rest is for the checks that need this one, so that one fault gives one finding."""

    findings: Sequence[Finding] = ()
    """One that is given again updates the earlier one."""
    suspected_phase: Phase | None = None
    """The phase that seems to be at fault, even if that is not yet enough for a finding."""
    suspected_ranks: frozenset[int] = frozenset()
    """Likewise the ranks."""
    for_first_rank: Finding | None = None
    """Not reported here, as rank 0 reports it once for all the ranks that have it."""
    seconds_explained: float = 0.0
    """What all its findings so far have cost."""


Results = Mapping[str, Result]
"""By the name of the check, which is that of its file."""


class Check(ABC):
    """Judges the evidence. Checks run one at a time, and never within a step on the training thread."""

    order: ClassVar[int] = 1000
    """Lower runs first, and equals run by name."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The checks whose latest results it is given. They must run before it."""
    runs_on: ClassVar[tuple[Trigger, ...]] = ("tick",)
    per_model: ClassVar[bool] = True
    """It is made anew when the script goes on to another trial."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    @abstractmethod
    def check(self, final: bool, earlier: Results) -> Result:
        """`final` means that the run, or this model's training, is over, so no more evidence is worth waiting for."""
