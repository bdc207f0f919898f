"""Whether weights are still as torch initialised them. Nobody fine-tunes on top of those."""

import math
from typing import Any, NamedTuple

from torch import nn

from fkat_torch.copies import Sample
from fkat_torch.objects import is_a
from fkat_torch.tensors import field

DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ROUNDING = 1.01
_TAIL_OF_A_NORMAL = 1.5


class Initialisation(NamedTuple):
    """The largest magnitude in a sample of a new matrix lies between `low` and `high`."""

    low: float = 0.0
    high: float = math.inf

    def fits(self, sample: "Sample | None", version: int) -> bool:
        """Whether a matrix with this sample and version looks newly initialised.

        The constructor writes once and a copy never. A write through `.data` shows only in the values.
        """
        if not sample or version > 1:
            return False
        return self.low < max(map(abs, sample)) <= self.high


def initialisation_of(module: Any, tensor: Any) -> Initialisation | None:
    """What torch's initialisation of this weight looks like. None for a bias or a scale, which tell nothing."""
    shape = field(tensor, "shape")
    if len(shape) < 2:
        return None
    if is_a(module, DENSE):
        fan_in = math.prod(shape[1:]) or 1
        return Initialisation(high=_ROUNDING / math.sqrt(fan_in))
    if is_a(module, nn.Embedding):
        return Initialisation(low=_TAIL_OF_A_NORMAL)
    return Initialisation()
