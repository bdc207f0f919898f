"""Records what a loop computes or logs beside its training loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fkat_loop._losses.validation import Data, ValidationLosses
from fkat_loop._probes import probes

if TYPE_CHECKING:
    from fkat_core import Run

_MOST_NAMES = 10_000


class Evaluation:
    def __init__(self) -> None:
        self._losses = ValidationLosses()
        self._data = Data()
        self._logged_names: set[str] = set()

    @property
    def has_losses(self) -> bool:
        return bool(self._losses.tallies)

    def expect_losses(self, data: Data) -> None:
        """From now on, loss functions are called on this."""
        self._data = data
        probes.wants_losses = True

    def add_loss(self, call: Any, result: Any) -> None:
        function, args = call
        self._losses.add(self._data, function, args, result)

    def gradients_are_taken(self) -> None:
        """So a loss that has a graph was for training, or for finding adversarial inputs."""
        self._losses.drop_those_with_gradients()

    def forget_losses(self) -> None:
        """They were training's after all."""
        probes.wants_losses = False
        self._losses.tallies.clear()

    def report_losses(self, run: Run, training_operation: str) -> None:
        """A name that the job logs itself is its own."""
        if self.has_losses and run.driver.stage == "validation":
            means = self._losses.take(run.step, training_operation)
            run.driver.framework_logged({name: means[name] for name in means.keys() - self._logged_names})
        self.forget_losses()

    def report_logged(self, run: Run, values: dict[str, Any]) -> None:
        if len(self._logged_names) < _MOST_NAMES:
            self._logged_names.update(values)
        run.driver.framework_logged(values)
