"""The first loss of each model's training that is NaN or infinite."""

from typing import Any, NamedTuple

from fkat_doctor._record.places import Line

KEY = "non_finite_losses"


class NonFinite(NamedTuple):
    """A loss that was NaN or infinite, with the last one before it that was not."""

    step: int
    value: str
    """The loss as Python prints it, since JSON has no such numbers."""
    last_finite: float | None
    line: Line | None
    cause: dict[str, Any] | None = None
    """The fields of the finding that another plugin has given in its place."""
