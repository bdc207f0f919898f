"""How far each file of the spool has been delivered."""

import contextlib
import json
import os
import time
from collections import deque
from pathlib import Path

Offsets = dict[str, int]  # by the file's name


class Ledger:
    """W&B holds entries in memory for a while, so what we have handed over is not at once safe from a kill.

    Only the safe offsets are saved. A process that takes over from a dead one goes on from those.
    """

    def __init__(self, path: Path) -> None:
        self.handed_over: Offsets = {}
        self.safe: Offsets = {}
        self._path = path
        self._maturing: deque[tuple[float, Offsets]] = deque()  # what each round added, and when
        self._noted: Offsets = {}

    def load(self) -> None:
        """Another process may have delivered since we last did."""
        with contextlib.suppress(OSError, ValueError):
            self.safe = _furthest(self.safe, json.loads(self._path.read_bytes()))
        self.handed_over = _furthest(self.handed_over, self.safe)
        self._noted = dict(self.handed_over)

    def save(self, safe_after: float) -> None:
        """Ends a round. What was handed over at least `safe_after` seconds ago now counts as safe."""
        now = time.monotonic()
        self._maturing.append((now, dict(self.handed_over.items() - self._noted.items())))
        before = self.safe
        while self._maturing and self._maturing[0][0] <= now - safe_after:
            self.safe = _furthest(self.safe, self._maturing.popleft()[1])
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
