"""Collects a step's backward passes, and says at its end which losses they amount to."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fkat_loop._call_sites import call_site
from fkat_loop._listener import Args, Kwargs
from fkat_loop._losses.adding_up import Adder, Backward, may_be_part_of_a_step, terms_of
from fkat_loop._losses.names import Names
from fkat_loop._losses.scalings import Makeup, makeup_of
from fkat_torch import models
from fkat_torch.scalars import add_up, number_in
from fkat_torch.tensors import field

_MOST_BACKWARDS = 10_000  # in one step, as some jobs never update
_NOT_THE_LOSS = "backward_{}"


class Update(NamedTuple):
    """The backward passes whose gradients were applied together."""

    backwards: Sequence[Backward]
    optimizers: list[Any]
    """Those that applied their gradients, as far as they are known."""


class TrainingLosses:
    """Keeps the backward passes and updates of the current step, and turns them into points of loss curves."""

    def __init__(self, optimizers: Callable[[], Sequence[Any]]) -> None:
        self.operation = ""
        """The graph's name for what made the latest loss, before any scaling."""
        self.names = Names()
        self._optimizers = optimizers
        self._adder = Adder()
        self._waiting: list[Backward] = []
        self._updates: list[Update] = []
        self._replayed: Backward | None = None
        self._closure_has_run = False
        self._closure_repeats = False
        self._is_cut_short = False
        self._has_activations = False  # a backward pass of this step began at activations, and not at a loss
        self._is_first_step = True
        self._steps_have_several = False
        self._held_back: tuple[int, str, Backward] | None = None

    def add(
        self,
        loss: Any,
        args: Args,
        kwargs: Kwargs,
        shares_its_batch: bool,
        in_closure: bool,
    ) -> None:
        """Record a backward pass that begins at this loss. `args` and `kwargs` are those of autograd's engine.

        `shares_its_batch` means that nothing was fetched or updated since the last pass. `in_closure` means that this
        one runs inside an optimizer's `step`.
        """
        if self._replayed:
            _keep_a_copy(self._replayed)
            self._replayed = None
        # As `step` does, this keeps what a closure gave at its first call. A later call begins by clearing gradients.
        if in_closure and self._closure_has_run:
            self._closure_repeats = self._closure_repeats or self._are_gradients_gone()
            if self._closure_repeats:
                return
        self._closure_has_run = in_closure
        value = number_in(loss)
        if value is None:
            return
        with torch._C.DisableTorchFunction():
            makeup = makeup_of(field(loss, "grad_fn"))
            is_a_loss = len(args[0]) == 1 and torch.Tensor.numel(loss) == 1
        if not is_a_loss and _are_activations(args[0][0]):
            self._has_activations = True
            return
        self.operation = makeup.operation
        backward = Backward(
            value,
            makeup.scalings,
            is_a_loss=is_a_loss,
            shares_its_batch=shares_its_batch,
        )
        if "is_replayed" in kwargs:  # its value is yet to be computed
            self._replayed = backward
        if self._waiting or self._updates:
            self._steps_have_several = True
        if self._steps_have_several or self._is_first_step:
            self._look_closely(backward, makeup)
        if len(self._waiting) == _MOST_BACKWARDS:
            self._waiting.clear()
            self._is_cut_short = True
        self._waiting.append(backward)

    def _look_closely(self, backward: Backward, makeup: Makeup) -> None:
        """Note what matters only in a step with several backward passes."""
        if backward is not self._replayed:
            _keep_a_copy(backward)
        backward.scales_a_sum = makeup.scales_a_sum
        backward.is_opaque = makeup.is_opaque
        backward.inner_divisors = makeup.inner_divisors()
        backward.site = call_site()
        self.names.note_variable(backward.site, makeup.nodes)
        if self._waiting and backward.site != self._waiting[-1].site:
            backward.follows_a_reset = self._are_gradients_gone()

    def apply(self, optimizer: Any) -> None:
        """Assign the waiting backward passes to an optimizer that has stepped. It is None if it is not known.

        That is so for a compiled update. If a known optimizer steps several times in one step, its last update counts.
        """
        self._closure_has_run = False
        self._closure_repeats = False
        if not self._waiting:
            if self._updates:
                self._updates[-1].optimizers.append(optimizer)
            return
        if self._updates and optimizer is not None:
            earlier = self._updates
            self._updates = [update for update in earlier if update.optimizers[0] is not optimizer]
        self._updates.append(Update(self._waiting, [optimizer]))
        self._waiting = []

    def of_step(self, step: int, is_complete: bool) -> list[tuple[int, str, Any]] | None:
        """The step, curve and value of each loss that is known after this batch, as `Bridge.step_losses` asks.

        None means that no backward pass was seen, so that the batch's own loss is to be used.
        Passes after the step's last update are kept for the next step. In a step without an update, they count.
        """
        has_activations = self._has_activations
        if is_complete:
            self._has_activations = False
        if not (self._waiting or self._updates):
            # Given None, the driver would take the mean of the activations for the loss.
            return [] if has_activations else None
        if not is_complete:
            return []
        if not self._updates:
            self.apply(None)
        updates = self._updates
        self._updates = []
        self._replayed = None
        first = updates[0].backwards[0]
        may_have_several = self._steps_have_several or self._is_first_step or self._held_back
        if may_have_several or first.scalings or not first.is_a_loss:
            return self._work_out(step, updates)
        name = self.names.of_the_only_loss(updates[0].optimizers[0], [first.site])
        return [(step, name, first.value)]

    def _work_out(self, step: int, updates: list[Update]) -> list[tuple[int, str, Any]]:
        if self._is_cut_short:
            self._is_cut_short = False
            return []
        losses = self._named(updates)
        if self._is_first_step:
            self._is_first_step = False
            name, backwards = losses[0]
            # Only the next step shows whether its divisor is part of the loss, as with `if index % 4 == 0`.
            if len(losses) == len(backwards) == 1 and may_be_part_of_a_step(backwards[0]):
                self._held_back = step, name, backwards[0]
                return []
        points = [self._point(step, name, backwards) for name, backwards in losses]
        if self._held_back:
            first_step, name, backward = self._held_back
            self._held_back = None
            points.insert(0, self._point(first_step, name, [backward]))
        return points

    def _point(self, step: int, name: str, backwards: Sequence[Backward]) -> tuple[int, str, Any]:
        total = self._adder.total(backwards)
        curve = name if total.is_the_loss else _NOT_THE_LOSS.format(name)
        return step, curve, total.value

    def _named(self, updates: list[Update]) -> list[tuple[str, Sequence[Backward]]]:
        """Each of the step's losses, with the name of its curve."""
        losses = self._separate_losses(updates)
        named: list[tuple[str, Sequence[Backward]]] = []
        for optimizer, backwards in losses:
            sites = [backward.site for backward in backwards]
            if len(losses) == 1:
                name = self.names.of_the_only_loss(optimizer, sites)
            else:
                taken = [name for name, _ in named]
                name = self.names.of_one_among_several(optimizer, sites, taken)
            named.append((name, backwards))
        return named

    def _separate_losses(self, updates: list[Update]) -> list[tuple[Any, Sequence[Backward]]]:
        """The passes of each loss, with the optimizer that has applied them if that is known."""
        losses: list[tuple[Any, Sequence[Backward]]] = []
        for backwards, optimizers in updates:
            terms = terms_of(backwards)
            # An actor and a critic may both have their backward pass before either is updated.
            are_for_several = len(optimizers) > 1
            # With several updates each curve needs a name, so terms with no word in common are not added up.
            are_unrelated = False
            if len(updates) > 1:
                are_unrelated = self.names.are_unrelated([term[0].site for term in terms])
            if len(terms) > 1 and (are_for_several or are_unrelated):
                losses += [(None, term) for term in terms]
            else:
                losses.append((optimizers[0], backwards))
        return losses

    def _are_gradients_gone(self) -> bool:
        weights = []
        for optimizer in self._optimizers():
            weights += models.first_and_last(models.optimized_by(optimizer))
        with torch._C.DisableTorchFunction():
            return bool(weights) and all(field(weight, "grad") is None for weight in weights)


def _are_activations(root: Any) -> bool:
    """Whether a backward pass begins at a batch of outputs, as in all but the last stage of a pipeline.

    It takes the tensor that was given to autograd, as our sample of a large one is flat.
    """
    with torch._C.DisableTorchFunction():
        return torch.Tensor.dim(root) >= 2 and torch.Tensor.numel(root) > 1


def _keep_a_copy(backward: Backward) -> None:
    """Replace a loss on a device with a copy, as the next replay of a CUDA graph would overwrite it."""
    if type(backward.value) is not float:
        backward.value = add_up([backward.value])
