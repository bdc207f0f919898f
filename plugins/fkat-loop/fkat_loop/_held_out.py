"""Recognises a validation that has no DataLoader and no loss function, such as one that computes only an accuracy.

Such a validation gives the model the same tensor each time, while a rollout has new observations.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fkat_torch.module_calls import ModuleCalls

_MOST_LOOKS = 3  # the evaluations that are watched, for each place in the script that calls `eval()`


class _Input(NamedTuple):
    """Identifies a tensor's contents without keeping them alive."""

    storage: StorageWeakRef
    offset: int
    version: int


class HeldOutData:
    """Compares the model's first input in an evaluation with that of the last one from the same call of `eval()`."""

    def __init__(self) -> None:
        self._calls = ModuleCalls(self._note_first_input)
        self._first_inputs: dict[int, list[_Input | None]] = defaultdict(list)
        self._of_this_site: list[_Input | None] = []

    def evaluation_begins(self, site: int) -> None:
        earlier = self._first_inputs[site]
        if len(earlier) < _MOST_LOOKS:
            earlier.append(None)
            self._of_this_site = earlier
            self._calls.start()

    def evaluation_ends(self) -> bool:
        """Return whether this evaluation's first input was the same as that of the last one from the same site."""
        self._calls.stop()
        latest = self._of_this_site[-2:]
        self._of_this_site = []
        return len(latest) == 2 and None not in latest and latest[0] == latest[1]

    def _note_first_input(self, module: Any, args: tuple[Any, ...]) -> None:
        tensor = next((value for value in args if type(value) is torch.Tensor), None)
        if tensor is None:
            return
        self._calls.stop()
        with torch._C.DisableTorchFunction():
            if torch._C._has_storage(tensor) and not tensor.is_inference():
                storage = StorageWeakRef(tensor.untyped_storage())
                offset = int(tensor.storage_offset())
                self._of_this_site[-1] = _Input(storage, offset, tensor._version)
