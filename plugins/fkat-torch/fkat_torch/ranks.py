"""Posting a value on each rank for rank 0 to compare. It goes through the store, so no collective can be held up."""

import sys
import time
from collections.abc import Callable
from typing import Any

from fkat_core import Run

_POLL_INTERVAL = 0.02


def has_peers(run: Run) -> bool:
    """Whether other ranks take part in this stage, and can be reached."""
    return _is_joined() and run.world_size > 1 and not run.bridge.single_process


class Posts:
    """Each rank's latest JSON value under one key. It uses the network, so call it from a timer or at a stage's end."""

    def __init__(self, run: Run, key: str) -> None:
        self._run = run
        self._key = key
        self._round = 0
        # These are kept here, as the job may destroy the store before the run ends.
        self._latest: dict[int, Any] = {}

    def begin_round(self) -> None:
        """Start a new round, in which earlier posts do not count. Every rank must call this equally often."""
        self._round += 1
        self._latest = {}

    def post(self, value: object) -> None:
        """Post a value in place of this rank's last."""
        self._run.post(self._key, {"round": self._round, "value": value})

    def collect(self) -> dict[int, Any]:
        """On rank 0: the values of this round, by rank."""
        for rank, post in self._run.collect(self._key).items():
            if post["round"] == self._round:
                self._latest[rank] = post["value"]
        return dict(self._latest)

    def collect_when(self, is_ready: Callable[[Any], bool], patience: float) -> dict[int, Any]:
        """As `collect`, once every rank's value is ready, or after so many seconds, or when no more can come."""
        deadline = time.monotonic() + patience
        while True:
            values = self.collect()
            ready = [value for value in values.values() if is_ready(value)]
            are_all_ready = len(ready) == self._run.world_size
            if are_all_ready or time.monotonic() >= deadline or not _is_joined():
                return values
            time.sleep(_POLL_INTERVAL)


def _is_joined() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()
