"""What the module has passed to `self.log`."""

from typing import Any

from fkat_core import Driver


class Logged:
    """Passes logged values on to the driver.

    It reads what Lightning has computed anyway. `trainer.callback_metrics` would compute more, and may wait.
    """

    def __init__(self, trainer: Any) -> None:
        self._connector = getattr(trainer, "_logger_connector", None)
        self._seen = dict(self.latest)  # those of an earlier stage, or of the sanity check

    @property
    def latest(self) -> dict[str, Any]:
        return getattr(self._connector, "_callback_metrics", {})

    def pass_on(self, driver: Driver, is_routine: bool = False) -> None:
        """Give the driver the values that have been logged since the last call."""
        before = self._seen
        self._seen = dict(self.latest)
        fresh = {name: value for name, value in self._seen.items() if before.get(name) is not value}
        if fresh:
            driver.framework_logged(fresh, is_routine)
