"""The events of a training loop."""

from typing import Any

import torch

from fkat_core.toolkit import is_capturing
from fkat_torch.objects import attributes, is_a, is_plain
from fkat_torch.patching import has_raised
from fkat_torch.scalars import MOST_ELEMENTS
from fkat_torch.tensors import local, spread, unobserved

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

UNKNOWN_LOSS = object()
"""Stands for the loss of a replayed backward pass, if the script has not kept it."""


class Listener:
    """Hears the events of a loop. This base class ignores them all, but for the scaling of a loss.

    The first event of a pair gets the call's arguments. Unless it returns None, the second follows, with what
    the first returned and the call's result or exception. Updates differ: both events always come, and the
    second gets the optimizer.
    """

    def _began(self, args: Args, kwargs: Kwargs) -> Any:
        return None

    def _ended(self, token: Any, outcome: Any) -> None:
        pass

    optimizer_began = _began
    optimizer_made = _ended
    pass_began = _began
    pass_ready = _ended
    fetch_began = _began
    fetch_ended = _ended
    handover_began = _began
    handover_ended = _ended
    mode_changing = _began
    mode_changed = _ended
    backward_began = _began
    backward_ended = _ended
    update_began = _began
    update_ended = _ended
    scaled_update_began = _began
    scaled_update_ended = _ended
    solver_began = _began
    solver_ended = _ended
    iteration_ending = _began
    iteration_ended = _ended
    search_began = _began
    search_ended = _ended
    save_began = _began
    save_ended = _ended

    # These are not half of a pair above.
    library_batch_ended = _began
    loss_function_ended = _ended
    call_ended = _ended

    def call_began(self, args: Args, kwargs: Kwargs) -> Any:
        """Return a token so that the second event follows. This is for calls of which only the end matters."""
        return args

    def library_update_began(self, args: Args, kwargs: Kwargs) -> Any:
        """An optimizer that is not torch's begins its step."""
        self.update_began(args[:1], {})
        return args[0]

    def library_update_ended(self, optimizer: Any, outcome: Any) -> None:
        if not has_raised(outcome):
            self.update_ended(optimizer, None)

    def learner_backward_began(self, args: Args, kwargs: Kwargs) -> Any:
        """Attach fastai's loss to the copy that it calls `backward` on. Callbacks scale that copy, unseen by graphs."""
        learner = attributes(args[0])
        scaled = learner.get("loss_grad")
        if not (is_a(scaled, torch.Tensor) and is_a(learner.get("loss"), torch.Tensor)):
            return None
        vars(scaled)["fkat_unscaled"] = learner["loss"]
        return scaled

    def learner_backward_ended(self, scaled: Any, outcome: Any) -> None:
        vars(scaled).pop("fkat_unscaled", None)  # or it would be exported with the learner

    def logging_began(self, args: Args, kwargs: Kwargs) -> None:
        values: Any = args[1] if len(args) > 1 else kwargs.get("metrics", kwargs.get("values"))
        if not is_a(values, dict):
            return
        numbers = {}
        for name, value in dict.items(values):
            if type(name) is str and _is_number(value):
                numbers[name] = value
        self.logged(numbers)

    def logged(self, values: dict[str, Any]) -> None:
        """The job has passed these to its library's logger."""

    def scaling_began(self, args: Args, kwargs: Kwargs) -> Any:
        return args[1] if len(args) > 1 else kwargs.get("outputs", kwargs.get("loss"))

    def scaling_ended(self, loss: Any, outcome: Any) -> None:
        """Attach the unscaled loss to the scaler's result, so that it is kept no longer than its graph is anyway."""
        if outcome is not loss and getattr(outcome, "grad_fn", None) is not None:
            outcome.fkat_unscaled = attributes(loss).get("fkat_unscaled", loss)

    def compiled_update_ended(self, seconds_ago: float) -> None:
        """Since the last event, an optimizer has stepped inside compiled code."""

    def run_ending(self, args: Args, kwargs: Kwargs) -> None:
        """The run is ending, or another bridge is taking over."""

    def failed(self, error: Exception) -> None:
        """One of this listener's methods has raised, and it will hear no more."""
        import fkat_core

        fkat_core.bridge_failed("loop", error)


def loss_of(args: Args, kwargs: Kwargs) -> Any:
    """Return the unscaled tensor that a backward pass begins at, or a sample of it if it is large.

    It returns None for `autograd.grad`, which is part of a forward pass.
    """
    if not (kwargs.get("accumulate_grad") and args[0]):
        return None
    root = args[0][0]
    loss = attributes(root).get("fkat_unscaled", root)
    with torch._C.DisableTorchFunction():
        is_one_number = type(loss) is torch.Tensor and loss.numel() == 1
    return loss if is_one_number else _sample_if_large(loss)


def _sample_if_large(output: Any) -> Any:
    """Return the tensor, or a small sample if it is large, as we must not keep a large one until the batch ends.

    `backward(gradient)` may begin at such a tensor. While a CUDA graph is captured, the sample is `UNKNOWN_LOSS`.
    """
    with unobserved():
        dense = local(output)
        if dense is None or dense.numel() <= MOST_ELEMENTS:
            return output
        return UNKNOWN_LOSS if is_capturing() else spread(dense, MOST_ELEMENTS).clone()


def _is_number(value: object) -> bool:
    """Whether it is a number of a kind that is read without running the job's code."""
    if is_plain(value):
        return is_a(value, (int, float))
    return is_a(value, torch.Tensor) or type(value).__module__ == "numpy"


def has_closure(args: Args, kwargs: Kwargs) -> bool:
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))
