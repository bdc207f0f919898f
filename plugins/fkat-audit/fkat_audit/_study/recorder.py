"""Decides which backward passes are looked at, and writes down what the looks have seen. On the training thread."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fkat_audit._checks.curve import FEWEST_STEPS
from fkat_audit._checks.learning import is_worth_following
from fkat_audit._evidence.inventory import Inventory
from fkat_audit._notebook import Notebook
from fkat_audit._study.close_look import CloseLook
from fkat_audit._study.evaluation import EvaluationWatch
from fkat_audit._study.layers import Layers, scale_of
from fkat_audit._study.loss_graph import Loss, read_loss
from fkat_audit._study.model_copy import as_copy
from fkat_audit._study.schedules import Schedules
from fkat_audit._study.scores import Scores
from fkat_audit._study_facts import Study
from fkat_core import Run
from fkat_core.toolkit import is_capturing, reraise_if_from_handler
from fkat_torch import patching
from fkat_torch.backward import in_backward
from fkat_torch.copies import Copies
from fkat_torch.dynamo import is_making_a_graph
from fkat_torch.models import is_training
from fkat_torch.objects import ByIdentity, is_a
from fkat_torch.tensors import field
from fkat_torch.versions import shows_saved_tensors

_SECONDS_IN_ADVANCE = 0.25
_SHORTEST_GAP = 4
_GAPS_IN_THE_RUN = 20
"""While the loss is followed between audits, the gap between two looks is this part of the batches so far."""
_PASSES_IN_A_STEP = 4
_MOST_LOADS = 8
"""So many loadings of weights are looked at, as a teacher may be loaded in every step."""
_READINGS_AT = (1, 2, 4)
"""The steps of the first audit at which the layers are read. A later audit reads them at its second."""


class StudyRecorder:
    """Studies how one model learns: its loss, layers, schedule and evaluations.

    `wake` asks for a call of `after_batch`.
    """

    def __init__(
        self,
        run: Run,
        copies: Copies,
        notebook: Notebook,
        wake: Callable[[], None],
    ) -> None:
        self.close_look = CloseLook(copies, notebook.line)
        self.is_evaluated = False
        self._run = run
        self._copies = copies
        self._notebook = notebook
        self._wake = wake
        self._account = run.budget.account("audit of learning", advance=_SECONDS_IN_ADVANCE)
        self._thread = threading.get_ident()
        self._first_step = run.step + 1
        self._epochs_before = run.driver.epochs_ended
        self._scores = Scores(copies)
        self._schedules = Schedules(notebook.line)
        self._layers: Layers | None = None
        self._first_layer: weakref.ref[Any] | None = None
        self._evaluations: EvaluationWatch | None = None
        self._evaluations_of_copy: EvaluationWatch | None = None
        self._loads = 0
        self._listening: contextlib.ExitStack | None = None
        self._first_functions: list[str] | None = None
        self._is_supervised = True
        self._audit_began: int | None = None
        self._next_look: int | None = None
        self._wants_a_look = False
        self._reading_step: int | None = None
        self._step_of_last_pass = 0
        self._passes_in_step = 0
        self._has_failed = False

    # What the auditor tells

    def begin_audit(self) -> None:
        if self._has_failed:
            return
        self._audit_began = self._run.step + 1
        if not shows_saved_tensors():
            self._run.budget.leave_out("what the loss was given, which torch shows only from 2.10 on.")
        self.close_look.is_wanted = True
        if self._listening is None:
            # Not `backward` itself, which Dynamo and tensor subclasses know by its identity.
            self._listening = patching.wrap(
                torch.autograd,
                "_engine_run_backward",
                self._backward_began,
                self._backward_ended,
            )

    def end_audit(self, inventory: Inventory, has_doubts: Callable[[], bool]) -> None:
        """End an audit, and decide whether to follow the loss. `has_doubts` says if another check needs the loss."""
        self._audit_began = None
        with self._own_work():
            self._meet(inventory)
        self._copies.then(functools.partial(self._decide_whether_to_follow, has_doubts))

    def before_backward(self, inventory: Callable[[], Inventory]) -> None:
        """During an audit, begin or end a reading of the layers.

        A reading lasts from one step's first backward pass to the next step's.
        """
        step = self._run.step + 1
        if step == self._reading_step or self._audit_began is None:
            return
        with self._own_work():
            if self._layers is None:
                self._layers = Layers(inventory(), self._copies)
                self._meet(inventory())
            if self._reading_step == step - 1:
                self._layers.end_reading()
            nth_step = step - self._first_step + 1
            is_due = nth_step in _READINGS_AT or step == self._audit_began + 1
            self._reading_step = step if is_due and self._account.has_time else None
            if self._reading_step is not None:
                self._layers.begin_reading(step)

    def after_batch(self, batches: int) -> float:
        """Advance the evaluation watches, and ask for a look at the loss if one is due.

        Returns the batch after which this should be called again.
        """
        busy = [watch for watch in self._watches() if watch.is_busy]
        for watch in busy:
            watch.training_goes_on()
        if any(watch.is_busy for watch in busy):
            return 0
        if busy:
            self._copies.then(self._write)
        if self._next_look is None:
            return math.inf
        if batches >= self._next_look:
            self._next_look = batches + max(batches // _GAPS_IN_THE_RUN, _SHORTEST_GAP)
            self._wants_a_look = True
            self._copies.then(self._write)
        return self._next_look

    def evaluation_began(self) -> None:
        self.is_evaluated = True
        for watch in self._watches():
            watch.stage_began()

    def weights_loaded(self, model: Any, trained_modules: Iterable[Any]) -> None:
        """Watch for evaluations of `model`, if it is a copy of the trained one and is in train mode.

        A copy is in train mode unless it is told otherwise, whatever mode its weights were saved in.
        """
        if self._first_layer is None or threading.get_ident() != self._thread:
            return
        if not is_training(model) or self._has_failed or self._loads >= _MOST_LOADS:
            return
        watch = self._evaluations_of_copy
        if watch and watch.evaluation(is_over=True):
            return
        with self._own_work():
            self._loads += 1
            copy = as_copy(model, trained_modules, self._first_layer())
            if copy is None or (watch and watch.begins_at(copy.first_layer)):
                return
            if watch is not None:
                watch.remove()
            self._evaluations_of_copy = self._watch_evaluations(copy.first_layer, copy.mode_layers)
            if self._run.stage != "train":
                self._evaluations_of_copy.stage_began()

    def stop_following(self) -> None:
        self._next_look = None

    def remove(self) -> None:
        self._stop_listening()
        for watch in self._watches():
            watch.remove()

    def conclude(self) -> None:
        with self._own_work():
            self._schedules.read(self._run.step)
        self._copies.then(functools.partial(self._write, is_over=True))

    # Backward passes

    def _backward_began(self, args: patching.Args, kwargs: patching.Kwargs) -> list[Any] | None:
        """Examine the loss if a look is due. Returns its scale in a list, if the gradients may have to be read."""
        is_audited = self._audit_began is not None
        if not (self._wants_a_look or is_audited) or not self._is_training(kwargs):
            return None
        step = self._run.step + 1
        self._passes_in_step = self._passes_in_step + 1 if step == self._step_of_last_pass else 1
        self._step_of_last_pass = step
        self._wants_a_look = False
        if self._passes_in_step > _PASSES_IN_A_STEP or not self._account.has_time:
            return None
        scale = None
        with self._own_work(), self._run.driver.own_work():
            root = _graph_of(args[0])
            if root is not None:
                self._look(read_loss(root), step)
                scale = [scale_of(root)] if is_audited else None
        return scale

    def _backward_ended(self, scale: list[Any], outcome: object) -> None:
        if self._layers is None or self._reading_step != self._run.step + 1:
            return
        if not patching.has_raised(outcome):
            with self._own_work(), self._run.driver.own_work():
                self._layers.read_gradients(scale[0])

    def _is_training(self, kwargs: patching.Kwargs) -> bool:
        """Whether this backward pass trains the model, unlike `torch.autograd.grad` or a checkpoint's inner pass."""
        if not kwargs.get("accumulate_grad") or threading.get_ident() != self._thread:
            return False
        return not (in_backward() or is_capturing() or is_making_a_graph())

    def _look(self, loss: Loss, step: int) -> None:
        functions = [term.function for term in loss.terms]
        if self._first_functions is None:
            self._first_functions = functions
        is_as_before = functions == self._first_functions
        is_a_contest = self._passes_in_step > 1 and len(self._run.bridge.optimizers) > 1
        if not functions or not is_as_before or loss.has_other_parts or is_a_contest:
            self._is_supervised = False
        if loss.main_term is not None and is_as_before:
            self._scores.read(loss.main_term, step)
        first_layer = self.close_look.backward_began(loss)
        if first_layer is not None and self._is_supervised:
            self._first_layer = weakref.ref(first_layer)
            self._evaluations = self._watch_evaluations(first_layer, self.close_look.mode_layers)

    def _stop_listening(self) -> None:
        if self._listening is not None:
            self._listening.close()
            self._listening = None

    # Evaluations

    def _watch_evaluations(self, first_layer: Any, mode_layers: ByIdentity[str]) -> EvaluationWatch:
        return EvaluationWatch(
            self._run,
            self._copies,
            first_layer,
            mode_layers,
            self._notebook.line,
            self._wake,
        )

    def _watches(self) -> list[EvaluationWatch]:
        watches = (self._evaluations, self._evaluations_of_copy)
        return [watch for watch in watches if watch is not None]

    # The record

    def _meet(self, inventory: Inventory) -> None:
        self.close_look.meet(inventory)
        self._schedules.follow_first_of(self._run.bridge.optimizers)
        self._schedules.read(self._run.step)

    def _decide_whether_to_follow(self, has_doubts: Callable[[], bool]) -> None:
        if is_worth_following(self._write(), has_doubts()):
            self._next_look = self._next_look or FEWEST_STEPS // 3  # no earlier look is judged
            self._wake()
        elif self._audit_began is None:
            self._next_look = None
            self._stop_listening()

    def _write(self, is_over: bool = False) -> Study:
        evaluation = self._evaluations.evaluation(is_over) if self._evaluations else None
        of_copy = self._evaluations_of_copy
        study = Study(
            first_step=self._first_step,
            last_step=self._run.step,
            epochs=self._run.driver.epochs_ended - self._epochs_before,
            was_stopped=is_over and self._run.stop_request is not None,
            is_evaluated=self.is_evaluated or evaluation is not None,
            is_supervised=self._is_supervised and bool(self._first_functions),
            terms=self.close_look.terms,
            targets=self._scores.targets(),
            inputs=self.close_look.inputs,
            structure=self.close_look.structure,
            looks=self._scores.looks,
            layers=self._layers.layers if self._layers else (),
            readings=self._layers.readings if self._layers else (),
            optimizer=self._schedules.optimizer_name,
            optimizer_line=self._schedules.optimizer_line,
            weight_decay=self._schedules.weight_decay,
            rates=self._schedules.rates,
            schedule=self._schedules.schedule,
            evaluation=evaluation,
            evaluation_of_copy=of_copy.evaluation(is_over) if of_copy else None,
        )
        self._notebook.note(study=study)
        return study

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Charge the block's time to our budget, and end the study if it raises.

        Much of our work is done inside the job's calls, where the core catches no error of ours.
        """
        began = time.thread_time()
        try:
            yield
        except Exception as error:
            reraise_if_from_handler(error)
            self._has_failed = True
            self._audit_began = None
            self.remove()
            self._run.budget.leave_out(f"its look at how learning goes, which failed with {error!r}.", "audit")
        finally:
            self._account.spend(time.thread_time() - began)


def _graph_of(losses: Any) -> Any:
    if not losses or not is_a(losses[0], torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        return field(losses[0], "grad_fn")
