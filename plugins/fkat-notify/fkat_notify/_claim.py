"""The right to send for the job, which one process holds at a time.

It is a lease, and no lock: a holder that is killed, suspended or starved of the GIL loses it to the next.
"""

import contextlib
import itertools
import threading
import time
from pathlib import Path

from fkat_core.toolkit import start_thread

_BEAT = 0.5  # seconds between the holder's signs of life
_STALE = 5.0  # and without one, after which the claim is abandoned
_FREE = b"free"


class Claim:
    """Takes and releases the lease, which is the newest of some numbered files. Its holder keeps rewriting it."""

    def __init__(self) -> None:
        self._held: Path | None = None
        self._seen: tuple[Path, bytes] | None = None
        self._seen_since = 0.0
        self._released = threading.Event()
        self._keeper: threading.Thread | None = None

    def take(self, folder: Path) -> bool:
        """Try to take the lease. False while another process holds it. Raises OSError if the folder is not writable."""
        folder.mkdir(exist_ok=True)
        last = max(folder.glob("claim-*"), default=None)
        if last and not self._is_abandoned(last):
            return False
        # Files are never removed, so of several who find one abandoned, exactly one makes the next.
        path = _after(last) if last else folder / "claim-000001"
        try:
            with path.open("xb") as file:
                file.write(b"0")
        except FileExistsError:
            return False
        self._held = path
        self._released = threading.Event()
        with contextlib.suppress(RuntimeError):  # early releases of Python 3.12 start no thread at exit
            self._keeper = start_thread("notify-claim", _keep, path, self._released)
        return True

    @property
    def is_lost(self) -> bool:
        return self._held is not None and _after(self._held).exists()

    def release(self) -> None:
        if self._keeper:
            self._released.set()
            self._keeper.join(_STALE)
        self._held = None
        self._keeper = None

    def _is_abandoned(self, path: Path) -> bool:
        """Whether the claim is released, or has long been unchanged by our own clock, as the holder's may differ."""
        beat = path.read_bytes()
        if self._seen != (path, beat):
            self._seen = (path, beat)
            self._seen_since = time.monotonic()
        return beat == _FREE or time.monotonic() - self._seen_since > _STALE


def _after(path: Path) -> Path:
    number = int(path.name.removeprefix("claim-"))
    return path.with_name(f"claim-{number + 1:06}")


def _keep(path: Path, released: threading.Event) -> None:
    for beat in itertools.count(1):
        is_over = released.wait(_BEAT)
        with contextlib.suppress(OSError):
            path.write_bytes(_FREE if is_over else b"%d" % beat)
        if is_over:
            return
