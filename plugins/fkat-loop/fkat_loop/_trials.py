"""Decides from a loop's new optimizers whether it has gone on to another model, as in a sweep."""

import time
import weakref
from typing import Any

from fkat_loop._discovery import ids_of_parameters
from fkat_loop._optimizers import Optimizers, first_states
from fkat_loop._run_control import RunControl
from fkat_torch import models

_FREE_RESTARTS = 8
_SECONDS_BETWEEN_RESTARTS = 10.0


class _Trial:
    """The models and optimizers of one trial.

    It does not refer to their weights, as torch cannot swap a tensor that has a weak reference.
    """

    def __init__(self) -> None:
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def has_any(self, weights: set[int]) -> bool:
        known = ids_of_parameters(self.optimizers.values())
        for model in self.models.values():
            known.update(map(id, models.parameters_of(model)))
        return not known.isdisjoint(weights)


class TrialFinder:
    """A trial starts when the optimizers made since the last step have only new weights, and no state yet.

    It is taken back if the model before it trains again, as when a GAN's discriminator joins late.
    """

    def __init__(self, run: RunControl, optimizers: Optimizers) -> None:
        self._run = run
        self._optimizers = optimizers
        self._current = _Trial()
        self._previous = _Trial()
        self._began_after = 0
        self._restarts = 0
        self._restarted_at = 0.0

    def review(self, steps_done: int) -> bool:
        """Judge the new optimizers. True if they are for a new trial, which the caller then starts."""
        new = self._optimizers.take_new()
        current = self._current
        has_trained = steps_done > self._began_after
        model = self._run.bridge.model if has_trained else None
        if model is not None:
            current.models[id(model)] = model
        weights: set[int] = set()
        for optimizer in new:
            weights.update(_ids_of_trained(optimizer))
        is_trial = False
        if weights and not current.has_any(weights):
            if self._previous.has_any(weights):
                self._take_back()
            elif has_trained and not any(map(_is_resumed, new)):
                is_trial = True
                self._previous = current
                self._current = _Trial()
                self._began_after = steps_done
                self._optimizers.keep_only(new)
        for optimizer in new:
            self.include(optimizer)
        return is_trial

    def include(self, optimizer: Any) -> None:
        """Count an optimizer as the current trial's, as when it has stepped on that trial's gradients."""
        self._current.optimizers[id(optimizer)] = optimizer

    def may_restart_stage(self) -> bool:
        """Return whether the training stage may restart now, and count the restart if so.

        Restarts are limited, as each makes plugins look at the new model. That is too costly if a loop copies it often.
        """
        now = time.monotonic()
        is_too_soon = now < self._restarted_at + _SECONDS_BETWEEN_RESTARTS
        if self._restarts >= _FREE_RESTARTS and is_too_soon:
            return False
        self._restarts += 1
        self._restarted_at = now
        return True

    def _take_back(self) -> None:
        joined = self._current
        self._current = self._previous
        self._previous = _Trial()
        self._current.models.update(joined.models)
        self._current.optimizers.update(joined.optimizers)
        self._run.bridge.model = next(iter(self._current.models.values()), None)
        self._run.run.trials.take_back()


def _ids_of_trained(optimizer: Any) -> list[int]:
    return list(map(id, models.first_and_last(models.trained_by(optimizer))))


def _is_resumed(optimizer: Any) -> bool:
    """Whether it has loaded a state. Some, like Adagrad, begin with one whose `step` is 0."""
    state = next(iter(first_states(optimizer)), None)
    if not isinstance(state, dict) or not state:
        return False
    step = state.get("step", 1)
    if not getattr(step, "is_cpu", True):  # reading it would wait for the device
        return True
    return bool(step)
