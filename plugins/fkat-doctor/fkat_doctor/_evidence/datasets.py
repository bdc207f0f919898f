"""Counts the datasets that have had DataLoader workers, as persistent workers do not suit a new one each epoch.

Such workers would keep the first dataset.
"""

import contextlib
import sys
from typing import Any

from fkat_core.toolkit import wrap
from fkat_torch.objects import ByIdentity, attributes


class Datasets:
    """Keeps the `count` of different datasets that have had workers, until it is closed."""

    def __init__(self) -> None:
        self.count = 0
        self._seen: ByIdentity[bool] = ByIdentity()
        self._undo = contextlib.ExitStack()
        loading = sys.modules.get("torch.utils.data.dataloader")
        if loading is not None:
            iterator = loading._MultiProcessingDataLoaderIter
            self._undo = wrap(iterator, "__init__", self._workers_start)

    def close(self) -> None:
        self._undo.close()

    def _workers_start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        dataset = attributes(args[-1]).get("dataset") if args else None
        if not self._seen.get(dataset):
            # A list takes no weak reference. It may have been seen before, so it is not counted.
            with contextlib.suppress(TypeError):
                self._seen.set(dataset, True)
                self.count += 1
