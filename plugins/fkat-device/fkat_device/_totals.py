"""Adds up the timed steps, and the samples of whether the device is idle, which are called looks.

Events show how long the device took to get through a phase, but not whether it worked or waited for the host meanwhile.
Looks at random moments show that.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from fkat_core import Phase
from fkat_device._clock import TimedStep


class Look(NamedTuple):
    """Whether the device was idle at one moment, and which phase the host was in."""

    phase: Phase
    seconds: float
    """The time since the look before."""
    is_idle: bool
    in_timed_step: bool


class _Idleness:
    """How much of the time that some looks stand for was idle."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.idle = 0.0

    def add(self, look: Look) -> None:
        self.seconds += look.seconds
        if look.is_idle:
            self.idle += look.seconds

    @property
    def share(self) -> float:
        return self.idle / (self.seconds or 1)


class Totals:
    """The sums over a stretch of training, from which its figures are worked out."""

    def __init__(self) -> None:
        self.steps = 0
        self._lead = 0.0
        self._squares = 0.0
        self._on_device: dict[Phase, float] = defaultdict(float)
        self._on_host: dict[Phase, float] = defaultdict(float)
        self._overall = _Idleness()
        self._by_phase: dict[Phase, _Idleness] = defaultdict(_Idleness)

    def add_look(self, look: Look) -> None:
        self._overall.add(look)
        if look.in_timed_step:
            self._by_phase[look.phase].add(look)

    def add_step(self, step: TimedStep) -> None:
        self.steps += 1
        self._lead += step.lead
        self._squares += sum(step.on_device.values()) ** 2
        for phase, seconds in step.on_device.items():
            self._on_device[phase] += seconds
            self._on_host[phase] += step.on_host[phase]

    def idle_in(
        self,
        on_device: dict[Phase, float],
        on_host: dict[Phase, float],
    ) -> dict[Phase, float]:
        """Estimate the idle seconds of each phase. An idle device has caught up, so they belong to the host's phase."""
        idle = {}
        for phase, seconds in on_device.items():
            idle[phase] = min(on_host[phase] * self._by_phase[phase].share, seconds)
        return idle

    def figures(self) -> dict[str, Any] | None:
        """The figures as the summary has them. None until there are both steps and looks."""
        if not (self.steps and self._overall.seconds):
            return None
        idle = self.idle_in(self._on_device, self._on_host)
        step = sum(self._on_device.values()) / self.steps
        variance = max(self._squares / self.steps - step**2, 0)
        working = {phase: seconds - idle[phase] for phase, seconds in self._on_device.items()}
        return {
            "busy_share": 1 - self._overall.share,
            "step_seconds": step,
            "step_error": math.sqrt(variance / self.steps),
            "phases": {phase: seconds / self.steps for phase, seconds in working.items()},
            "idle": {phase: seconds / self.steps for phase, seconds in idle.items()},
            "lead_seconds": self._lead / self.steps,
            "timed_steps": self.steps,
        }
