"""Whether B learns as well as A: no NaN, and no loss that is clearly higher at the same step."""

import math
import re
import statistics
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from fkat_report._compare.noise import Margin
from fkat_report._compare.record import Record
from fkat_report._compare.results import LEAST_CHANGE, Change, Reason, Result

_NOT_A_LOSS = {"scale", "scaler", "weight", "coef", "factor", "std", "time", "s"}
_TAIL = 0.25  # the part of the common steps that is compared
_LAG = 0.1  # the share of the steps by which a run with another seed may be behind
_MOST_POINTS = 200_000
_ENOUGH_POINTS = 5
_MOST_INDEPENDENT = 200

Curve = dict[int, float]


class _Measurement(NamedTuple):
    """How a loss has changed, and over which steps that was measured."""

    change: Change
    first: int
    last: int


def compare_loss(a: Record, b: Record, threshold: float) -> Result:
    before = _curves(a)
    after = _curves(b)
    result = Result()
    for name, curve in after.items():
        old = before.get(name, {})
        broken = _not_finite(name, old, curve, b)
        if broken:
            result.reasons.append(broken)
            continue
        lost_from = _lost_from(old)
        if lost_from is not None:
            message = f"A's {name} is {_spelt(old[lost_from])} from step {lost_from:,}, and B's is not."
            result.reasons.append(Reason(name, "note", message))
        measured = _measure(_finite(old), _finite(curve), threshold)
        if measured:
            result.changes[name] = measured.change
            reason = _judge(name, measured, threshold)
            if reason:
                result.reasons.append(reason)
    missing = [name for name in before if name not in after]
    if missing:
        message = f"Only A has a record of {', '.join(missing)}."
        result.reasons.append(Reason("loss", "note", message))
    return result


def _judge(name: str, measured: _Measurement, threshold: float) -> Reason | None:
    change, first, last = measured
    where = f"at step {last:,}" if first == last else f"over steps {first:,} to {last:,}"
    figures = f"{change.b:.4g} against {change.a:.4g} {where}"
    allowed = threshold * abs(change.a)
    if change.growth > max(allowed, change.floor, change.margin.doubt):
        if change.significant:
            return Reason(name, "fail", f"B's {name} is higher: {figures}.")
        return Reason(name, "inconclusive", f"B's {name} may be higher: {figures}.")
    if change.significant and abs(change.growth) > allowed:
        direction = "higher" if change.growth > 0 else "lower"
        return Reason(name, "note", f"B's {name} is {direction}: {figures}.")
    return None


def is_loss(name: str) -> bool:
    words = set(re.split(r"[^a-z]+", name.lower()))
    return "loss" in words and not words & _NOT_A_LOSS


def _curves(record: Record) -> dict[str, Curve]:
    """The first rank's loss curves, by name. Of several values for a step the last counts, unless one is not finite."""
    curves: dict[str, Curve] = defaultdict(dict)
    names = {name for name in record.summary["metrics"] if is_loss(name)}
    if not names:
        return {}
    least_gap = len(record.numbers) // _MOST_POINTS
    for process in record.lead:
        own: dict[str, Curve] = defaultdict(dict)
        for metrics in process.metrics():
            for name in names & metrics.values.keys():
                _add_point(own[name], metrics.step, metrics.values[name], least_gap)
        # A restart does its steps again, and may log others of them.
        for name, curve in own.items():
            first = min(curve)
            earlier = {step: value for step, value in curves[name].items() if step < first}
            curves[name] = earlier | curve
    return {name: dict(sorted(curve.items())) for name, curve in sorted(curves.items())}


def _add_point(curve: Curve, step: int, value: float, least_gap: int) -> None:
    """Add a point, unless it is within `least_gap` steps of the last, so that a very long curve is thinned.

    A point at which the curve stops being finite, or becomes finite again, is always kept.
    """
    if curve:
        last = next(reversed(curve))
        if last < step < last + least_gap and math.isfinite(value) == math.isfinite(curve[last]):
            return
    if math.isfinite(curve.get(step, 0.0)):
        curve[step] = value


def _finite(curve: Curve) -> Curve:
    return {step: value for step, value in curve.items() if math.isfinite(value)}


def _not_finite(name: str, a: Curve, b: Curve, record: Record) -> Reason | None:
    """A failure if B's loss has a NaN or an infinity, and otherwise None.

    Such values are excused if A has some too and B recovers on every rank, as happens with mixed precision.
    """
    bad = [step for step, value in b.items() if not math.isfinite(value)]
    if bad and (bad[-1] == max(b) or len(_finite(a)) == len(a)):
        return Reason(name, "fail", f"B's {name} is {_spelt(b[bad[0]])} at step {bad[0]:,}.")
    for rank, process in record.run.ranks.items():
        last = process.latest_metrics().get(name, 0.0)
        if not math.isfinite(last):
            return Reason(name, "fail", f"B's {name} ends as {_spelt(last)} on rank {rank}.")
    return None


def _lost_from(curve: Curve) -> int | None:
    """The step from which the curve is never finite again, or None if it ends finite."""
    last_finite = max(_finite(curve), default=-1)
    return next((step for step in curve if step > last_finite), None)


def _spelt(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"


def _measure(a: Curve, b: Curve, threshold: float) -> _Measurement | None:
    """Compare two curves over the last quarter of their common steps. None if they have none.

    It uses medians, as thinning keeps the spikes. The points are the sparser curve's, and the other is interpolated.
    """
    if not (a and b):
        return None
    start = max(min(a), min(b))
    end = min(max(a), max(b))
    steps_of_a = [step for step in a if start <= step <= end]
    steps_of_b = [step for step in b if start <= step <= end]
    steps = min(steps_of_a, steps_of_b, key=len)
    if not steps:
        return None
    in_tail = len(steps) - bisect_left(steps, end - _TAIL * (end - start))
    fewest = max(min(_ENOUGH_POINTS, len(steps) // 2), 1)
    tail = steps[-max(in_tail, fewest) :]
    old = _at(a, tail)
    new = _at(b, tail)
    level = statistics.median(old)
    if len(tail) < _ENOUGH_POINTS:
        margin = Margin(2 * threshold * abs(level), threshold * abs(level))
    else:
        margin = _margin_of_median([after - before for before, after in zip(old, new, strict=True)])
    lagging = [step - _LAG * (end - start) for step in tail]
    behind = max(statistics.median(_at(a, lagging)) - level, 0)
    margin = Margin(math.hypot(margin.noise, behind), math.hypot(margin.doubt, behind))
    # Near zero, twice the loss is nothing beside what has been learnt.
    early_count = max(min(len(steps) // 10, _ENOUGH_POINTS), 1)
    early = statistics.median(_at(a, steps[:early_count]))
    floor = LEAST_CHANGE * max(abs(level), min(early - level, 50 * abs(level)))
    change = Change(level, statistics.median(new), margin, floor, unit="")
    return _Measurement(change, tail[0], tail[-1])


def _margin_of_median(differences: list[float]) -> Margin:
    """The margin of error of the median of these differences.

    It is wider than that for times, as a job logs several losses and each is a chance of a false alarm.
    """
    usual = statistics.median(differences)
    deviation = 1.4826 * statistics.median(abs(difference - usual) for difference in differences)
    count = min(len(differences), _MOST_INDEPENDENT)
    return Margin.of(2 * deviation / math.sqrt(count), count - 1)


def _at(curve: Curve, steps: list[int] | list[float]) -> list[float]:
    """The curve's values at these steps, interpolated."""
    known = list(curve)
    values = []
    for step in steps:
        index = min(bisect_left(known, step), len(known) - 1)
        left = known[max(index - 1, 0)]
        right = known[index]
        share = min((step - left) / (right - left), 1) if right > left else 1.0
        values.append(curve[left] * (1 - share) + curve[right] * share)
    return values
