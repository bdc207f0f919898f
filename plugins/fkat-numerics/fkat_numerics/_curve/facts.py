"""What the run folder holds about one trial's loss. A loss that only falls or wanders leaves nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fkat_numerics._records import Batch, Line

PREFIX = "curve/"  # followed by the trial's number

JUMP = 10
"""A loss has jumped if it is this many times the highest of the recent ones."""
RECORD = 2
"""It has set a record if it is this many times the highest of the whole trial."""
BATCHES_AFTER = 3
"""How many of the losses that follow a jump are kept."""


@attrs.define
class Rise:
    """A batch whose loss was over twice that of the previous rise or, for the first rise, the first positive loss."""

    step: int
    loss: float
    before: float
    """The loss that it has doubled."""
    lately: float
    """The median of the three losses before this batch."""
    rate: float | None
    largest_weight: float
    gradients: list[tuple[str, float]]
    """The modules whose gradients had grown most, and by what factor."""
    batch: Batch


@attrs.define
class Jump:
    """A batch whose loss was far above the recent ones."""

    step: int
    loss: float
    usual: float
    """The median of the recent losses."""
    recent_high: float
    highest: float
    """The highest of all earlier losses of the trial."""
    batches_a_step: int
    gradients: list[tuple[str, float]]
    batch: Batch
    after: list[float] = attrs.Factory(list)


@attrs.define
class Breakdown:
    """The first step since the latest rise at which the loss or the weights were not finite."""

    step: int
    last_finite: float
    largest_weight: float


@attrs.define
class Curve:
    """All that is kept about one trial's loss."""

    trial: int
    early_loss: float | None = None
    """The median of the first losses."""
    first_rate: float | None = None
    first_weight: float = 0.0
    """The largest weight before the first update."""
    need_not_fall: bool = False
    """The loss is not judged, as a batch had several backward passes, as in a GAN, or a loss of several numbers."""
    was_negative: bool = False
    rises: list[Rise] = attrs.Factory(list)
    jumps: list[Jump] = attrs.Factory(list)
    breakdown: Breakdown | None = None
    last_loss: float | None = None
    """The loss at the end of training."""
    optimizer_line: Line | None = None


def curves_in(evidence: Mapping[str, Any]) -> Iterator[Curve]:
    for key, stored in evidence.items():
        if not key.startswith(PREFIX):
            continue
        curve = Curve(**stored)
        curve.rises = [Rise(**_with_its_batch(rise)) for rise in stored["rises"]]
        curve.jumps = [Jump(**_with_its_batch(jump)) for jump in stored["jumps"]]
        curve.breakdown = Breakdown(**stored["breakdown"]) if stored["breakdown"] else None
        curve.optimizer_line = _line(stored["optimizer_line"])
        yield curve


def _with_its_batch(event: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(event["batch"])
    fields["line"] = _line(fields["line"])
    return {**event, "batch": Batch(**fields)}


def _line(stored: Any) -> Line | None:
    return Line(*stored) if stored else None
