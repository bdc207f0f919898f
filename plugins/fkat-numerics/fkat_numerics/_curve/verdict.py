"""Makes the findings `loss_diverging` and `loss_spike` from the saved curves. A trial gets at most one of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fkat_core import Finding
from fkat_numerics._curve.facts import BATCHES_AFTER, JUMP, RECORD, Curve, Jump, Rise, curves_in
from fkat_numerics._records import Batch

_GROWTH = 1e3
_GROWTH_WITHOUT_A_DATASET = 1e6  # as in reinforcement learning, where targets grow with what is learnt
_FEWEST_RISES = 3  # a change of loss makes one
_LONGEST_PAUSE = 32  # steps between two rises, or three times as many as the later ones have taken
_MANY_SAMPLES = 16  # in a batch, whose loss one hard sample then moves little
_STEPS_TO_SPREAD = 10  # from the rank that had a bad batch to the others
_MOST_RISES_SHOWN = 8


def judge_curves(evidence: Mapping[str, Any], rank: int, is_over: bool) -> Iterator[Finding]:
    for curve in curves_in(evidence):
        rises = divergence(curve)
        if rises:
            yield _diverging(curve, rises)
            continue
        spikes = _spikes(curve, is_over)
        if spikes:
            yield _spike(curve, spikes[0], rank)


def follows_another_rank(finding: Finding, others: Iterable[Finding]) -> bool:
    """Whether this is a spike that comes shortly after one of the other ranks' findings.

    A bad batch's update makes the loss jump on every rank, a step later.
    """
    if finding.kind != "loss_spike":
        return False
    step = finding.step or 0
    return any(step - _STEPS_TO_SPREAD <= (other.step or 0) < step for other in others)


def divergence(curve: Curve) -> list[Rise]:
    """The rises of a divergence, or none. The weights must have grown too, which a change of loss does not do."""
    rises = _latest_climb(curve.rises)
    if curve.need_not_fall or not rises:
        return []
    healthy = _healthy_level(curve, rises)
    growth = rises[-1].loss / healthy
    largest_weight = _largest_weight(curve, rises)
    if largest_weight < JUMP * curve.first_weight or not curve.first_weight:
        return []
    if _ends_in_a_breakdown(curve, rises):
        return rises if growth > _GROWTH else []
    least = _GROWTH if rises[-1].batch.has_indices else _GROWTH_WITHOUT_A_DATASET
    has_stayed_high = rises[-1].lately > JUMP * healthy  # as a noisy loss sets records too
    is_beyond_noise = has_stayed_high or largest_weight > _GROWTH * curve.first_weight
    if growth > least and is_beyond_noise and len(rises) >= _FEWEST_RISES:
        return rises
    return []


def _healthy_level(curve: Curve, rises: Sequence[Rise]) -> float:
    """The loss before the rises, or the median of the early losses if higher, as the first may be low by chance."""
    return max(rises[0].before, curve.early_loss or 0.0)


def _latest_climb(rises: Sequence[Rise]) -> list[Rise]:
    """The last rises with no long pause between them. A climb that begins gently may be slow, so one pause is free."""
    climb = list(rises[-1:])
    for rise in reversed(rises[:-1]):
        span = climb[-1].step - climb[0].step
        sets_the_pace = len(climb) == 1 and climb[0].loss < JUMP * climb[0].before
        if not sets_the_pace and climb[0].step - rise.step > max(_LONGEST_PAUSE, 3 * span):
            break
        climb.insert(0, rise)
    return climb


def _ends_in_a_breakdown(curve: Curve, rises: Sequence[Rise]) -> bool:
    if curve.breakdown is None:
        return False
    return curve.breakdown.last_finite > JUMP * JUMP * _healthy_level(curve, rises)


def _largest_weight(curve: Curve, rises: Sequence[Rise]) -> float:
    at_the_end = curve.breakdown.largest_weight if curve.breakdown else 0.0
    return max(at_the_end, *(rise.largest_weight for rise in rises))


def _diverging(curve: Curve, rises: Sequence[Rise]) -> Finding:
    first = rises[0]
    last = rises[-1]
    largest_weight = _largest_weight(curve, rises)
    sentences = [
        f"The loss grew without bound from step {first.step}: "
        f"from {first.before:.3g} to {last.loss:.3g} at step {last.step}, "
        f"and the largest weight from {curve.first_weight:.2g} to {largest_weight:.2g}"
        f"{learning_rate(curve.first_rate, last.rate)}."
    ]
    if curve.breakdown and _ends_in_a_breakdown(curve, rises):
        sentences.append(f"That made NaN or infinity at step {curve.breakdown.step}.")
    elif curve.last_loss is not None and curve.last_loss < last.loss / JUMP:
        sentences.append(f"It ended at {curve.last_loss:.3g}.")
    advice = "Lower the learning rate, tenfold to begin with. Scaling the inputs and clipping the gradients help too."
    line = curve.optimizer_line
    samples: Sequence[int] = ()
    if first.batch.is_odd:
        sentences.append(f"It began with an odd batch: {'; '.join(first.batch.unusual[:2])}.")
        advice = "Repair or drop those samples, and clip the gradients, so that no single batch can do this."
        line = first.batch.line or line
        samples = first.batch.samples
    grown = next((rise.gradients for rise in rises if rise.gradients), [])
    sentences += _gradients(grown, "first")
    stride = math.ceil(len(rises) / _MOST_RISES_SHOWN)
    return Finding(
        "loss_diverging",
        " ".join(sentences),
        step=first.step,
        advice=advice,
        evidence=[f"At step {rise.step} the loss was {rise.loss:.3g}" for rise in rises[::stride]],
        key="loss_diverging",
        trial=curve.trial if curve.trial > 1 else None,
        samples=tuple(samples),
        **(line._asdict() if line else {}),
    )


def learning_rate(first: float | None, last: float | None) -> str:
    """The clause on the learning rate with which a sentence ends."""
    if last is None:
        return ""
    if first is not None and last > 1.5 * first:
        return f", as the learning rate rose from {first:.2g} to {last:.2g}"
    return f", at a learning rate of {last:.2g}"


def _spikes(curve: Curve, is_over: bool) -> list[Jump]:
    if curve.need_not_fall or curve.was_negative:
        return []
    ripe = [jump for jump in curve.jumps if is_over or len(jump.after) == BATCHES_AFTER]
    return [jump for jump in ripe if _is_a_spike(jump, curve)]


def _is_a_spike(jump: Jump, curve: Curve) -> bool:
    if curve.breakdown and 0 <= curve.breakdown.step - jump.step <= BATCHES_AFTER:
        return False  # the finding about the non-finite step covers it
    # The jump must be at least as far above the recent high as that is above the median.
    noise = jump.recent_high / jump.usual if jump.usual > 0 else math.inf
    if jump.loss < max(noise, JUMP * jump.batches_a_step) * jump.recent_high:
        return False
    if jump.batch.is_odd:
        return True
    margin = RECORD if len(jump.batch.samples) >= _MANY_SAMPLES else JUMP
    is_a_record = jump.loss > jump.highest * margin
    halfway_down = math.sqrt(jump.loss * jump.recent_high)  # on a logarithmic scale
    comes_straight_back = bool(jump.after) and jump.after[0] < halfway_down
    had_fallen = curve.early_loss is not None and jump.usual < curve.early_loss
    is_from_a_dataset = jump.batch.has_indices and not jump.batch.is_short
    return is_a_record and comes_straight_back and had_fallen and is_from_a_dataset


def _spike(curve: Curve, jump: Jump, rank: int) -> Finding:
    batch = jump.batch
    sentences = [
        f"The loss jumped to {jump.loss:.3g} at step {jump.step}, "
        f"{_times(jump.loss / jump.usual)} the usual {jump.usual:.3g}."
    ]
    if batch.unusual:
        sentences.append(f"Odd in that batch: {'; '.join(batch.unusual[:2])}.")
    sentences += batch.shapes
    sentences += _gradients(jump.gradients, "most")
    later = [other for other in curve.jumps if other.step > jump.step]
    again = [str(other.step) for other in later if other.loss * JUMP > jump.loss]
    if again:
        noun = "steps" if len(again) > 1 else "step"
        sentences.append(f"It jumped again at {noun} {', '.join(again)}.")
    return Finding(
        "loss_spike",
        " ".join(sentences),
        rank,
        jump.step,
        advice=_advice(batch),
        evidence=_spike_evidence(jump),
        key="loss_spike",
        trial=curve.trial if curve.trial > 1 else None,
        samples=batch.samples,
        **(batch.line._asdict() if batch.line else {}),
    )


def _spike_evidence(jump: Jump) -> list[str]:
    evidence = [f"The recent losses had reached {jump.recent_high:.3g}, and the trial's {jump.highest:.3g}"]
    if jump.after:
        losses = ", ".join(f"{loss:.3g}" for loss in jump.after)
        evidence.append(f"The next were {losses}")
    evidence += [f"In the batch, {text}" for text in jump.batch.unusual]
    return evidence


def _advice(batch: Batch) -> str:
    what = "Repair or drop those samples" if batch.is_odd else "Look at that batch's samples and their targets"
    return f"{what}. Clipping the gradients limits what one batch can do to the weights."


def _gradients(grown: Sequence[tuple[str, float]], how: str) -> list[str]:
    if not grown:
        return []
    noun = "modules" if len(grown) > 1 else "module"
    modules = ", ".join(f"{module} ({_times(factor)})" for module, factor in grown)
    return [f"Gradients rose {how} in {noun} {modules}."]


def _times(factor: float) -> str:
    rounded = float(f"{factor:.2g}")
    return f"{rounded:,.0f} times"
