"""Starts the run, and gives it up to any other bridge."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from fkat_loop._losses.training import TrainingLosses
from fkat_loop._optimizers import Optimizers
from fkat_loop._probes import probes
from fkat_loop._states import CONTROL_AFTER, Control, ControlEvent
from fkat_loop._threads import TrainingThread

# The core is imported at first need, which launchers and DataLoader workers never have.
if TYPE_CHECKING:
    from fkat_core import Driver, Run
    from fkat_loop._bridge import LoopBridge


class RunControl:
    """Decides whether this bridge drives the run. `bridge`, `run` and `driver` exist once `claim` has succeeded."""

    bridge: LoopBridge
    run: Run
    driver: Driver

    def __init__(
        self,
        thread: TrainingThread,
        optimizers: Optimizers,
        losses: TrainingLosses,
    ) -> None:
        self.state = Control.WAITING
        self._thread = thread
        self._optimizers = optimizers
        self._losses = losses
        # While another bridge drives, this spares each event a search for the run.
        self._yielded_driver: Driver | None = None

    def claim(self, is_certain: bool) -> bool:
        """Start or join the run unless another bridge drives it, and return whether this one now does.

        `is_certain` means that a backward pass or an update has come. Without it, the process must have an optimizer,
        and must not have given the run up.
        """
        if self._yielded_driver and self._yielded_driver.bridge:
            return False
        is_likely = self._optimizers.any_seen and self.state is Control.WAITING
        if not (is_certain or is_likely) or torch.utils.data.get_worker_info():
            return False
        import fkat_core
        from fkat_loop._bridge import LoopBridge

        run = fkat_core.current_run()
        if run and run.driver.bridge:
            self._yielded_driver = run.driver
            self.give_up()
            return False
        self.bridge = LoopBridge(
            optimizers=self._optimizers.live,
            settle=probes.announce_end,
            has_left_its_loop=self._thread.has_left_its_loops,
        )
        self.bridge.step_losses = self._losses.of_step
        self.attach()
        return True

    def attach(self) -> None:
        import fkat_core

        self._move(ControlEvent.DETACH)  # attaching again announces an end, which is not the run's
        self._thread.muted = True
        self.run = fkat_core.script_run(self.bridge)
        self.driver = self.run.driver
        self._thread.muted = False
        self._yielded_driver = None
        self._move(ControlEvent.ATTACH)
        self._thread.extent.on_new_loop = self._tell_of_loops
        self._tell_of_loops()

    def detach(self) -> None:
        if self.state is Control.DRIVING and self.driver.bridge is self.bridge:
            self._move(ControlEvent.DETACH)
            self.driver.detach()

    def give_up(self) -> None:
        self._move(ControlEvent.YIELD)

    def _tell_of_loops(self) -> None:
        self.run.note_loop_lines(self._thread.extent.lines())

    def _move(self, event: ControlEvent) -> None:
        self.state = CONTROL_AFTER[event][self.state]
