"""Measures the wall time for the same steps, and its parts. All are in seconds a step."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from fkat_report._compare import noise
from fkat_report._compare.noise import Margin
from fkat_report._compare.pairing import Pair, Side
from fkat_report._compare.record import BETWEEN, STEP_PHASES
from fkat_report._compare.results import LEAST_CHANGE, Change

WALL = "wall time"
DEVICE_WORK = "device work"
OUTSIDE_STEPS = ("checkpoint", "validation", "test", "predict", BETWEEN)
DEVICE_PARTS = [f"device {part}" for part in (*STEP_PHASES, "idle")]

_LEAST_SECONDS = 1e-4  # the size of our own cost, and of how the interpreter varies from run to run
_FEWEST_REGULAR = 3
_IDLE_SPREAD = 0.1  # the device's idleness is sampled, where its steps are timed


def measure_times(pair: Pair) -> dict[str, Change]:
    a = pair.a
    b = pair.b
    step = _per_step(a.steady, b.steady)
    pauses, in_steps = _pauses(pair, step)
    outside = {part: _outside_steps(pair, part) for part in OUTSIDE_STEPS}
    parts = [step, pauses, *outside.values()]
    margin = noise.combined([in_steps, *(part.margin for part in outside.values())])
    wall = Change(sum(part.a for part in parts), sum(part.b for part in parts), margin)
    in_a_step = {"step": step} | {phase: _in_phase(pair, phase) for phase in STEP_PHASES}
    if a.record.device and b.record.device:
        in_a_step |= _on_device(a.record.device, b.record.device, step.margin, pauses)
    happened = [part for part, change in outside.items() if change.a or change.b]
    outside = {part: outside[part] for part in outside if part in happened or part == "checkpoint"}
    return (
        _with_floor({WALL: wall}, wall.a)
        | _with_floor(in_a_step, in_a_step["step"].a)
        | _with_floor({"pauses": pauses} | outside, wall.a)
    )


def regular_pauses(side: Side) -> list[int]:
    """The steps of the run's longest pauses if they come at a fixed interval, which shows that the job causes them."""
    if len(side.pauses) < _FEWEST_REGULAR:
        return []
    least = sorted(side.pauses.values())[-_FEWEST_REGULAR] / 2
    steps = [step for step, seconds in side.pauses.items() if seconds >= least]
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    interval = statistics.median_low(gaps)
    on_time = [gap for gap in gaps if abs(gap - interval) <= 0.02 * interval]
    goes_on = side.numbers[-1] - steps[-1] <= 2 * interval  # or it was one burst
    return steps if len(on_time) >= 0.75 * len(gaps) and goes_on else []


def _with_floor(changes: dict[str, Change], whole: float) -> dict[str, Change]:
    floor = max(LEAST_CHANGE * whole, _LEAST_SECONDS)
    return {name: change._replace(floor=floor) for name, change in changes.items()}


def _per_step(a: Sequence[float], b: Sequence[float]) -> Change:
    return Change(sum(a) / len(a), sum(b) / len(b), noise.of_difference(a, b))


def _in_phase(pair: Pair, phase: str) -> Change:
    sides = {"a": pair.a, "b": pair.b}
    unmeasured = tuple(name for name, side in sides.items() if phase in side.unmeasured)
    return _per_step(pair.a.phases[phase], pair.b.phases[phase])._replace(unmeasured=unmeasured)


def _pauses(pair: Pair, step: Change) -> tuple[Change, Margin]:
    """The change in pauses, and the margin of steps and pauses together, as a busy machine lengthens both at once."""
    whole = noise.block_differences(pair.a.whole, pair.b.whole)
    steady = noise.block_differences(pair.a.steady, pair.b.steady)
    paused = [total - unpaused for total, unpaused in zip(whole, steady, strict=True)]
    margin = noise.of_mean(paused)
    together = noise.of_difference(pair.a.whole, pair.b.whole)
    fixed_a, chance_a = _by_regularity(pair.a)
    fixed_b, chance_b = _by_regularity(pair.b)
    if fixed_a or fixed_b:
        by_chance = Margin.of(math.hypot(*chance_a, *chance_b))
        of_the_sum = noise.combined([noise.of_totals(fixed_a, fixed_b), by_chance])
        margin = min(margin, of_the_sum.times(1 / pair.count))
        together = min(together, noise.combined([step.margin, margin]))
    a = sum(pair.a.pauses.values()) / pair.count
    b = sum(pair.b.pauses.values()) / pair.count
    return Change(a, b, margin), together


def _by_regularity(side: Side) -> tuple[list[float], list[float]]:
    """The seconds of its regular pauses, and of the others."""
    regular = dict.fromkeys(regular_pauses(side))
    others = [seconds for step, seconds in side.pauses.items() if step not in regular]
    return [side.pauses[step] for step in regular], others


def _outside_steps(pair: Pair, part: str) -> Change:
    keys = sorted(key for key in {*pair.a.record.events, *pair.b.record.events} if key[0] == part)
    series = [pair.events(key) for key in keys]
    if part == "checkpoint":  # whether one falls in a step or after it makes no difference
        in_a = [seconds for a, _ in series for seconds in a]
        in_b = [seconds for _, b in series for seconds in b]
        series = [(in_a, in_b)]
    margin = noise.combined(noise.of_totals(a, b) for a, b in series).times(1 / pair.span)
    total_a = sum(sum(a) for a, _ in series)
    total_b = sum(sum(b) for _, b in series)
    return Change(total_a / pair.span, total_b / pair.span, margin)


def _on_device(
    a: dict[str, Any],
    b: dict[str, Any],
    on_host: Margin,
    pauses: Change,
) -> dict[str, Change]:
    """The rows for the step, the device's work and its parts, by the device's clock.

    This step replaces the host's, which may be far shorter for as long as the host can run ahead.
    """
    before = _device_parts(a)
    after = _device_parts(b)
    # The device's own error takes its steps for independent, so the host's, which does not, may be the larger.
    margin = max(Margin.of(math.hypot(a["step_error"], b["step_error"])), on_host)
    idle = "device idle"
    # The host's pauses have a row of their own.
    before[idle] = max(before[idle] - pauses.a, 0)
    after[idle] = max(after[idle] - pauses.b, 0)
    step = Change(sum(before.values()), sum(after.values()), margin)
    sampled = Margin.of(_IDLE_SPREAD * math.hypot(before[idle], after[idle]))
    work = Change(step.a - before[idle], step.b - after[idle], noise.combined([margin, sampled]))
    parts = {name: Change(before[name], after[name], margin) for name in before}
    return {"step": step, DEVICE_WORK: work, **parts}


def _device_parts(device: dict[str, Any]) -> dict[str, float]:
    idle = sum(seconds for phase, seconds in device["idle"].items() if phase != "checkpoint")
    busy = {f"device {phase}": device["phases"].get(phase, 0.0) for phase in STEP_PHASES}
    return busy | {"device idle": idle}
