"""The values that the parts of this plugin pass to each other. None holds a tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import attrs

from fkat_core import Frame, Phase

if TYPE_CHECKING:
    from fkat_torch.oddities import Oddity

Values = Mapping[str, float]
"""The tensors that are not finite, by name, each as NaN or as infinity."""
Key = Literal["loss", "gradients", "fatal"]
"""The first fault with finite gradients, the first with non-finite ones, or a later one that ruined the weights."""


@attrs.frozen
class Site:
    """Where an operation was called."""

    user: Frame | None = None
    library: Frame | None = None
    """The line of the library function that made the call, such as `cross_entropy`, if it was not the user's."""


@attrs.frozen
class Origin:
    """The operation at which a non-finite value began."""

    how: Literal["computed", "given", "constant", "uninitialised", "weights", "remote"]
    """The value was `computed` from finite inputs, `given` to the operation from outside the step, asked for as a
    `constant`, left in `uninitialised` memory, found in the `weights`, or received from a `remote` rank."""
    operation: str
    site: Site
    phase: Phase
    value: float
    order: int
    """The operation's position among those of the window."""
    is_derivative: bool = False
    """The value arose in the operation's backward formula. `site` is where its forward pass was called."""
    inputs: tuple[str, ...] = ()
    """The shape and range of each of the operation's inputs, in words."""
    mask: "Origin | None" = None
    """The origin of the infinity, harmless by itself, that this operation turned into a NaN."""

    @property
    def is_at_fault(self) -> bool:
        """Whether the operation did more than pass on a bad value from the weights or from another rank."""
        return self.how not in ("weights", "remote")


class Line(NamedTuple):
    """A line of the user's code with its text, as the file may be gone when the record is judged."""

    location: str
    function: str
    source: str

    @classmethod
    def of(cls, frame: Frame | None) -> "Line | None":
        return cls(frame.location, frame.function, frame.source) if frame else None


@attrs.frozen
class Batch:
    """Where a batch came from, and how it differed from the others."""

    samples: Sequence[int] = ()
    has_indices: bool = False
    """The batch is from a dataset that has a fixed number of samples, and not from a stream or an environment."""
    unusual: Sequence[str] = ()
    """Descriptions of the batch's huge or non-finite values, which could make a loss jump."""
    shapes: Sequence[str] = ()
    """Sentences on how the batch's shapes and types differ from the usual ones."""
    is_short: bool = False
    line: Line | None = None
    """The line that began the pass over its loader."""

    @property
    def is_odd(self) -> bool:
        return bool(self.unusual)


@attrs.frozen
class Reading:
    """What was measured of one training batch."""

    step: int
    loss: float | None
    gradients: Values
    weights: Values
    weights_after: int
    """The last step whose update had been applied when the weights were read."""
    statistics: Values = attrs.field(factory=dict)
    """Those running means and variances of norm layers that are not finite."""
    gradients_read: int = 0
    weights_read: int = 0
    largest_weight: float = 0.0
    is_late: bool = False
    """The reading was taken after the batch's own update."""
    is_complete: bool = True
    """Every batch reads all of the model."""
    is_sharded: bool = False
    """The gradients had been combined with other ranks' by then."""
    is_half: bool = False
    """The parameters are in float16."""
    oddities: "tuple[Oddity, ...]" = ()
    origin: Origin | None = None
    dormant: Values = attrs.field(factory=dict)
    """Frozen weights that were non-finite already in a healthy batch. They do not count among the `weights`."""
    gradient_sizes: Values = attrs.field(factory=dict)
    """The largest absolute value of each gradient that was read."""
    batch: Batch | None = None
    """Set only for a batch that was faulty, or whose loss stood out."""

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


@attrs.frozen
class Climb:
    """How the loss, the largest weight and the learning rate had risen, up to a `step` that was not finite."""

    step: int
    lowest_loss: float
    loss: float
    """The loss just before `step`. Like `lowest_loss`, it is the median of several batches."""
    first_weight: float
    largest_weight: float
    first_rate: float | None
    rate: float | None


@attrs.define
class Incident:
    """One fault, from the batch in which it showed to what became of the weights."""

    key: Key
    reading: Reading
    weights_first: Reading | None = None
    """The reading at which the weights were non-finite, if that came before all else."""
    aftermath: Reading | None = None
    """The first reading after the step's update."""
    count: int = 1
    """How many steps had this fault."""
    last_step: int = attrs.Factory(lambda self: self.reading.step, takes_self=True)
    skipped: int = 0
    """How many steps in a row a loss scaler skipped without curing the fault."""
    origin: Origin | None = None
    origin_step: int = 0

    @property
    def began(self) -> int:
        return self.weights_first.weights_after if self.weights_first else self.reading.step

    def accounts_for_loss_at(self, step: int) -> bool:
        """Whether a non-finite loss at this step is the fault itself, or comes of the weights that it has ruined."""
        if step == self.reading.step:
            return True
        has_ruined_weights = bool(self.weights_first or (self.aftermath and self.aftermath.weights))
        return has_ruined_weights and step > self.began

    def adopt_origin_of(self, later: "Incident") -> None:
        """Take the origin of a later repeat of this fault, which a window may have traced, if this one has none."""
        if later.origin and not self.origin:
            self.origin = later.origin
            self.origin_step = later.origin_step

    @property
    def first(self) -> Literal["batch", "loss", "gradients", "weights"]:
        """What was non-finite before the rest."""
        if self.weights_first:
            return "weights"
        if any(oddity.is_non_finite for oddity in self.reading.oddities):
            return "batch"
        return "loss" if self.reading.has_bad_loss else "gradients"
