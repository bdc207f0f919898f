"""Finds the steps of one of SciPy's solvers, which may try many points before it moves the weights to one."""

from typing import Any

from fkat_loop._machine import LoopMachine
from fkat_loop._states import Step


class Solver:
    """One call of a solver. Each iteration is a step, whose loss is that of the point at which it began."""

    def __init__(self, machine: LoopMachine) -> None:
        self.latest_loss: Any = None
        self._machine = machine
        self._loss_at_start: Any = None

    def add_evaluation(self, loss: Any) -> None:
        self.latest_loss = loss
        if self._loss_at_start is None:
            self._loss_at_start = loss

    def end_iteration(self, accepted_loss: Any) -> None:
        if self._machine.step is Step.HAS_LOSS:
            self._machine.confirm_training(self._loss_at_start)
            self._machine.end_step(expect_next=True)
        self._loss_at_start = accepted_loss

    def finish(self) -> None:
        """Drop the open batch: the points that were tried after the last iteration did not move the weights."""
        if self._machine.step is Step.HAS_LOSS:
            self._machine.drop_batch()
