"""Requests from the `fkat` command to a live run: small files in its folder, which one rank per node takes."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fkat_core._store import layout
from fkat_core._system import files

MAX_REQUEST_BYTES = 10_000
MAX_PER_POLL = 8
MAX_CLOCK_SKEW = 5  # a request older than the process was meant for an earlier attempt


def send(run_folder: Path, request: dict[str, Any]) -> Path:
    """Leave a request for a live run. Returns its file, which is gone once a rank has taken it."""
    folder = run_folder / layout.REQUESTS
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{time.time_ns()}-{os.getpid()}.request"
    files.write_atomically(path, layout.encode(request))
    return path


def answer_to(request: Path) -> Path:
    return request.with_suffix(".answer")


def take(run_folder: Path, not_before: float) -> Iterator[tuple[dict[str, Any], Path]]:
    """Remove some waiting requests, and yield each with the file for its answer.

    Another user's requests are dropped, and so are those that were sent well before `not_before`.
    """
    folder = run_folder / layout.REQUESTS
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".request"))
    except OSError:
        return
    for name in names[:MAX_PER_POLL]:
        with contextlib.suppress(OSError, ValueError):
            path = folder / name
            data, status = _read(path)
            path.unlink()  # of several nodes that share the folder, one succeeds
            is_ours = status.st_uid == os.geteuid()
            is_recent = status.st_mtime > not_before - MAX_CLOCK_SKEW
            if is_ours and is_recent:
                yield layout.decode(data), answer_to(path)


def _read(path: Path) -> tuple[bytes, os.stat_result]:
    """A file's first bytes and its status. It follows no link, waits for no pipe, and reads only a plain file."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with open(descriptor, "rb") as file:
        status = os.fstat(file.fileno())
        data = file.read(MAX_REQUEST_BYTES) if stat.S_ISREG(status.st_mode) else b""
    return data, status


def answer(path: Path, reply: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        files.write_atomically(path, layout.encode(reply))
