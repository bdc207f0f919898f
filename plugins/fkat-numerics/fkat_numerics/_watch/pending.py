"""The measurements of one batch, which may still be on their way from a device."""

import math
from collections.abc import Collection
from typing import Any

import attrs

from fkat_core import Budget
from fkat_numerics._records import Origin, Reading
from fkat_numerics._tensors import Magnitudes, local_floats
from fkat_numerics._watch.batches import Profile, profile_of_magnitudes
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
    step: int
    scans: list[Scan]
    """On the host, only those that failed the quick test or were asked for."""
    passes: int
    is_late: bool = False
    """The scan was made after the update."""
    profile: Profile | None = None
    batch: Magnitudes | None = None
    origin_of_loss: Origin | None = None
    origin_of_weights: Origin | None = None
    _loss: Magnitudes | float | None = attrs.field(init=False, default=None)

    def add_loss(self, loss: Any) -> None:
        if type(loss) is float:
            self._loss = loss
        elif (tensor := local_floats(loss)) is not None:
            is_number = tensor.is_cpu and tensor.numel() == 1
            self._loss = tensor.item() if is_number else Magnitudes([("loss", bounded(tensor, Budget.bytes))])

    def has_arrived(self, wait: bool) -> bool:
        parts = [part for scan in self.scans for part in (scan.gradients, scan.weights, scan.statistics)]
        return all(part.has_arrived(wait) for part in (self._loss, self.batch, *parts) if isinstance(part, Magnitudes))

    def is_faulty(self) -> bool:
        """As far as has arrived."""
        return not math.isfinite(self._loss_value() or 0) or any(scan.gradients.non_finite() for scan in self.scans)

    def whole_profile(self) -> Profile | None:
        if self.batch is None:
            return None
        rest, known = profile_of_magnitudes(self.batch.values()), self.profile or Profile([], {})
        return Profile(known.traits + rest.traits, known.magnitudes | rest.magnitudes)

    def reading(self, masks: set[str], dormant: set[str]) -> Reading:
        """`masks` gains the weights that have been infinite from their first reading on, as a CRF's may be.

        `dormant` gains the frozen ones that are non-finite in a healthy batch, as packed 4-bit weights seem to be.
        """
        loss = self._loss_value()
        if not self.scans:
            some = 0 if self.is_late else self.passes  # they passed the quick test, which does not count them
            return Reading(self.step, loss, {}, {}, self.step - 1, gradients_read=some, origin=self.origin_of_loss)
        masks.update(name for scan in self.scans if scan.is_first for name in _infinite(scan.weights))
        if not self.is_faulty():
            dormant.update(name for scan in self.scans for name in scan.weights.non_finite() if name in scan.frozen)
        faulty = (scan for scan in self.scans if scan.gradients.non_finite() or _weights(scan, masks, dormant))
        scan = next(faulty, self.scans[-1])
        # With several backward passes, as in a GAN, the loss is the last one's, and updates lie between them.
        is_last, gradients_read = scan.number >= self.passes, len(scan.gradients.values())
        is_late = self.is_late or bool(self.passes and not gradients_read)  # an optimizer in backward has used them
        return Reading(
            self.step,
            loss if is_last else None,
            scan.gradients.non_finite(),
            _weights(scan, masks, dormant),
            self.step if is_late or scan.number > 1 else self.step - 1,
            scan.statistics.non_finite(),
            gradients_read,
            len(scan.weights.values()),
            max(filter(math.isfinite, scan.weights.values().values()), default=0.0),
            is_late,
            scan.is_complete,
            scan.is_sharded,
            scan.is_half,
            origin=(self.origin_of_loss if is_last else None) or scan.origin or self.origin_of_weights,
            dormant={name: value for name, value in scan.weights.non_finite().items() if name in dormant},
        )

    def _loss_value(self) -> float | None:
        return self._loss.values()["loss"] if isinstance(self._loss, Magnitudes) else self._loss


def _infinite(magnitudes: Magnitudes) -> list[str]:
    return [name for name, value in magnitudes.non_finite().items() if math.isinf(value)]


def _weights(scan: Scan, masks: set[str], dormant: set[str]) -> dict[str, float]:
    found = {name: value for name, value in scan.weights.non_finite().items() if name not in dormant}
    return {name: value for name, value in found.items() if math.isnan(value) or name not in masks}
