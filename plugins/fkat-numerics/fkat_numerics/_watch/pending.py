"""The measurements of one batch, which may still be on their way from a device."""

import math
from collections.abc import Collection
from typing import Any

import attrs

from fkat_core import Budget
from fkat_numerics._records import Origin, Reading
from fkat_numerics._tensors import Magnitudes, local_floats
from fkat_torch.device import Transfer
from fkat_torch.loading import Fetch
from fkat_torch.oddities import Profile, profile_of_magnitudes
from fkat_torch.tensors import bounded


@attrs.frozen
class Scan:
    """The parameters after one backward pass of a batch, whose `number` counts from 1."""

    number: int
    gradients: Magnitudes
    weights: Magnitudes
    statistics: Magnitudes
    frozen: Collection[str]
    """The names of those of the weights that are not trained."""
    is_complete: bool
    is_first: bool
    is_sharded: bool
    is_half: bool
    origin: Origin | None


@attrs.define
class Pending:
    """What has been read of one batch. It becomes a `Reading` when all of it has reached the host."""

    step: int
    scans: list[Scan]
    """The scans of its backward passes. On the host, only of those that failed the quick test or had to be read."""
    passes: int
    is_late: bool = False
    """The scan was made after the update."""
    profile: Profile | None = None
    batch: Magnitudes | None = None
    origin_of_loss: Origin | None = None
    origin_of_weights: Origin | None = None
    fetch: Fetch | None = None
    gradient_sizes: Magnitudes | None = None
    """The gradients' sizes, if they were read on the host without a scan."""
    updated_weights: Magnitudes | None = None
    """The weights' sizes after the batch. They are read only on the host, and only if the loss stood out."""
    _loss: Magnitudes | Transfer | float | None = attrs.field(init=False, default=None)
    _has_loss_arrived: bool = attrs.field(init=False, default=False)

    def add_loss(self, loss: Any) -> None:
        if type(loss) is float:
            self._loss = loss
            return
        tensor = local_floats(loss)
        if tensor is None:
            return
        if tensor.numel() > 1:
            self._loss = Magnitudes([("loss", bounded(tensor, Budget.bytes))])
        elif tensor.is_cpu:
            self._loss = tensor.item()
        else:
            self._loss = Transfer(tensor.detach().reshape(1))

    @property
    def has_several_losses(self) -> bool:
        return isinstance(self._loss, Magnitudes)

    @property
    def loss_on_the_host(self) -> float | None:
        return self._loss if type(self._loss) is float else None

    def has_arrived(self, wait: bool) -> bool:
        parts = [self._loss, self.batch]
        for scan in self.scans:
            parts += (scan.gradients, scan.weights, scan.statistics)
        awaited = [part for part in parts if isinstance(part, Magnitudes | Transfer)]
        self._has_loss_arrived = all(part.has_arrived(wait) for part in awaited)
        return self._has_loss_arrived

    def is_faulty(self) -> bool:
        """Whether the loss or a gradient is non-finite, as far as they have arrived."""
        if not math.isfinite(self._loss_value() or 0):
            return True
        return any(scan.gradients.non_finite() for scan in self.scans)

    def whole_profile(self) -> Profile | None:
        if self.batch is None:
            return None
        rest = profile_of_magnitudes(self.batch.values())
        known = self.profile or Profile([], {}, {}, {})
        return known._replace(
            traits=known.traits + rest.traits,
            magnitudes=known.magnitudes | rest.magnitudes,
        )

    def reading(self, masks: set[str], dormant: set[str]) -> Reading:
        """Make the batch's `Reading`, and add to the two sets of weights that are harmless though not finite.

        `masks` gains those that have been infinite from their first reading on, as a CRF's may be. `dormant` gains the
        frozen ones that are non-finite in a healthy batch, as packed 4-bit weights seem to be.
        """
        loss = self._loss_value()
        if not self.scans:
            return Reading(
                self.step,
                loss,
                gradients={},
                weights={},
                weights_after=self.step - 1,
                # They passed the quick test, which does not count them.
                gradients_read=0 if self.is_late else self.passes,
                largest_weight=_largest(self.updated_weights),
                origin=self.origin_of_loss,
                gradient_sizes=self.gradient_sizes.values() if self.gradient_sizes else {},
            )
        self._note_harmless_weights(masks, dormant)
        scan = self._telling_scan(masks, dormant)
        # With several backward passes, as in a GAN, the loss is the last one's, and updates lie between them.
        is_last = scan.number >= self.passes
        origin_of_loss = self.origin_of_loss if is_last else None
        gradients_read = len(scan.gradients.values())
        were_gradients_used = bool(self.passes and not gradients_read)  # by an optimizer in backward
        is_late = self.is_late or were_gradients_used
        bad_weights = scan.weights.non_finite()
        return Reading(
            self.step,
            loss if is_last else None,
            gradients=scan.gradients.non_finite(),
            weights=_weights(scan, masks, dormant),
            weights_after=self.step if is_late or scan.number > 1 else self.step - 1,
            statistics=scan.statistics.non_finite(),
            gradients_read=gradients_read,
            weights_read=len(scan.weights.values()),
            largest_weight=_largest(scan.weights),
            is_late=is_late,
            is_complete=scan.is_complete,
            is_sharded=scan.is_sharded,
            is_half=scan.is_half,
            origin=origin_of_loss or scan.origin or self.origin_of_weights,
            dormant={name: value for name, value in bad_weights.items() if name in dormant},
            gradient_sizes=scan.gradients.values(),
        )

    def _note_harmless_weights(self, masks: set[str], dormant: set[str]) -> None:
        is_healthy = not self.is_faulty()
        for scan in self.scans:
            if scan.is_first:
                masks.update(_infinite(scan.weights))
            if is_healthy:
                dormant.update(name for name in scan.weights.non_finite() if name in scan.frozen)

    def _telling_scan(self, masks: set[str], dormant: set[str]) -> Scan:
        """The first scan that shows a fault, or else the last."""
        for scan in self.scans:
            if scan.gradients.non_finite() or _weights(scan, masks, dormant):
                return scan
        return self.scans[-1]

    def _loss_value(self) -> float | None:
        if isinstance(self._loss, Transfer):
            return float(self._loss.tensor.tolist()[0]) if self._has_loss_arrived else 0.0
        return self._loss.values()["loss"] if isinstance(self._loss, Magnitudes) else self._loss


def _largest(magnitudes: Magnitudes | None) -> float:
    if magnitudes is None:
        return 0.0
    return max(filter(math.isfinite, magnitudes.values().values()), default=0.0)


def _infinite(magnitudes: Magnitudes) -> list[str]:
    return [name for name, value in magnitudes.non_finite().items() if math.isinf(value)]


def _weights(scan: Scan, masks: set[str], dormant: set[str]) -> dict[str, float]:
    """The weights that are non-finite, but for those known to be harmless."""
    found = {}
    for name, value in scan.weights.non_finite().items():
        is_mask = name in masks and not math.isnan(value)
        if not is_mask and name not in dormant:
            found[name] = value
    return found
