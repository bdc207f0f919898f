"""What the model's first layer is given, which is after any scaling that the model does itself."""

import math
from collections.abc import Callable
from typing import Any

from fkat_audit._study.figures import ELEMENTS, grid, values_of
from fkat_audit._study_facts import Values
from fkat_core import Budget
from fkat_torch.copies import Copies, Samples
from fkat_torch.tensors import PLAIN, bounded, local, unobserved

_MOST_BATCHES = 12


def read_input(given: Any, copies: Copies, then: Callable[[Samples, int], None]) -> None:
    """Sample a layer's input, and have `then` called with the sample and its number of columns.

    `then` is not called for tokens, or for an input that cannot be read.
    """
    with unobserved():
        tensor = local(given) if type(given) in PLAIN and not given.is_sparse else None
        if tensor is None or not tensor.is_floating_point() or tensor.dim() < 2:
            return
        if tensor.is_cpu:  # it may be mapped from a file
            tensor = bounded(tensor, Budget.bytes)
        part = tensor[grid(tensor.shape)]
        columns = math.prod(part.shape[1:])
        copies.read([part.flatten()], lambda samples: then(samples, columns), ELEMENTS)


class TrainingInputs:
    """Figures of what the first layer was given in the first training batches."""

    def __init__(self, copies: Copies) -> None:
        self.batches: list[Values] = []
        self._copies = copies
        self._rows: set[bytes] = set()

    @property
    def are_all_the_same(self) -> bool:
        return len(self._rows) == 1

    def read(self, given: Any) -> None:
        if len(self.batches) < _MOST_BATCHES:
            read_input(given, self._copies, self._see)

    def _see(self, samples: Samples, columns: int) -> None:
        sample = samples[0]
        values = values_of(sample or ())
        if sample and values:
            self.batches = [*self.batches, values]
            if len(self._rows) < 2:
                for start in range(0, len(sample), columns):
                    self._rows.add(sample[start : start + columns].tobytes())
