"""How far each file of the spool has been delivered."""

import contextlib
import json
import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

Offsets = dict[str, int]  # by the file's name


class _Round(NamedTuple):
    """When a round of delivery ended, and how far it got in the files that it read."""

    ended: float
    offsets: Offsets


class Ledger:
    """Keeps two offsets for each file: how much has been handed over to W&B, and how much is safe.

    W&B holds entries in memory for a while, so what we have handed over is not at once safe from a kill.
    Only the safe offsets are saved. A process that takes over from a dead one goes on from those.
    """

    def __init__(self, path: Path) -> None:
        self.handed_over: Offsets = {}
        self.safe: Offsets = {}
        self._path = path
        self._unsafe_rounds: deque[_Round] = deque()
        self._before_round: Offsets = {}

    def load(self) -> None:
        """Begin a round by merging in the saved offsets, as another process may have delivered since we last did."""
        with contextlib.suppress(OSError, ValueError):
            self.safe = _furthest(self.safe, json.loads(self._path.read_bytes()))
        self.handed_over = _furthest(self.handed_over, self.safe)
        self._before_round = dict(self.handed_over)

    def save(self, safe_after: float) -> None:
        """Ends a round. What was handed over at least `safe_after` seconds ago now counts as safe."""
        now = time.monotonic()
        advanced = dict(self.handed_over.items() - self._before_round.items())
        self._unsafe_rounds.append(_Round(now, advanced))
        before = self.safe
        while self._unsafe_rounds and self._unsafe_rounds[0].ended <= now - safe_after:
            self.safe = _furthest(self.safe, self._unsafe_rounds.popleft().offsets)
        if self.safe != before:
            self._write()

    def forget(self, name: str) -> None:
        del self.safe[name]
        del self.handed_over[name]
        self._write()

    def _write(self) -> None:
        scratch = self._path.with_suffix(f".{os.getpid()}")
        scratch.write_text(json.dumps(self.safe))
        scratch.replace(self._path)


def _furthest(first: Offsets, second: Offsets) -> Offsets:
    return first | {name: max(offset, first.get(name, 0)) for name, offset in second.items()}
