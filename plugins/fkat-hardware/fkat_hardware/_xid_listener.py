"""Starts the process that waits for a GPU's Xids, and reads what it says: live, or from its log after a death."""

import contextlib
import fcntl
import io
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from fkat_core.toolkit import Helper, start_thread
from fkat_hardware import _xid_process

_LOG = "xids.txt"
_PATIENCE = 3.0  # seconds, as a call into the driver of a broken GPU may never return
_OURS = ("FKAT_", "_FKAT_")  # how the names of fkat's variables begin


class XidListener:
    """Runs the process that waits for one GPU's Xids, and calls `hear` with each on a thread of its own."""

    def __init__(self, process_folder: Path, index: int, hear: Callable[[int], None]) -> None:
        self._hear = hear
        self._has_caught_up = threading.Event()
        variables = os.environ.items()
        environment = {name: value for name, value in variables if not name.startswith(_OURS)}
        with open(process_folder / _LOG, "w") as log:
            _try_lock(log)  # the process inherits it, and so holds it for as long as it lives
            self._process = Helper(
                [sys.executable, "-P", _xid_process.__file__, str(index)],
                environment,
                descriptors={_xid_process.LOG_DESCRIPTOR: log.fileno()},
                has_pipes=True,
            )
        # A copy of the pipe without a buffer, whose lock would be in the way of closing it, and of a fork.
        self._lines = io.FileIO(os.dup(self._process.stdout.fileno()))
        self._thread = start_thread("xid", self._listen)

    def catch_up(self) -> None:
        """Returns once the Xids that came with an error have been heard."""
        self._has_caught_up.clear()
        with contextlib.suppress(OSError):
            if self._thread.is_alive():
                os.write(self._process.stdin.fileno(), b"\n")
                self._has_caught_up.wait(_PATIENCE)

    def stop(self) -> None:
        self._process.end()
        self._thread.join(1)

    def _listen(self) -> None:
        with self._lines:
            for line in self._lines:
                if line.strip():
                    self._hear(int(line.split()[1]))
                else:
                    self._has_caught_up.set()
        self._has_caught_up.set()


def logged_xids(process_folder: Path, is_dead: bool) -> dict[int, float]:
    """The time of each Xid code's last entry in the log. For a dead rank it waits briefly for the log to end."""
    deadline = time.monotonic() + _PATIENCE
    try:
        with open(process_folder / _LOG, errors="replace") as log:
            while is_dead and not _try_lock(log) and time.monotonic() < deadline:
                time.sleep(0.02)
            text = log.read()
    except FileNotFoundError:
        return {}
    entries = re.findall(r"^(\d+\.\d+) (\d+)\n", text, re.MULTILINE)
    return {int(code): float(when) for when, code in entries}


def _try_lock(log: IO[str]) -> bool:
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
