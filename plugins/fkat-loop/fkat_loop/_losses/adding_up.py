"""Makes one number of a step's backward passes: the mean over accumulated batches, and the sum of a loss's terms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from fkat_loop._losses.scalings import Scaling
from fkat_torch import versions
from fkat_torch.scalars import add_up, number_in

_LEAST_LOSS_SCALE = 128.0


@attrs.define
class Backward:
    """What is kept of one backward pass until its step ends."""

    value: Any
    """As `number_in` gives it."""
    scalings: tuple[Scaling, ...] = ()
    scales_a_sum: bool = False
    is_opaque: bool = False
    inner_divisors: tuple[float | None, ...] = ()
    is_a_loss: bool = True
    """The pass began at a single number, and not at a larger tensor or several."""
    site: int | None = None
    """Its call site. After the first step, that is looked up only once some step has had several passes."""
    shares_its_batch: bool = False
    """Nothing was fetched since the one before."""
    follows_a_reset: bool = False
    """The gradients of those before it had been thrown away."""


class Total(NamedTuple):
    """The one number that some backward passes amount to."""

    value: Any
    is_the_loss: bool = True
    """If not, it is only the sum of what was given to `backward`."""


class Adder:
    """Adds up a step's backward passes.

    It learns what a whole step's batches are divided by, so that it can put right a step that has fewer.
    """

    def __init__(self) -> None:
        self._batches_in_a_whole_step: float | None = None

    def total(self, backwards: Sequence[Backward]) -> Total:
        """The total of the passes that one update has applied."""
        if not all(backward.is_a_loss for backward in backwards):
            return _unknown(backwards)
        if len(backwards) == 1 or _are_shares_of_one(backwards):
            return self._mean(backwards)
        totals = [self._mean(batches) for batches in terms_of(backwards)]
        if not all(total.is_the_loss for total in totals):
            return _unknown(backwards)
        return totals[0] if len(totals) == 1 else Total(add_up([total.value for total in totals]))

    def _mean(self, batches: Sequence[Backward]) -> Total:
        """The mean of one term of a loss, over a step's batches."""
        count = len(batches)
        values = [batch.value for batch in batches]
        scalings = [batch.scalings[0] for batch in batches if batch.scalings]  # the one applied last
        if not scalings:
            return Total(values[0]) if count == 1 else _mean_of_unscaled(batches)
        if len(scalings) < count:
            return _unknown(batches)

        # Each was multiplied by a count, such as that of its tokens.
        if all(scaling.is_a_count and not scaling.divides for scaling in scalings):
            weight = add_up([number_in(scaling.tensor) for scaling in scalings])
            return Total(add_up(values, weight))

        if count > 1 and _are_shares_of_one(batches):
            self._batches_in_a_whole_step = count
            return Total(add_up(values))

        whole = self._batches_in_a_whole_step
        if whole and whole > 1 and _all_divide_by(whole, scalings):
            return Total(add_up(values, count / whole))

        # A divisor that cannot be read is taken to be the number of batches in a whole step.
        if all(map(_is_a_mean_with_an_unread_divisor, batches)):
            self._batches_in_a_whole_step = max(count, whole or 0)
            return Total(add_up(values), is_the_loss=count == self._batches_in_a_whole_step)

        if count == 1:
            return Total(values[0], is_the_loss=not _may_be_a_loss_scale(scalings[0]))
        if all(scaling.divides for scaling in scalings):
            return _mean_of_quotients(batches)
        return _unknown(batches)


def terms_of(backwards: Sequence[Backward]) -> list[Sequence[Backward]]:
    """Group the backward passes by the term of the loss that each is for. A GAN's critic has two: real and fake.

    Passes whose gradients were thrown away are left out.
    """
    resets = [index for index, backward in enumerate(backwards) if backward.follows_a_reset]
    backwards = backwards[max(resets, default=0) :]
    if not any(backward.shares_its_batch for backward in backwards[1:]):
        return [backwards]
    by_site: dict[int | None, list[Backward]] = {}
    for backward in backwards:
        by_site.setdefault(backward.site, []).append(backward)
    # Each term comes once in each batch. Otherwise the sites are two ways to one call, as with and without `no_sync`.
    are_terms = None not in by_site and len(set(map(len, by_site.values()))) == 1
    return list(by_site.values()) if are_terms else [backwards]


def may_be_part_of_a_step(backward: Backward) -> bool:
    """Whether it is a mean that was divided by a whole number, as each batch of an accumulation is."""
    is_a_scaled_mean = backward.scalings and not backward.scales_a_sum
    factor = backward.scalings[0].factor if is_a_scaled_mean else None
    if factor is None:
        return _is_a_mean_with_an_unread_divisor(backward)
    return 0 < factor < 1 and math.isclose(1 / factor, round(1 / factor))


def _all_divide_by(divisor: float, scalings: Sequence[Scaling]) -> bool:
    return all(math.isclose((scaling.factor or 0) * divisor, 1) for scaling in scalings)


def _is_a_mean_with_an_unread_divisor(backward: Backward) -> bool:
    if not backward.scalings or (backward.scales_a_sum and len(backward.scalings) == 1):
        return False
    return backward.scalings[0].divides and backward.scalings[0].is_unread


def _are_shares_of_one(batches: Sequence[Backward]) -> bool:
    """Whether the batches' factors add up to 1, so that the sum of their values is a weighted mean.

    A batch's factor is its last scaling, or the product of its last few, as with `loss * tokens / all_tokens`.
    """
    shares = [1.0] * len(batches)
    for scalings in zip(*(batch.scalings for batch in batches), strict=False):
        for index, scaling in enumerate(scalings):
            shares[index] *= scaling.factor or math.nan
        if math.isclose(sum(shares), 1, rel_tol=1e-4):
            return True
    return False


def _mean_of_unscaled(batches: Sequence[Backward]) -> Total:
    values = [batch.value for batch in batches]
    divisors = [divisor for batch in batches for divisor in batch.inner_divisors]
    if len(batches) in divisors:  # they were divided after all
        return Total(add_up(values), is_the_loss=len(set(divisors)) == 1)
    if None in divisors and not versions.shows_saved_tensors():
        return _unknown(batches)
    # Nothing says what a sum is to be divided by.
    if any(batch.is_opaque or batch.scales_a_sum for batch in batches):
        return _unknown(batches)
    return Total(add_up(values, float(len(batches))))


def _mean_of_quotients(batches: Sequence[Backward]) -> Total:
    """Return the total of batches that were each divided by something.

    If one tensor divided them all, each is a share of the step's loss, so they are summed. If each is a sum with its
    own divisor, each is a mean, so they are averaged. Otherwise the loss is unknown.
    """
    values = [batch.value for batch in batches]
    divisors = [batch.scalings[0] for batch in batches]
    tensors = {id(divisor.tensor) for divisor in divisors}
    numbers = {divisor.number for divisor in divisors}
    if len(tensors) == 1 and divisors[0].tensor is not None:  # as the tokens of the whole step
        return Total(add_up(values))
    if not all(batch.scales_a_sum and len(batch.scalings) == 1 for batch in batches):
        return _unknown(batches)
    if len(tensors) > 1 or len(numbers) > 1:  # as each batch's own tokens
        return Total(add_up(values, float(len(batches))))
    return _unknown(batches)


def _may_be_a_loss_scale(scaling: Scaling) -> bool:
    factor = scaling.factor or 0.0
    return factor >= _LEAST_LOSS_SCALE and math.log2(factor).is_integer()


def _unknown(backwards: Sequence[Backward]) -> Total:
    """The plain sum, for passes whose loss cannot be worked out."""
    return Total(add_up([backward.value for backward in backwards]), is_the_loss=False)
