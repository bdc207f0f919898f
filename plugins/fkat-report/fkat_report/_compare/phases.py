"""Which phase of a step has grown. A busy machine slows every phase, and slower code only some."""

import math

from fkat_report._compare.record import STEP_PHASES
from fkat_report._compare.results import Change
from fkat_report._compare.times import DEVICE_PARTS, DEVICE_WORK

_CLEARLY = 1.5  # times as long as the growth of the rest of the step would explain


class Phases:
    """Sets each phase's change against that of the rest of the step."""

    def __init__(self, changes: dict[str, Change], is_split_alike: bool) -> None:
        self._changes = changes
        self._step = changes["step"]
        self._has_device = DEVICE_WORK in changes
        # With a device's times, the host's phases are only where it waits.
        self._can_be_blamed = is_split_alike and not self._has_device

    def changed_most(self) -> str:
        """The phase whose time has moved furthest in the same direction as the step's."""
        names = DEVICE_PARTS if self._has_device else STEP_PHASES
        direction = math.copysign(1, self._step.growth)
        return max(names, key=lambda name: direction * self._changes[name].growth)

    def clearly_grew(self) -> str | None:
        """The phase that has grown far more than the rest of the step, if any, even if the step is no slower."""
        if not self._can_be_blamed:
            return None
        grown = {}
        for name in STEP_PHASES:
            phase = self._changes[name]
            rest = self._rest_of_step(phase)
            machine = max(rest.b / rest.a, 1) if rest.a > self._step.floor else 1
            if phase.significant and phase.b > _CLEARLY * machine * phase.a:
                grown[name] = phase.growth
        return max(grown, key=grown.__getitem__, default=None)

    def grew_alone(self, allowed: float) -> str | None:
        """The phase that has grown by more than `allowed` seconds, if any, after allowing for a slower machine.

        The growth of the rest of the step shows how much slower the machine is.
        """
        if not self._can_be_blamed:
            return None
        name = max(STEP_PHASES, key=self._certain_growth)
        phase = self._changes[name]
        rest = self._rest_of_step(phase)
        machine = max(rest.b / rest.a, 1) if self._step.a > 2 * phase.a else math.inf
        own_growth = phase.b - machine * phase.a
        return name if own_growth > max(allowed, 2 * phase.noise) else None

    def all_but_one_held(self) -> bool:
        """Whether the rest of the step grew at under a quarter of the rate of the phase that grew most."""
        if not self._can_be_blamed:
            return False
        phases = [self._changes[name] for name in STEP_PHASES]
        phase = max(phases, key=lambda phase: phase.growth)
        rest = self._rest_of_step(phase)
        return rest.a > self._step.floor and 4 * rest.growth * phase.a < phase.growth * rest.a

    def _certain_growth(self, name: str) -> float:
        return self._changes[name].growth - 2 * self._changes[name].noise

    def _rest_of_step(self, phase: Change) -> Change:
        return Change(self._step.a - phase.a, self._step.b - phase.b)
