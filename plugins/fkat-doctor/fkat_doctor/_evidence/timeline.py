"""Turns stacks into samples, by joining what py-spy saw from outside with what only the process itself knows.

py-spy has the right line, and no idea of steps. The driver's marks say in which step and phase a moment lay, and the
doctor's own glances say what the device was doing. Where py-spy has not looked, the glances stand in for it.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from fkat_core import Mark, Run
from fkat_doctor._evidence.spy import Stack, Stretch
from fkat_doctor._record.places import DeviceState, Doing

_GLANCES_KEPT = 2048
_STAMP_ERROR = 0.002  # py-spy notes the time a little after it has read a stack
_RARE_PHASE = 4  # a phase is rare for a stack that was seen this many times as often in another
_TIME = attrgetter("time")


class Sighting(NamedTuple):
    """The training thread at one moment."""

    time: float
    seconds: float
    """The time that it stands for."""
    stack: Stack
    mark: Mark
    device: DeviceState | None
    in_eval_mode: bool
    """The model is in eval mode, although it was in train mode during the last backward pass that was seen."""
    held_up_by: Doing | None = None
    """The garbage collection or suspension that stopped all threads at this moment, if any."""


class _HoldUp(NamedTuple):
    """A time in which all threads stood still, which made a glance late."""

    start: float
    end: float
    cause: Doing


class Timeline:
    """Gives out sightings for each moment once: from py-spy where it has looked, and else from glances."""

    def __init__(self, run: Run) -> None:
        self.until = -math.inf
        """The time up to which sightings have been given out."""
        self._marks = run.driver.keep_marks()
        self._glances: deque[Sighting] = deque(maxlen=_GLANCES_KEPT)
        self._hold_ups: deque[_HoldUp] = deque(maxlen=_GLANCES_KEPT)
        # How often each stack, by its hash, has been seen in each stage and phase.
        self._phases: dict[int, Counter[tuple[object, ...]]] = defaultdict(Counter)

    def add_glance(self, glance: Sighting, due: float) -> None:
        """Add a sighting from inside the process, which was to be taken at `due`."""
        self._glances.append(glance)
        self._count_phase(glance.stack, glance.mark)
        if glance.held_up_by:
            self._hold_ups.append(_HoldUp(due, glance.time, glance.held_up_by))

    def glances_until(self, end: float) -> list[Sighting]:
        """The glances that have not been given out, for a time that py-spy has not covered."""
        found = []
        for glance in reversed(self._glances):
            if glance.time <= self.until:
                break
            if glance.time <= end:
                seconds = min(glance.seconds, glance.time - self.until)
                found.append(glance._replace(seconds=seconds))
        self.until = max(self.until, end)
        return found[::-1]

    def sightings_in(self, stretches: list[Stretch], rate: int) -> list[Sighting]:
        """A sighting for each of py-spy's samples, including those in which it saw no change."""
        found = self.glances_until(stretches[0].start)
        stretches = _parts_after(self.until, stretches)
        for stretch in stretches:
            mark = self._marks.at(stretch.start)
            if mark:
                self._count_phase(stretch.stack, mark)
        glances = _GlanceIndex(self._glances)
        for stretch in stretches:
            found += self._divide(stretch, rate, glances)
            self.until = stretch.end
        return found

    def _divide(self, stretch: Stretch, rate: int, glances: "_GlanceIndex") -> Iterator[Sighting]:
        pieces = max(round((stretch.end - stretch.start) * rate), 1)
        seconds = (stretch.end - stretch.start) / pieces
        hold_ups = []
        for hold_up in self._hold_ups:
            if hold_up.start < stretch.end and hold_up.end > stretch.start:
                hold_ups.append(hold_up)
        for piece in range(pieces):
            time = stretch.start + piece * seconds
            last_seen = max(stretch.start, time - 3 / rate)
            mark = self._mark_of(stretch.stack, last_seen - _STAMP_ERROR, time)
            glance = glances.closest(stretch.stack, mark, time)
            if glance is None:
                continue
            cause = next((hold_up.cause for hold_up in hold_ups if time < hold_up.end), None)
            yield Sighting(
                time,
                seconds,
                stretch.stack,
                mark or glance.mark,
                glance.device,
                glance.in_eval_mode,
                cause,
            )

    def _mark_of(self, stack: Stack, earliest: float, time: float) -> Mark | None:
        """Return the mark that held at `time`, or an earlier one if this stack is rarely seen in that mark's phase.

        py-spy's times are a little late, so the stack may belong to a mark that ended after `earliest`.
        """
        counts = self._phases[hash(stack)]
        latest = self._marks.at(time)
        if latest and (not counts or counts[_stage_and_phase(latest)] * _RARE_PHASE > max(counts.values())):
            return latest  # as nearly always, so the hundreds of marks before it need not be read
        marks = self._marks.between(earliest, time)
        most = max((counts[_stage_and_phase(mark)] for mark in marks), default=0)
        for mark in reversed(marks):
            if not most or counts[_stage_and_phase(mark)] * _RARE_PHASE > most:
                return mark
        return None

    def _count_phase(self, stack: Stack, mark: Mark) -> None:
        if len(self._phases) > _GLANCES_KEPT:
            self._phases.clear()
        self._phases[hash(stack)][_stage_and_phase(mark)] += 1


class _GlanceIndex:
    """Finds the glance that is most like a sighting from outside: at the same place, and close in time."""

    def __init__(self, glances: deque[Sighting]) -> None:
        self._by_trait: dict[object, list[Sighting]] = defaultdict(list)
        for glance in glances:
            for trait in (glance.stack, _stage_and_phase(glance.mark), None):
                self._by_trait[trait].append(glance)

    def closest(self, stack: Stack, mark: Mark | None, time: float) -> Sighting | None:
        alike = self._by_trait.get(stack)
        if not alike and mark:
            alike = self._by_trait.get(_stage_and_phase(mark))
        if not alike:
            alike = self._by_trait[None]  # which has them all
        index = bisect_left(alike, time, key=_TIME)
        on_either_side = alike[max(index - 1, 0) : index + 1]
        return min(on_either_side, key=lambda glance: abs(glance.time - time), default=None)


def _parts_after(moment: float, stretches: list[Stretch]) -> list[Stretch]:
    """Cut off what lies before the moment. Recordings overlap, as one py-spy may end after the next has begun."""
    later = [stretch for stretch in stretches if stretch.end > moment]
    return [stretch._replace(start=max(stretch.start, moment)) for stretch in later]


def _stage_and_phase(mark: Mark) -> tuple[object, ...]:
    return mark.stage, mark.phase
