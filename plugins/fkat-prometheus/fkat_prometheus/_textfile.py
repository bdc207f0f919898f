"""Replaces and deletes groups in one file, which the ranks and the runs of a node share."""

import contextlib
import fcntl
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from fkat_core.toolkit import write_atomically
from fkat_prometheus._exposition import from_text, to_text
from fkat_prometheus._series import GROUPING_LABELS, Group, Sample

_MAX_RUNS = 16
_MAX_AGE = 24 * 3600
_LOCK_PATIENCE = 10.0


def update(path: Path, groups: list[Group]) -> None:
    """Replace these groups in the file, and drop old runs from it. The groups must all be of one run."""
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= "fkat.prom"
    path.parent.mkdir(parents=True, exist_ok=True)
    replaced = {_key(group.labels) for group in groups}
    with _locked(path.parent):
        kept = [sample for sample in _read(path) if _key(sample.labels) not in replaced]
        runs = _recent_runs(kept, groups[0].labels["run"])
        kept = [sample for sample in kept if sample.labels["run"] in runs]
        new = [sample for group in groups for sample in group.samples]
        write_atomically(path, to_text(kept + new))


def _key(labels: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(map(labels.get, GROUPING_LABELS))


def _read(path: Path) -> list[Sample]:
    try:
        return from_text(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return []


def _recent_runs(samples: list[Sample], own: str) -> list[str]:
    newest = defaultdict(float, {own: float("inf")})
    for name, labels, value in samples:
        if name.endswith("_timestamp_seconds"):
            newest[labels["run"]] = max(newest[labels["run"]], value)
    recent = [run for run, when in newest.items() if when > time.time() - _MAX_AGE]
    return sorted(recent, key=newest.__getitem__)[-_MAX_RUNS:]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder. The file itself is replaced, and a lock file would belong to whichever user came first."""
    descriptor = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_PATIENCE
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps {folder} locked")
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # this filesystem has no locks, and a group that is lost in a race comes again
    return True
