"""Compares the loss with what guessing would score. Doubtful findings are reported only if it stays high."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from fkat_audit._pooling import pooled
from fkat_audit._study_facts import Look, Study

FEWEST_STEPS = 100
"""A shorter training is not expected to have learnt."""
PATIENCE = 500
"""Steps, before a training that is still going on is judged."""
AT_CHANCE = 0.9
POOR = 0.25
"""Both are shares of the loss of guessing."""
_STILL_FALLING = 0.75
_DIVERGING = 10
_FEWEST_LOOKS = 5
_SAMPLES_FOR_TAILS = 200


class Curve(NamedTuple):
    """The loss late in training, beside the loss of guessing."""

    loss: float
    """The median of the last third of the training."""
    guess: float
    share: float
    """The loss as a share of the guess, both counted from the loss of a perfect answer."""
    has_levelled_off: bool
    began_low: bool
    """It was low from the start, as in a fine-tune, which need not get any lower."""

    @property
    def is_at_chance(self) -> bool:
        return self.share >= AT_CHANCE

    @property
    def is_poor(self) -> bool:
        is_stuck_high = self.share >= POOR and self.has_levelled_off and not self.began_low
        return self.is_at_chance or is_stuck_high


def curve_of(study: Study | None, is_complete: bool) -> Curve | None:
    """Compare the late loss with guessing.

    Returns None where the loss need not fall, has not had the time to, was not followed because it did, or is
    diverging.
    """
    if study is None or study.steps < (FEWEST_STEPS if is_complete else PATIENCE):
        return None
    third = study.steps / 3
    first_third_ends = study.first_step + third
    last_third_begins = study.last_step - third
    late = [look for look in study.looks if look.step > last_third_begins]
    before = [look for look in study.looks if first_third_ends < look.step <= last_third_begins]
    if len(late) < _FEWEST_LOOKS or not before:
        return None
    share = share_of_guess(study, late)
    share_before = share_of_guess(study, before)
    if share is None or share_before is None or share > _DIVERGING * max(share_before, 1):
        return None
    assert study.targets is not None
    assert study.targets.guess is not None
    loss = median(look.loss for look in late)
    has_levelled_off = share >= _STILL_FALLING * share_before
    began_low = (share_of_guess(study, study.looks[:1]) or 0) < 2 * POOR
    return Curve(loss, study.targets.guess, share, has_levelled_off, began_low)


def share_of_guess(study: Study, looks: Sequence[Look]) -> float | None:
    """The median loss of these batches, where 0 is a perfect answer and 1 is guessing. None if that says nothing."""
    term = study.main_term
    targets = study.targets
    if not (study.is_supervised and term and looks) or term.is_chosen:
        return None
    if not (targets and targets.guess):
        return None
    if targets.values.low == targets.values.high or targets.guess <= targets.floor:
        return None
    loss = median(look.loss for look in looks)
    return (loss - targets.floor) / (targets.guess - targets.floor)


def has_real_inputs(study: Study) -> bool:
    """Whether the inputs look like real data, and not the constants, `randn` or `rand` of a benchmark or smoke test."""
    inputs = study.inputs
    if inputs is None or not inputs.batches or inputs.are_all_the_same:
        return False
    values = pooled(inputs.batches)
    error = 4 / math.sqrt(values.samples) + 0.02

    def is_near(mean: float, spread: float) -> bool:
        return max(abs(values.mean - mean), abs(values.spread - spread)) < error * spread

    has_tails = max(-values.low, values.high) > 2 or values.samples < _SAMPLES_FOR_TAILS
    is_normal = is_near(0, 1) and has_tails
    is_uniform = is_near(0.5, 12**-0.5) and values.low >= 0 and values.high <= 1
    return not (is_normal or is_uniform)


def may_be_a_benchmark(study: Study) -> bool:
    return not (study.is_evaluated or has_real_inputs(study))


def describe(curve: Curve, study: Study) -> str:
    """Say how the loss compares with guessing, in a sentence without its full stop."""
    assert study.main_term
    measure = "mean squared error" if study.main_term.function in ("mse", "huber") else "loss"
    start = f"After {study.steps:,} steps the {measure}"
    if not curve.is_at_chance:
        return f"{start} has levelled off at {curve.loss:.3g}, and guessing gives {curve.guess:.3g}"
    if curve.share > 1 / AT_CHANCE:
        return f"{start} is {curve.loss:.3g}, which is worse than the {curve.guess:.3g} that guessing gives"
    return f"{start} is still {curve.loss:.3g}, which is what guessing gives ({curve.guess:.3g})"
