"""Turns the events of an unmodified loop into moves of a state machine, and marks the phases between them.

Start with `_states`, which has the states and every move. Each part uses only those below it:

    Tracker         drops the events that do not count, passes on the rest, and marks backward passes and saves
    Inputs          decides from loaders and the model's mode which stage the loop is in
    Updates         decides which optimizer update ends a step
    Solver          decides that in its place while SciPy has the weights
    LoopMachine     holds the stage and the step, and tells the driver when they change
    TrialFinder     decides from new optimizers whether another model's training begins
    RunControl      starts the run, and gives it up to another bridge
    TrainingLosses  works out each step's losses, and Evaluation each validation's
    TrainingThread, Loaders, Optimizers, Backwards and ModelFinder each keep what is known of their subject
"""

from __future__ import annotations

import multiprocessing
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from fkat_loop._backwards import Backwards
from fkat_loop._discovery import ModelFinder
from fkat_loop._inputs import Inputs
from fkat_loop._listener import UNKNOWN_LOSS, Args, Kwargs, Listener, has_closure, loss_of
from fkat_loop._loaders import Loaders, Pass
from fkat_loop._losses.training import TrainingLosses
from fkat_loop._machine import LoopMachine
from fkat_loop._optimizers import Optimizers
from fkat_loop._probes import probes
from fkat_loop._run_control import RunControl
from fkat_loop._solver import Solver
from fkat_loop._states import IN_VALIDATION, TRAINING_IS_OPEN, Control, Stage, Step
from fkat_loop._threads import TrainingThread
from fkat_loop._updates import Updates
from fkat_torch.models import is_training
from fkat_torch.objects import is_a
from fkat_torch.patching import has_raised

if TYPE_CHECKING:
    from fkat_core import Phase


class Tracker(Listener):
    """The listener under `fkat run`, which finds the steps of a loop that says nothing itself."""

    def __init__(self) -> None:
        self.phase_marker = Listener()
        """Gets the backward passes, updates and saves while `run.steps` drives."""
        self._thread = TrainingThread()
        self._loaders = Loaders()
        self._optimizers = Optimizers()
        self._backwards = Backwards()
        self._finder = ModelFinder(self._optimizers)
        losses = TrainingLosses(self._optimizers.live)
        self._run = RunControl(self._thread, self._optimizers, losses)
        self._machine = LoopMachine(
            self._run,
            self._thread,
            self._loaders,
            self._optimizers,
            self._backwards,
            self._finder,
            losses,
        )
        self._inputs = Inputs(self._machine, self._run, self._loaders, self._backwards)
        self._updates = Updates(self._machine, self._run, self._optimizers, self._backwards)
        self._solver: Solver | None = None

    # Which events count

    def _is_listening(self) -> bool:
        thread = self._thread
        run = self._run
        if thread.muted or get_ident() != thread.ident:
            return False
        if run.state is not Control.DRIVING or run.driver.bridge is not run.bridge:
            return self._may_drive()
        if self._updates.depth or self._updates.are_compiled:
            self._updates.catch_up()
        return True

    def _may_drive(self, is_certain: bool = False) -> bool:
        run = self._run
        if run.state is not Control.DRIVING:
            return run.claim(is_certain)
        if run.driver.bridge is run.bridge:
            return True
        run.give_up()
        self._machine.reset()
        return False

    def run_ending(self, args: Args, kwargs: Kwargs) -> None:
        if self._run.state is Control.DRIVING and get_ident() == self._thread.ident:
            self._updates.catch_up()
            self._machine.leave_validation()
            self._machine.close_batch()
            self._run.give_up()
            self._machine.reset()

    def failed(self, error: Exception) -> None:
        import fkat_core

        self._thread.muted = False
        if isinstance(error, fkat_core.SettingsError) and not self._machine.steps_done:
            raise SystemExit(f"fkat: {error}")
        super().failed(error)
        self._run.detach()

    # Loaders and the model's mode

    def pass_began(self, args: Args, kwargs: Kwargs) -> Any:
        source = self._loaders.new_pass(args[0])
        if not self._is_listening():
            return source, None
        if self._optimizers.new:
            self._machine.review_trial()
        if not self._inputs.begin_pass(source):
            return source, None
        return source, self._interrupt("input")

    def pass_ready(self, token: tuple[Pass, Phase | None], outcome: Any) -> None:
        source, before = token
        if not has_raised(outcome):
            self._loaders.passes.set(outcome, source)
        if before:
            self._thread.muted = False
            self._run.driver.mark(before)

    def fetch_began(self, args: Args, kwargs: Kwargs) -> Any:
        if get_ident() != self._thread.ident:
            self._thread.note_prefetch_thread()
            return None
        if not self._is_listening():
            return None
        iterator = args[0]
        source = self._loaders.passes.get(iterator) or self._loaders.add_iterator(iterator)
        if not self._inputs.begin_fetch(source):
            return None
        if not source.fetched:
            self._thread.extent.note()
        self._thread.muted = True
        return source

    def fetch_ended(self, source: Pass, outcome: Any) -> None:
        self._thread.muted = False
        if is_a(outcome, StopIteration):
            self._inputs.end_pass(source)
        elif not has_raised(outcome):  # which leaves the batch open, for the crash report
            source.fetched += 1
            source.unused += 1
            batch = source.held if source.is_ahead else outcome
            may_be_ahead = source.is_ahead or (source.fetched == 2 and not source.trains)
            source.held = outcome if may_be_ahead else None
            self._machine.add_batch(source, batch)

    def handover_began(self, args: Args, kwargs: Kwargs) -> Any:
        """Treat a wait on a queue or a future as a fetch, since another thread may be fetching the batches."""
        if self._is_listening() and not self._updates.depth and kwargs.get("block", True):
            source = self._loaders.prefetched
            # The queue may serve training and validation in turn.
            source.trains = False
            source.follows_eval = False
            source.is_evaluated = False
            source.unused = 0
            source.uncounted = 0
            if self._inputs.begin_fetch(source):
                self._thread.muted = True
                return source
        return None

    def handover_ended(self, source: Pass, outcome: Any) -> None:
        is_bare_marker = outcome is None or type(outcome) is object
        is_sentinel = is_bare_marker or is_a(outcome, (BaseException, type))
        self.fetch_ended(source, StopIteration() if is_sentinel else outcome)
        if is_sentinel and self._machine.stage not in IN_VALIDATION:
            self._run.driver.start_epoch()

    def mode_changing(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._inputs.trains_in_train_mode or args[0] is not self._run.bridge.model:
            return None
        to_train_mode = args[1] if len(args) > 1 else kwargs.get("mode", True)
        if to_train_mode and self._is_listening() and not self._updates.depth:
            # This is done now, as setting the mode takes time that is not validation's.
            self._inputs.follow_mode(True)
        return args[0]

    def mode_changed(self, model: Any, outcome: Any) -> None:
        if self._is_listening() and not self._updates.depth:
            self._inputs.follow_mode(is_training(model))

    # Backward passes

    def backward_began(self, args: Args, kwargs: Kwargs) -> Any:
        thread = self._thread
        machine = self._machine
        if probes.wants_losses and not thread.muted:
            machine.evaluation.gradients_are_taken()
        if thread.muted:
            return None
        loss = loss_of(args, kwargs)
        if loss is None:
            return None
        if not machine.has_trained:
            thread.follow_caller()
        if get_ident() != thread.ident or not self._may_drive(is_certain=True):
            return self.phase_marker.backward_began(args, kwargs)
        if self._updates.depth or self._updates.are_compiled:
            self._updates.catch_up()
        # In a loop without a loader, only the next backward pass shows that a batch has ended.
        is_same_batch = machine.step_has_fetched or self._updates.depth or self._solver
        is_next_batch = self._backwards.just_ended and not is_same_batch
        if is_next_batch and machine.step is Step.HAS_LOSS:
            machine.close_batch()
        elif is_next_batch and self._backwards.has_updated:
            # The optimizers step in gradient hooks, of which some were never called.
            self._optimizers.expect_no_others()
            machine.end_step()
        machine.confirm_training(loss)
        thread.extent.note()
        if self._solver:
            self._solver.add_evaluation(loss)
        else:
            in_closure = self._updates.depth > 0
            machine.losses.add(loss, args, kwargs, self._backwards.just_ended, in_closure)
        model = self._run.bridge.model
        self._inputs.trains_in_train_mode = model is not None and is_training(model)
        thread.muted = True
        self._backwards.begin()
        self._run.driver.mark("backward")
        return self

    def backward_ended(self, token: Any, outcome: Any) -> None:
        if token is not self:
            self.phase_marker.backward_ended(token, outcome)
            return
        self._thread.muted = False
        if has_raised(outcome):
            return
        if self._backwards.end() or self._solver:
            self._run.driver.mark("forward")
        elif self._updates.depth or self._updates.are_compiled:
            self._run.driver.mark("optimizer")
        elif self._machine.step is Step.UPDATED and self._optimizers.all_stepped():
            # The optimizers step in gradient hooks.
            self._machine.end_step(expect_next=True)
        elif self._machine.step_has_fetched or self._optimizers.any_seen:
            self._run.driver.mark("other")
        elif self._machine.steps_done:  # nothing else will show where a step of this loop ends
            self._machine.end_step(expect_next=True)
        else:  # an optimizer whose making we missed, such as an unpickled one, may be about to step
            self._run.driver.mark("forward")

    # Optimizers

    def optimizer_began(self, args: Args, kwargs: Kwargs) -> Any:
        return args[0]

    def optimizer_made(self, optimizer: Any, outcome: Any) -> None:
        if has_raised(outcome):
            return
        self._optimizers.add(optimizer)
        self._thread.extent.note_new_optimizer()
        self._finder.is_stale = True
        # A spawned DataLoader worker runs the script's top level again, before it is known as a worker.
        may_be_a_worker = getattr(multiprocessing.current_process(), "_inheriting", False)
        if not may_be_a_worker:
            self._is_listening()  # asking this starts the run, if nobody has

    def update_began(self, args: Args, kwargs: Kwargs) -> None:
        if self._thread.muted or get_ident() != self._thread.ident:
            return
        if self._may_drive(is_certain=True):
            if self._machine.step is not Step.HAS_LOSS:  # or its backward pass has shown the loop
                self._thread.extent.note()
            self._updates.begin(args[0], has_closure(args, kwargs))
        else:
            self.phase_marker.update_began(args, kwargs)

    def update_ended(self, optimizer: Any, outcome: Any) -> None:
        thread = self._thread
        run = self._run
        # Autograd may run gradient hooks on its own threads, while the training thread is muted.
        is_ours = thread.muted or get_ident() == thread.ident
        if run.state is not Control.DRIVING:
            self.phase_marker.update_ended(optimizer, outcome)
        elif is_ours and self._machine.stage in TRAINING_IS_OPEN:
            self._updates.end(optimizer, is_nested=thread.muted)

    def compiled_update_ended(self, seconds_ago: float) -> None:
        if get_ident() != self._thread.ident or self._thread.muted:
            probes.compiled_update = True  # for the training thread to find
        elif self._may_drive(is_certain=True):
            self._updates.end_compiled(seconds_ago)

    def library_batch_ended(self, args: Args, kwargs: Kwargs) -> None:
        """Count a batch as trained on. If it is compiled whole and only accumulates gradients, no other event comes."""
        if self._is_listening() and self._machine.step is Step.FETCHED:
            self._machine.confirm_training(UNKNOWN_LOSS)

    def scaled_update_began(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._is_listening():
            return None
        self._run.driver.mark("optimizer")
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        return self._updates.count, optimizer

    def scaled_update_ended(self, token: tuple[int, Any], outcome: Any) -> None:
        """Count an update that the scaler skipped as a step all the same, as Lightning and Hugging Face do."""
        updates, optimizer = token
        if updates == self._updates.count and not has_raised(outcome):
            self.update_began((optimizer,), {})
            self.update_ended(optimizer, None)

    # SciPy's solvers

    def solver_began(self, args: Args, kwargs: Kwargs) -> Any:
        """Start following a SciPy solver, unless the job has an optimizer: then it solves a problem within a step."""
        if self._solver or self._optimizers.any_seen:
            return None
        if self._thread.muted or get_ident() != self._thread.ident:
            return None
        if self._is_listening() and self._machine.is_step_complete():
            self._machine.end_step()
        self._solver = Solver(self._machine)
        return self._solver

    def solver_ended(self, solver: Solver, outcome: Any) -> None:
        self._solver = None
        if self._is_listening() and not has_raised(outcome):
            solver.finish()

    def iteration_ending(self, args: Args, kwargs: Kwargs) -> Any:
        """Return the loss of the point that the solver tried last and has accepted. The job's callback comes next."""
        return self._solver.latest_loss if self._solver and self._is_listening() else None

    def iteration_ended(self, accepted_loss: Any, outcome: Any) -> None:
        if self._solver and not has_raised(outcome):
            self._solver.end_iteration(accepted_loss)

    # Losses outside training, and what the job logs

    def loss_function_ended(self, call: Any, outcome: Any) -> None:
        if self._run.state is not Control.DRIVING:
            self.phase_marker.loss_function_ended(call, outcome)
        elif not has_raised(outcome) and self._is_listening():
            self._machine.evaluation.add_loss(call, outcome)
            if self._run.driver.stage == "predict" and not torch.is_grad_enabled():
                self._machine.enter_validation()

    def logged(self, values: dict[str, Any]) -> None:
        if self._run.state is not Control.DRIVING:
            self.phase_marker.logged(values)
        elif self._is_listening():
            self._machine.evaluation.report_logged(self._run.run, values)

    # Searches for a learning rate

    def search_began(self, args: Args, kwargs: Kwargs) -> Any:
        if self._thread.muted or get_ident() != self._thread.ident:
            return None
        if self._is_listening():
            self._machine.leave_validation()
            self._machine.close_batch()
        self._thread.muted = True
        return args

    def search_ended(self, token: Any, outcome: Any) -> None:
        self._thread.muted = False

    # Checkpoints

    def save_began(self, args: Args, kwargs: Kwargs) -> Any:
        if self._run.state is not Control.DRIVING:
            return self.phase_marker.save_began(args, kwargs)
        if not self._is_listening() or self._run.driver.stage is None:
            return None
        if self._run.driver.phase == "input":  # a dataset that saves what it has made
            return None
        if self._machine.stage is Stage.VALIDATING and not self._machine.sources:
            self._machine.leave_validation()
        return self._interrupt("checkpoint")

    def save_ended(self, before: Phase, outcome: Any) -> None:
        if self._run.state is not Control.DRIVING:
            self.phase_marker.save_ended(before, outcome)
            return
        self._thread.muted = False
        if not has_raised(outcome):
            self._run.driver.mark(before)

    def _interrupt(self, phase: Phase) -> Phase:
        """Mark this phase, ignore events until the thread is unmuted, and return the phase to go back to."""
        before = self._run.driver.phase
        self._thread.muted = True
        self._run.driver.mark(phase)
        return before
