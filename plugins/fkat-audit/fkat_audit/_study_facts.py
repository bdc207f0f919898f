"""What the audit keeps of how learning goes. As in `_facts`, a field that is added needs a default."""

from collections.abc import Sequence
from typing import NamedTuple


class Activation(NamedTuple):
    """A function such as `softmax` or `relu`, between the model's last layer and a loss function."""

    function: str
    shape: list[int]
    axis: int | None
    """The axis that a softmax runs over."""
    is_rearranged: bool
    """Its result is reshaped or indexed on its way to the loss function."""
    line: str | None


class LossTerm(NamedTuple):
    """One call of a loss function, as the graph shows it. Cross-entropy is `nll` after a `log_softmax`."""

    function: str
    line: str | None
    is_minimized: bool
    """It is only averaged, scaled and added to others before the backward pass."""
    shape: list[int]
    """The shape of what it compares, after broadcasting."""
    output_shape: list[int]
    """The shape of the model's output, before broadcasting."""
    is_target_repeated: bool
    is_swapped: bool
    """The model's output is in the target's place."""
    is_chosen: bool
    """The output is picked from several, as is the value of an action."""
    activations: Sequence[Activation]
    """The last one first."""
    follows_a_layer: bool
    """Before those comes a linear layer or a convolution."""
    has_one_score: bool = False
    """That layer has a single output."""


class Values(NamedTuple):
    """Figures of the elements that were sampled from some tensors. The `spread` is their standard deviation."""

    samples: int
    mean: float
    spread: float
    low: float
    high: float


class Targets(NamedTuple):
    """The targets of the first loss function that is minimized, over all batches that were looked at."""

    values: Values
    guess: float | None
    """The loss of the best answer that ignores the input. For regression it is the mean squared error."""
    floor: float
    """The loss of a perfect answer, which is not 0 for soft labels."""
    batches: int = 0
    """How many batches of class labels were large enough to be expected to mix classes."""
    unmixed_batches: int = 0
    unmixed_classes: int = 0
    """How many different classes filled a batch on their own."""
    highest: float | None = None
    """The highest target of whole batches. It is read only while all the sampled ones are the same."""


class Inputs(NamedTuple):
    """What the model's first `layer` was given, in batches that were looked at from this `line`."""

    layer: str
    line: str | None
    batches: Sequence[Values]
    are_all_the_same: bool
    """Every sample of all these batches has the same input."""
    are_images: bool


class Look(NamedTuple):
    """The `loss` of a sample of one training batch at this `step`, measured as `Targets.guess` is."""

    step: int
    loss: float


class SequenceLayer(NamedTuple):
    """A recurrent or attention layer that takes its input's second axis for the batch."""

    name: str
    shape: list[int]
    line: str | None


class Structure(NamedTuple):
    """What the graph and the modules of one forward pass show of the model."""

    linear_layers: int
    """How many there are, where those that read the input side by side count as one."""
    is_linear: bool
    """Its output is a linear function of its input."""
    has_normalization: bool
    saturated: float
    """The highest share of saturated outputs among its inner sigmoids and tanhs."""
    dropout: float
    """The highest probability of its dropout layers."""
    sequence_layer: SequenceLayer | None
    line: str | None
    """The line that calls its last layer."""
    softmax_over_batch: list[int] | None = None
    """The shape of an inner softmax over the first axis, which is as long as the loss's."""
    short_lived_line: str | None = None
    """The line that calls a layer which was gone a step later."""


class Reading(NamedTuple):
    """For each of `Study.layers`, estimates from a sample of its first matrix at this `step`, or None."""

    step: int
    weights: Sequence[float | None]
    gradients: Sequence[float | None]
    """Both are norms. Gradients are read before clipping, and without the scale of a GradScaler."""
    updates: Sequence[float | None]
    """The norm of this step's change, as a share of the weights' norm."""
    zeros: Sequence[float | None]
    """The share of gradients that are 0."""


class Layer(NamedTuple):
    """One of the layers that readings are taken of."""

    name: str
    kind: str
    """Its module's class."""
    is_dense: bool
    """It is a linear layer or a convolution."""
    gain: float | None
    """By how much such a layer's first weights enlarge a signal, unless they were loaded."""
    began_constant: bool
    """Its first weights were all the same."""


class Schedule(NamedTuple):
    """A learning-rate scheduler, after so many `calls` of its `step`."""

    name: str
    line: str | None
    calls: int
    step: int
    """The training step at which it was last read."""
    length: int | None
    """The number of calls that it is made for."""
    warm_up: int | None
    is_alone: bool
    """Its optimizer has no other scheduler."""


class Evaluation(NamedTuple):
    """The first forward pass without gradients that is no part of a training step."""

    step: int
    line: str | None
    in_training: bool
    dropouts: list[str]
    """The dropout layers that were active in it, as were the `batch_norms`."""
    batch_norms: list[str]
    stray_dropout_line: str | None
    """A line whose dropout takes no notice of eval mode."""
    is_repeated: bool
    """The next pass had the same input, as when dropout is sampled on purpose."""
    inputs: Values | None


class Study(NamedTuple):
    """How one model has learnt, from `first_step` to `last_step`."""

    first_step: int
    last_step: int
    epochs: int = 0
    """Whole passes over a loader."""
    was_stopped: bool = False
    """It was asked to stop before its end."""
    is_evaluated: bool = False
    is_supervised: bool = False
    """Every step minimizes the same loss functions of outputs and targets, and nothing else."""
    terms: Sequence[LossTerm] = ()
    targets: Targets | None = None
    inputs: Inputs | None = None
    structure: Structure | None = None
    looks: Sequence[Look] = ()
    layers: Sequence[Layer] = ()
    """From the input to the output."""
    readings: Sequence[Reading] = ()
    optimizer: str | None = None
    optimizer_line: str | None = None
    weight_decay: float = 0.0
    rates: Sequence[Sequence[float]] = ()
    """Steps, each with the highest learning rate that the optimizer had then."""
    schedule: Schedule | None = None
    evaluation: Evaluation | None = None
    evaluation_of_copy: Evaluation | None = None
    """The evaluation of another instance of the model, whose weights were loaded during training."""

    @property
    def steps(self) -> int:
        return self.last_step - self.first_step + 1

    @property
    def main_term(self) -> LossTerm | None:
        """The one that `targets` and `looks` are about."""
        return next((term for term in self.terms if term.is_minimized), None)
