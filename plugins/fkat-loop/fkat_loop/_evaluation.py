"""Records what a loop computes or logs beside its training loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fkat_loop._losses.validation import Data, ValidationLosses
from fkat_loop._probes import probes

if TYPE_CHECKING:
    from fkat_core import Run

_MOST_NAMES = 10_000


class Evaluation:
    """Collects the losses of a validation and the values that the job logs, and reports them to the run."""

    def __init__(self) -> None:
        self._losses = ValidationLosses()
        self._data = Data()
        self._logged_names: set[str] = set()

    @property
    def has_losses(self) -> bool:
        return bool(self._losses.tallies)

    def expect_losses(self, data: Data) -> None:
        """From now on, loss functions are taken to be called on this data."""
        self._data = data
        probes.wants_losses = True

    def add_loss(self, call: Any, result: Any) -> None:
        function, args = call
        self._losses.add(self._data, function, args, result)

    def gradients_are_taken(self) -> None:
        """Drop the losses that have a graph. A backward pass begins, so they served training or adversarial inputs."""
        self._losses.drop_those_with_gradients()

    def forget_losses(self) -> None:
        """Drop the losses so far, which were training's after all."""
        probes.wants_losses = False
        self._losses.tallies.clear()

    def start_again(self) -> None:
        """Forget the losses and the names that they have taken, as the next run counts its steps anew."""
        self.forget_losses()
        self._losses = ValidationLosses()

    def report_losses(self, run: Run, training_operation: str) -> None:
        """Log a validation's mean losses, except under names that the job logs itself."""
        if self.has_losses and run.driver.stage == "validation":
            means = self._losses.take(run.step, training_operation)
            free_names = means.keys() - self._logged_names
            run.driver.framework_logged({name: means[name] for name in free_names})
        self.forget_losses()

    def report_logged(self, run: Run, values: dict[str, Any]) -> None:
        if len(self._logged_names) < _MOST_NAMES:
            self._logged_names.update(values)
        run.driver.framework_logged(values)
