"""Tells apart the models that one process trains one after another, as in a sweep or k-fold validation."""

import weakref
from typing import Any

from fkat_core._engine.progress import Progress
from fkat_core._events import Finding
from fkat_core._store.events import in_its_trial, trial_offsets
from fkat_core._store.process import Process
from fkat_core._store.writer import Writer
from fkat_core._system.torch_library import torch_library

_MAX_TRIALS = 10_000  # each is an event, and events are never dropped


class Trials:
    """Numbers the trials of a run. A trial is one model's training, and the run's steps count on through all of them.

    A new trial starts by itself when training begins on a model that shares no trained module with the last one,
    unless it resumes from a checkpoint.
    """

    def __init__(self, progress: Progress, writer: Writer) -> None:
        self._progress = progress
        self._writer = writer
        self._offsets = [0]  # for each trial, the run's step number minus the trial's own
        # We remember modules and not weights, as torch refuses to swap a tensor that has a weak reference.
        self._modules: weakref.WeakValueDictionary[int, Any] | None = None

    @property
    def number(self) -> int:
        """The number of the current trial, from 1."""
        return len(self._offsets)

    def start(self) -> bool:
        """Begin a new trial and return True. Return False if the current one has no step yet, or there are 10,000."""
        step = self._progress.training.step
        is_new = step > self._offsets[-1] and self.number < _MAX_TRIALS
        if is_new:
            self._change_to([*self._offsets, step])
        return is_new

    def take_back(self) -> None:
        """Undo `start`, as the current trial has turned out to be part of the one before."""
        self._change_to(self._offsets[:-1] or [0])

    def _change_to(self, offsets: list[int]) -> None:
        self._offsets = offsets  # a new list, as other threads read it
        self._writer.event("trial", number=len(offsets), offset=offsets[-1])


class RunTrials(Trials):
    """Adds what only the core uses: noticing a new model, and telling which trial a finding belongs to."""

    def training_starts(self) -> None:
        is_other_model = self._follow_model()
        count = self._progress.training
        if count.nth_step and is_other_model:
            self.start()
        elif not count.nth_step and self._offsets[-1] not in (0, count.step):
            self._change_to([*self._offsets[:-1], 0])  # it resumes, and a checkpoint has the trial's own count

    def place(self, finding: Finding) -> Finding:
        return in_its_trial(finding, self._offsets, self._progress.training_step)

    def restore(self, process: Process) -> None:
        self._offsets = trial_offsets(process.events("trial"))

    def _follow_model(self) -> bool:
        """Remember the bridge's model. Return whether it and all its trained modules are new since an earlier call."""
        models = torch_library("models")
        modules = models.modules_of(getattr(self._progress.bridge, "model", None)) if models else []
        if not modules:
            return False
        known = self._modules
        self._modules = weakref.WeakValueDictionary({id(entry.module): entry.module for entry in modules})
        trained = [entry for entry in modules if models.has_trained_weights(entry.module)]
        return known is not None and not any(id(entry.module) in known for entry in [modules[0], *trained])
