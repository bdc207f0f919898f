"""What the audit keeps in the run folder, and so all that its checks know.

Runs of older versions are judged again, so a field that is added needs a default. A `line` is `train.py:41`, or None.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fkat_audit._study_facts import Study

BATCHES = 8
"""So many of each rank's first batches are compared."""
TRAIL_STEPS = 600
"""Replicas that may be averaged only now and then are followed at every step, for this long."""


class OptimizerFacts(NamedTuple):
    """An optimizer, by the name of its class."""

    name: str
    line: str | None
    """The line that made it."""
    is_set_to_zero: bool
    """It was made with a learning rate of 0, and has no scheduler."""


class ParameterFacts(NamedTuple):
    """What a trainable parameter is, and what it has been seen to do."""

    name: str
    size: int
    half_dtype: str | None
    root: int | None
    """A number for the outermost module around it. None if it is in no module."""
    position: int | None
    """How many layers ran before its own, in a forward pass."""
    is_in_container: bool
    """Its module lies in a plain list or dict of another module, which therefore does not know it."""
    in_eval: bool
    optimizer: int | None
    """An index into the table's optimizers."""
    is_held_twice: bool
    """Two optimizers have it."""
    since: Sequence[int]
    """The step and the batch at which it was first seen."""
    joined_late: bool
    """Its model was seen before that, when it was frozen or missing."""
    has_changed: bool
    was_written: bool
    """Something has written to it in place, even if the sample is still the same."""
    had_optimizer: bool
    had_gradient: bool
    has_readable_gradient: bool
    had_signal: bool
    """A gradient was not all 0, or could not be read."""
    fed: bool
    """It has had a new gradient, and not only one that was left from before."""
    pushed: int
    """How many of the sampled elements have had a finite gradient other than 0."""
    unmoved: int
    """How many of those have never changed. It is measured for half precision alone."""
    had_rate: bool
    """Its learning rate has not always been 0."""
    rate_rises: bool
    """Its learning rate has just reached a new height."""
    idle_since: Sequence[int] | None
    """Since this step and batch the learning rate has been 0, and the weights the same."""
    is_cut_off: bool
    """Its module's output goes on to a layer that learns, and has left the graph by then."""
    cut_line: str | None
    """The line that calls that layer."""
    is_loaded: bool = False
    """Its weights came from `load_state_dict` or `from_pretrained`."""
    is_as_initialised: bool | None = None
    """Its values look newly initialised. That is known only of a matrix that is in no optimizer."""

    @property
    def is_starved(self) -> bool:
        return self.had_optimizer and not (self.had_gradient or self.has_changed)


@attrs.frozen
class ParameterTable:
    """The trainable parameters, up to this `step` and `batch`."""

    step: int
    batch: int
    is_whole: bool
    """No parameter of the job was left out."""
    optimizers: list[OptimizerFacts]
    parameters: list[ParameterFacts]


class GradientStreak(NamedTuple):
    """A parameter's longest series of `updates` through which its gradient grew in place."""

    name: str
    optimizer: str | None
    first_step: int
    updates: int
    line: str | None
    """The line that calls `backward`."""


class LearningInEval(NamedTuple):
    """A part of the model whose weights changed in the audit that began at `step`, while it was in eval mode."""

    name: str
    step: int
    dropouts: list[str]
    batch_norms: list[str]
    follows_trained: list[str]
    """The dropout and batch norm layers that act on the output of a trainable layer."""
    has_no_statistics: bool
    """Its batch norm has never seen a batch."""
    learnt_in_train_mode: bool
    """It learnt in train mode in an earlier audit."""
    is_all_that_learns: bool
    is_from_pretrained: bool
    is_left_by_evaluation: bool
    """It was put in eval mode for forward passes without gradients."""
    line: str | None
    """The line that put it in eval mode."""
    is_set_by_a_statement: bool = False
    """That line does nothing else, unlike `model = Net().eval()`."""
    is_set_late: bool = False
    """It comes after the making of an optimizer, or after the loading of a checkpoint."""


class LoaderFacts(NamedTuple):
    """How a DataLoader was set up."""

    source: int
    """A number for its dataset."""
    line: str | None
    """The line that made it."""
    length: int | None
    """Its number of batches, or None if a `__len__` of the job's own decides that."""
    workers: int
    is_iterable: bool
    dataset_name: str
    iteration_line: str | None
    """The first line of an iterable dataset's `__iter__`, if that is the user's."""
    replicas: int | None
    """The number of ranks among which its DistributedSampler shares out the data."""
    shuffler: str | None
    """The class of the sampler or dataset that is meant to shuffle."""
    shuffler_line: str | None
    has_set_epoch: bool
    order: list[int] | None
    """The seed, epoch and size, which are all that decides the order of torch's own DistributedSampler."""


class Epoch(NamedTuple):
    """A pass over a loader, which began at this `line`, `step` and `batch`."""

    loader: LoaderFacts
    line: str | None
    step: int
    batch: int
    fingerprints: Sequence[int | None] = ()
    """The fingerprints of its first batches."""
    advances: int = 0
    """How often it has moved on between two training batches. Twice shows that it feeds training."""
    optimizers_made: int = 0
    """How many optimizers the job had made since training began."""


class RankGroup(NamedTuple):
    """How the `ranks` of a data-parallel group compare. The `kind` is `ddp`, `fsdp` or `unwrapped`."""

    kind: str
    ranks: list[int]
    first_step: int
    is_over: bool
    """All of them have finished training."""
    must_agree: bool
    """DDP averages the gradients in its usual way, so the weights should be equal at every step."""
    has_stages: bool
    """Some backward pass begins at no single number, as in a pipeline."""
    have_same_rates: bool
    wrapper_line: str | None
    optimizer_line: str | None

    parts: list[str]
    """The name of the first parameter in each part of the model. Those that DDP does not wrap come last."""
    wrapped_parts: int
    steps: list[int]
    """The steps at which all ranks have sampled their weights. Empty if their models are not of one shape."""
    versions: list[list[int]]
    """For each of these steps and each part, how many different weights the ranks had."""
    changed_parts: list[int]
    """The parts that changed between the first and the last of these steps."""
    odd_ranks: list[list[int]]
    """For each part, the ranks that differ from most, at the last of them."""
    are_out_of_step: bool
    """A rank then had the weights that another had at a different step."""
    followed_steps: int
    """At so many steps in a row, all have sampled a few weights."""
    have_met: bool
    """Two ranks had the same weights at one of those or at the end, other than those that they began with."""

    loader: LoaderFacts | None
    """The first rank's loader."""
    is_data_split: bool
    """Each has a DistributedSampler for as many ranks as the group has."""
    uses_accelerate: bool
    compared_batches: int
    have_same_batches: bool
    do_batches_vary: bool
    """The first rank's batches are not all the same."""
    have_own_first_batches: bool
    """No two ranks had the same first batch."""
    first_losses: int
    """How many different losses the ranks had in their first batch."""
    have_same_first_loss: bool
    dropout_seeds: int
    """How many different seeds their dropout draws from."""

    rank_in_eval: int | None
    """The first rank that began training with its dropout in eval mode, while another had it in train mode."""
    part_in_eval: LearningInEval | None

    send_weights: bool = False
    """The ranks send each other their weights, so they are averaged on purpose, if seldom or never exactly."""


@attrs.frozen
class Training:
    """All that one rank has seen in one training stage, the `number`th of its process."""

    number: int
    trial: int
    speaks_for_itself: bool
    """This rank reports its own findings. Otherwise it passes them on to rank 0, which says each thing once."""
    is_complete: bool = False
    """It has come to its end, and the parameters have had a last look."""
    parameters: ParameterTable | None = None
    former_parameters: ParameterTable | None = None
    """The last that was seen of a faulty model whose parameters were then replaced or frozen."""
    streaks: Sequence[GradientStreak] = ()
    learning_in_eval: Sequence[LearningInEval] = ()
    epochs: Sequence[Epoch] = ()
    study: Study | None = None
    groups: Sequence[RankGroup] = ()
    passed_on: Sequence[Mapping[str, Any]] = ()
    """Findings that other ranks have, and rank 0 does not."""
    lines: Sequence[Sequence[str]] = ()
    """Each line that is named, with its function and its text."""
