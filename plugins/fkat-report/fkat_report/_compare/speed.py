"""Judges the times: slower than allowed, within it, or too noisy to tell."""

import math
from collections.abc import Iterator

from fkat_core import format_seconds
from fkat_report._compare import noise
from fkat_report._compare.causes import hot_lines, lines_that_grew, slowest_rank
from fkat_report._compare.machine import excuse
from fkat_report._compare.pairing import Pair
from fkat_report._compare.phases import Phases
from fkat_report._compare.record import BETWEEN, STEP_PHASES, Record
from fkat_report._compare.results import Change, Details, Reason, Result, details_of
from fkat_report._compare.times import DEVICE_WORK, OUTSIDE_STEPS, WALL, measure_times, regular_pauses

STARTUP = "start-up"
_SUBJECTS = {
    "pauses": "Pauses take",
    "checkpoint": "Checkpoints take",
    "validation": "Validation takes",
    "test": "Testing takes",
    "predict": "Prediction takes",
    BETWEEN: "The work between epochs takes",
}
_COLD_START = 10.0  # seconds that a cold file cache may add


def compare_speed(pair: Pair, threshold: float, ignored: frozenset[str]) -> Result:
    changes = measure_times(pair)
    judge = _Judge(pair, changes, threshold, ignored)
    reasons = list(judge.reasons())
    failures = [reason for reason in reasons if reason.outcome == "fail"]
    suspects = [reason for reason in failures if judge.may_be_the_machine(reason.name)]
    why = excuse(pair, changes[WALL]) if suspects else None
    if why:
        reasons = [reason.in_doubt(why) if reason in suspects else reason for reason in reasons]
    if _in_own_processes(pair):
        before = pair.a.record.startup
        startup = Change(before, pair.b.record.startup, floor=max(before / 2, 1.0))
        changes[STARTUP] = startup
        if startup.significant and startup.growth > 0:
            allowed = threshold * changes[WALL].a * pair.span
            reasons.append(_slower_start(pair, startup, allowed))
    return Result(changes, reasons)


def _slower_start(pair: Pair, startup: Change, allowed: float) -> Reason:
    matters = startup.growth > max(2 * startup.a, _COLD_START, allowed)
    longer = format_seconds(startup.growth)
    message = f"B takes {longer} longer to start, which is measured only once."
    details = hot_lines(pair, STARTUP, startup.growth)
    return Reason(STARTUP, "inconclusive" if matters else "note", message, details)


def _in_own_processes(pair: Pair) -> bool:
    """Whether the runs were made by different processes. In a notebook they share one, and start-up is its age."""
    a = pair.a.record.lead[-1]
    b = pair.b.record.lead[-1]
    return (a.host, a.pid, a.info.get("mark")) != (b.host, b.pid, b.info.get("mark"))


class _Judge:
    """Turns the measured times into reasons: one for the step, and one for each other part that has changed."""

    def __init__(
        self,
        pair: Pair,
        changes: dict[str, Change],
        threshold: float,
        ignored: frozenset[str],
    ) -> None:
        self._pair = pair
        self._changes = changes
        self._threshold = threshold
        self._ignored = ignored
        self._step = changes["step"]
        self._wall = changes[WALL]
        self._phases = Phases(changes, pair.is_split_alike)
        self._parts = {name: changes[name] for name in ("pauses", *OUTSIDE_STEPS) if name in changes}
        self._growth = self._growth_that_counts()

    def reasons(self) -> Iterator[Reason]:
        found = [self._of_steps(), *self._of_device(), *self._of_parts()]
        yield from found
        outcomes = {reason.outcome for reason in found if reason.name not in self._ignored}
        if "fail" in outcomes:
            return
        wall = self._wall
        allowed = self._allowed(wall)
        amount = f"{_more(self._growth, wall.a)} wall time for the same steps"
        if self._growth > max(allowed, wall.noise):
            details = hot_lines(self._pair, WALL, self._growth)
            yield Reason(WALL, "fail", f"B takes {amount}, in several parts.", details)
        elif "inconclusive" not in outcomes:
            doubt = self._doubt()
            if self._growth + doubt > allowed:
                message = f"B takes {amount}, {_give_or_take(doubt, wall)}."
                yield Reason(WALL, "inconclusive", message, self._advice(doubt))

    def may_be_the_machine(self, name: str) -> bool:
        """Whether a busy machine could explain the growth of this row.

        A busy machine slows everything about alike, and does not pause at regular intervals.
        """
        step = self._step
        if name == WALL:
            return True
        if name == DEVICE_WORK:
            return False
        if name == "step":
            grew_alone = self._phases.grew_alone(self._allowed(step))
            return not grew_alone and not self._phases.all_but_one_held()
        if name == "pauses":
            return not regular_pauses(self._pair.b)
        part = self._changes[name]
        return part.b * step.a < 2 * part.a * max(step.a, step.b)

    def _growth_that_counts(self) -> float:
        """The growth of the wall time, without the parts that are ignored."""
        # A pause that A happened to have must not hide what B has lost elsewhere.
        pauses = self._changes["pauses"]
        luck = 0.0 if pauses.significant else min(pauses.growth, 0)
        ignored = sum(part.growth for name, part in self._parts.items() if name in self._ignored)
        growth = self._wall.growth - luck - ignored
        if "step" in self._ignored:
            growth -= self._wall.growth - sum(part.growth for part in self._parts.values())
        return growth

    def _allowed(self, change: Change) -> float:
        return max(self._threshold * change.a, change.floor)

    def _doubt(self) -> float:
        """The wall time's margin at 95% confidence. That of pauses is left out, or no run with a pause could pass."""
        parts = {"step": self._step} | self._parts
        uncounted = {"pauses", *self._ignored}
        margins = [part.margin for name, part in parts.items() if name not in uncounted]
        return noise.combined(margins).doubt

    def _of_steps(self) -> Reason:
        step = self._step
        allowed = self._allowed(step)
        is_over = step.growth > allowed
        differences = noise.block_differences(self._pair.a.steady, self._pair.b.steady)
        lasts = is_over and noise.lasting_rise(differences) > allowed
        alone = self._phases.grew_alone(allowed) if is_over else None
        if not (step.significant or lasts or alone):
            return self._with_what_grew(self._of_steps_within_noise(allowed))
        message = self._about_steps(alone)
        if step.growth <= 0:
            return self._with_what_grew(Reason("step", "note", message))
        details = self._causes(alone)
        onset = self._onset(differences, allowed) if lasts else None
        if onset:
            details += details_of(when=f"from about step {onset:,} to the end")
        if is_over:
            return Reason("step", "fail", message, details)
        if step.growth + step.margin.doubt > allowed:
            details += self._advice(step.margin.doubt)
            return Reason("step", "inconclusive", message, details)
        return Reason("step", "note", message, details)

    def _of_steps_within_noise(self, allowed: float) -> Reason:
        step = self._step
        amount = _steps_take(step)
        if step.growth + step.margin.doubt > allowed:
            message = f"{amount}, {_give_or_take(step.noise, step)}."
            return Reason("step", "inconclusive", message, self._advice(step.margin.doubt))
        if abs(step.growth) <= allowed:
            return Reason("step", "note", "Step time is the same, within noise.")
        return Reason("step", "note", f"{amount}, unevenly.")

    def _about_steps(self, alone: str | None) -> str:
        """A sentence on how the step's time changed. `alone` is the phase that has grown by itself, if one has."""
        amount = _steps_take(self._step)
        if alone and 2 * self._changes[alone].growth < self._step.growth:
            return f"{self._about_phase(alone)} {amount}."
        if not self._pair.is_split_alike:
            return f"{amount}."
        phase = alone or self._phases.changed_most()
        return f"{amount}, mostly in {phase.replace('idle', 'idleness')}."

    def _causes(self, alone: str | None) -> Details:
        rank = slowest_rank(self._pair, self._step.growth)
        if rank:  # the first rank's lines are only where it waits
            return (rank,)
        growth = min(self._step.growth, self._changes[alone or "step"].growth)
        return hot_lines(self._pair, "step", growth, alone)

    def _with_what_grew(self, reason: Reason) -> Reason:
        """Add any phase or line that has clearly grown to the reason, as the rest of the step may hide or offset it."""
        if DEVICE_WORK in self._changes:  # the host's phases are then only where it waits
            return reason
        name = self._phases.clearly_grew()
        if name is None:
            lines = lines_that_grew(self._pair, self._step.a)
            return reason._replace(details=lines + reason.details)
        lines = hot_lines(self._pair, "step", self._changes[name].growth, name)
        message = f"{self._about_phase(name)} {reason.message}"
        return reason._replace(message=message, details=lines + reason.details)

    def _about_phase(self, name: str) -> str:
        phase = self._changes[name]
        subject = "work outside the phases" if name == "other" else name
        return f"B's {subject} takes {format_seconds(phase.b)} a step against {format_seconds(phase.a)}."

    def _onset(self, differences: list[float], allowed: float) -> int | None:
        """The step from which every block is slower than allowed, unless that is so from the start."""
        fine = [index for index, difference in enumerate(differences) if difference <= allowed]
        if not fine:
            return None
        first_slow = noise.blocks(self._pair.count)[fine[-1] + 1]
        return int(self._pair.b.numbers[first_slow.start])

    def _of_device(self) -> Iterator[Reason]:
        """Fail B if the device's work has grown but the step has not, as when the work fills time that was idle."""
        work = self._changes.get(DEVICE_WORK)
        allowed = self._allowed(self._step)
        if work and work.growth > max(allowed, work.noise) and self._step.growth <= allowed:
            message = f"The device has {_more(work.growth, work.a)} work in each step."
            yield Reason(DEVICE_WORK, "fail", message)

    def _of_parts(self) -> Iterator[Reason]:
        allowed = self._allowed(self._wall)
        for name, part in self._parts.items():
            # Time that has only moved here from another part is no loss.
            is_lost = self._growth > allowed or name in self._ignored
            if part.growth > allowed and is_lost:
                yield self._of_costly_part(name, part)
            elif part.significant:
                yield Reason(name, "note", self._about_part(name, part))

    def _of_costly_part(self, name: str, part: Change) -> Reason:
        message = self._about_part(name, part)
        details = self._when(name) + hot_lines(self._pair, name, part.growth)
        if part.significant:
            return Reason(name, "fail", message, details)
        details += details_of(next="That may be chance. Run B again, or both for longer.")
        return Reason(name, "inconclusive", message, details)

    def _about_part(self, name: str, part: Change) -> str:
        steps = self._pair.count if name == "pauses" else self._pair.span
        before = format_seconds(part.a * steps)
        after = format_seconds(part.b * steps)
        share = _more(part.growth, self._wall.a)
        return f"{_SUBJECTS[name]} {after} against {before}, which is {share} wall time."

    def _when(self, name: str) -> Details:
        pair = self._pair
        if name == "pauses":
            return details_of(when=_when_b_pauses(pair))
        if name != BETWEEN and pair.end_together:
            in_a = _occasions(pair.a.record, name)
            in_b = _occasions(pair.b.record, name)
            if in_a != in_b:
                return details_of(count=f"{in_b:,} in B, and {in_a:,} in A")
        return ()

    def _advice(self, doubt: float) -> Details:
        advice = "Run both for longer or on a quieter machine."
        if self._wall.a:
            provable = 2 * doubt / self._wall.a
            if provable > self._threshold:
                advice += f" These runs can settle a threshold of about {math.ceil(100 * provable)}%."
        return details_of(next=advice)


def _when_b_pauses(pair: Pair) -> str:
    phase = max(STEP_PHASES, key=lambda phase: pair.b.paused_in[phase] - pair.a.paused_in[phase])
    regular = regular_pauses(pair.b)
    if regular:
        steps = ", ".join(f"{step:,}" for step in regular[:3])
        return f"at steps {steps} and so on, mostly in {phase}"
    pauses = pair.b.pauses
    longest = max(pauses, key=pauses.__getitem__)
    which = f"the longest of {len(pauses):,} is " if len(pauses) > 1 else "once, "
    return f"{which}{format_seconds(pauses[longest])} at step {longest:,}, mostly in {phase}"


def _occasions(record: Record, name: str) -> int:
    """After how many of its steps the run did this, such as a validation or a checkpoint."""
    steps: set[int] = set()
    for (part, _), events in record.events.items():
        if part == name:
            steps.update(step for step, _ in events)
    return len(steps)


def _steps_take(step: Change) -> str:
    return f"B's steps take {_more(step.growth, step.a)} time"


def _more(growth: float, whole: float) -> str:
    share = abs(growth) / whole if whole else math.inf
    if share == math.inf:
        amount = format_seconds(abs(growth))
    elif share < 0.1:
        amount = f"{share:.1%}"
    else:
        amount = f"{share:,.0%}"
    return f"{amount} {'more' if growth >= 0 else 'less'}"


def _give_or_take(margin: float, change: Change) -> str:
    return f"give or take {_more(margin, change.a).removesuffix(' more')}"
