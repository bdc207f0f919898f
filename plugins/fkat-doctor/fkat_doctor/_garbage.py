"""Times garbage collections, which stop every thread whichever one runs them."""

import gc
import time
from collections import deque

_NOTABLE = 0.005


class GarbageTimer:
    def __init__(self) -> None:
        self._began = time.time()
        self._collections: deque[tuple[float, float]] = deque(maxlen=256)
        gc.callbacks.append(self._on_collection)

    def between(self, start: float, end: float) -> list[float]:
        """The seconds of each collection."""
        return [ended - began for began, ended in list(self._collections) if start <= began <= end]

    def close(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: object) -> None:
        now = time.time()
        if phase == "start":
            self._began = now
        elif now - self._began > _NOTABLE:
            self._collections.append((self._began, now))
