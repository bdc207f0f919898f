"""Reads the size of each module's gradients when they surge, since they may be gone by the time the loss is known."""

from collections.abc import Mapping
from typing import Any

from fkat_numerics._tensors import Magnitudes, gradient_of

_SURGE = 3


class Surges:
    """Holds the sizes of the current batch's gradients, and the threshold above which they are read."""

    def __init__(self) -> None:
        self.sizes: Magnitudes | None = None
        """None if they were not read in this batch."""
        self.threshold = 0.0
        """The gradients have surged if that of the first bias or norm, which stands for all, is larger than this."""

    def look(self, size: float, parameters: Mapping[str, Any]) -> None:
        """Read the sizes. It is called at a surge, and now and then to learn what is usual."""
        gradients = ((name, gradient_of(parameter)) for name, parameter in parameters.items())
        self.sizes = Magnitudes(gradients)
        self.threshold = _SURGE * size
