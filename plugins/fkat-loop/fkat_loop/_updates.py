"""Decides which optimizer update ends a step."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from fkat_loop._backwards import Backwards
from fkat_loop._machine import LoopMachine
from fkat_loop._optimizers import Optimizers
from fkat_loop._run_control import RunControl
from fkat_loop._states import Stage, Step

if TYPE_CHECKING:
    from fkat_core import Phase


class Updates:
    """Moves the machine on when an optimizer steps, and ends the step once all have.

    A latecomer is an optimizer that steps after we have ended the step to which it belongs.
    """

    def __init__(
        self,
        machine: LoopMachine,
        run: RunControl,
        optimizers: Optimizers,
        backwards: Backwards,
    ) -> None:
        self.count = 0
        self.depth = 0
        """Calls of `step` under way: more than one where an optimizer wraps another."""
        self.are_compiled = False
        """The job has compiled updates. Nothing announces their start, so one is assumed after each backward pass."""
        self._phase_after_latecomer: Phase | None = None
        self._machine = machine
        self._run = run
        self._optimizers = optimizers
        self._backwards = backwards

    def begin(self, optimizer: Any, has_closure: bool) -> None:
        # An update that raised never ended, so the stack has the last word.
        self.depth = max(_updates_on_stack(), 1) if self.depth else 1
        if self.depth > 1:
            return
        self._phase_after_latecomer = None
        if self._backwards.are_used_up and not has_closure and self._is_latecomer(optimizer):
            self._phase_after_latecomer = self._run.driver.phase
            self._run.driver.mark("optimizer")
            return
        if self._machine.step is Step.UPDATED and self._optimizers.has_stepped(optimizer):
            may_go_again = self._machine.step_has_fetched and self._optimizers.take_another_turn()
            if not may_go_again:
                self._optimizers.expect_no_others()
                self._machine.end_step()
        self._machine.confirm_training()
        self._optimizers.any_seen = True
        self._backwards.just_ended = False
        self._run.driver.mark("forward" if has_closure else "optimizer")

    def end(self, optimizer: Any, is_nested: bool) -> None:
        """Record an optimizer's update, and end the step if all optimizers have stepped.

        `is_nested` means that it ran inside another call, as in a gradient hook. That call is left to end the step.
        """
        self.count += 1
        if self._phase_after_latecomer and not is_nested:
            self._end_latecomer(optimizer, self._phase_after_latecomer)
            return
        if not self._run.driver.in_batch:
            return
        self._optimizers.note(optimizer)
        self._machine.add_update()
        if is_nested:
            self._backwards.has_updated = True
            return
        if self.depth <= 1:
            self._machine.losses.apply(optimizer)
        self.depth = max(self.depth - 1, 0)
        if self.depth:
            return
        self._backwards.just_ended = False
        if self._optimizers.all_stepped():
            self._machine.end_step(expect_next=True)
        else:
            self._run.driver.mark("forward")

    def _is_latecomer(self, optimizer: Any) -> bool:
        """Add an optimizer that missed the last step to it, if nothing new has begun. Return whether it was added."""
        machine = self._machine
        is_between_steps = machine.step is Step.EMPTY and machine.stage is Stage.TRAINING
        return is_between_steps and self._optimizers.join_last_step(optimizer)

    def _end_latecomer(self, optimizer: Any, phase: Phase) -> None:
        self._optimizers.join_last_step(optimizer)  # it may be inside a wrapper
        self._machine.trials.include(optimizer)
        self.depth = max(self.depth - 1, 0)
        if not self.depth:
            self._phase_after_latecomer = None
            self._run.driver.mark(phase)

    def catch_up(self) -> None:
        """Leave the `optimizer` phase if no update is under way.

        No event says that an update has raised, or that no compiled update has followed a backward pass.
        """
        if sys.exception() is not None:
            return  # the error may yet end the job, whose report names the phase
        if self.depth:
            self.depth = _updates_on_stack()
        if not self.depth:
            self._leave_phase(math.inf)

    def end_compiled(self, seconds_ago: float) -> None:
        self._leave_phase(seconds_ago)
        self._machine.confirm_training()
        self._machine.add_update()
        self._machine.losses.apply(None)
        self.are_compiled = True
        self.depth = 0
        self._backwards.just_ended = False
        self.count += 1
        # We cannot tell which optimizer it was. Of several, the next fetch ends the step.
        if len(self._optimizers.live()) == 1 or not self._machine.step_has_fetched:
            self._machine.end_step(expect_next=True)

    def _leave_phase(self, seconds_ago: float) -> None:
        if self._run.driver.phase == "optimizer":
            phase: Phase = "other" if self._machine.step_has_fetched else "forward"
            self._run.driver.backdate(phase, seconds_ago)


def _updates_on_stack() -> int:
    frame = sys._getframe().f_back
    count = 0
    while frame is not None:
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            count += 1
        frame = frame.f_back
    return count
