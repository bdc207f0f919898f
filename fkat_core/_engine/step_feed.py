"""Reading the steps that have been completed, off the training thread."""

from collections import Counter

from fkat_core._engine.driver import Driver
from fkat_core._engine.progress import RING
from fkat_core._events import Step
from fkat_core._store import steps


class StepFeed:
    """The steps completed since it was last read, for use on any one thread."""

    def __init__(self, driver: Driver) -> None:
        self._progress = driver._progress  # noqa: SLF001
        self._read = 0
        self._outside_steps: Counter[str] = Counter()

    def read(self, limit: int = RING) -> list[Step]:
        """Return the new steps of all stages, oldest first. If there are more than `limit`, the oldest are dropped."""
        records, self._read = self._progress.records(self._read, limit)
        return [steps.to_step(record) for record in records]

    def table(self) -> steps.StepTable:
        """Like `read`, but return the steps as columns, which costs far less when there are many."""
        records, self._read = self._progress.records(self._read)
        return steps.StepTable(b"".join(records))

    def time_outside_steps(self) -> dict[str, float]:
        """Return the seconds spent between epochs and stages since the last call, keyed like `StepTable.time_spent`."""
        before = self._outside_steps
        self._outside_steps = self._progress.outside_steps
        return dict(self._outside_steps - before)
