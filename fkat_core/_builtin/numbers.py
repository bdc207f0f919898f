"""Reads the loss and the other values that a bridge passes on, as numbers."""

from collections.abc import Callable
from typing import Any

from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library


class Numbers:
    """Turns values into floats. A tensor on a device is copied in the background, and goes to `receiver` later."""

    def __init__(self, receiver: Callable[[int, str, float], None]) -> None:
        self._receiver = receiver
        self._scalars: Any = None

    @property
    def are_on_their_way(self) -> bool:
        return self._scalars is not None and bool(self._scalars.are_on_their_way)

    def read(self, value: Any, step: int, name: str) -> float | None:
        """Return the value as a float. None if it is no number, or will go to `receiver` with this step and name."""
        if type(value) is float:
            return value
        try:
            if not hasattr(type(value), "is_cpu"):
                return float(value)
            if self._scalars is None:
                library = torch_library("scalars")
                if library is None:
                    return float(value.item()) if value.is_cpu else None
                self._scalars = library.Scalars(self._receiver)
            number: float | None = self._scalars.read(value, step, name)
        except Exception as error:
            reraise_if_from_handler(error)
            return None
        return number

    def collect(self) -> None:
        """Give `receiver` the values whose copies from the device have arrived."""
        if self._scalars is not None:
            self._scalars.collect()
