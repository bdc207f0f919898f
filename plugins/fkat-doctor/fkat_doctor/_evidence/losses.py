"""The first loss that is NaN or infinite."""

import time
from typing import NamedTuple

from fkat_core import Frame, Run, user_frame


class NonFinite(NamedTuple):
    step: int
    value: float
    time: float
    line: Frame | None
    last_finite: float | None


class Losses:
    def __init__(self, run: Run) -> None:
        self.first_non_finite: NonFinite | None = None
        self._run = run

    def a_rank_was_non_finite_at(self, step: int) -> bool:
        """Whether that step's loss was some rank's first that is not finite."""
        return self._run.world_size > 1 and self._run.shared(_key(step)) is not None

    def note(self, step: int, value: float, last_finite: float | None) -> None:
        if self.first_non_finite is None:
            self.first_non_finite = NonFinite(step, value, time.time(), self._origin(), last_finite)
            if self._run.world_size > 1:
                self._run.share(_key(step), self._run.rank)

    def _origin(self) -> Frame | None:
        """Where the loss comes from: a module's `training_step`, if there is one.

        The line that is running now, such as `optimizer.step()`, only ended the batch.
        """
        if code := getattr(getattr(type(self._run.bridge.model), "training_step", None), "__code__", None):
            last = max(line or 0 for _, _, line in code.co_lines())
            return user_frame([Frame(code.co_filename, last, code.co_name)])
        return None


def _key(step: int) -> str:
    return f"doctor/non-finite/{step}"
