"""Reads a run folder: its processes, and the attempts that they belong to."""

import functools
import os
from pathlib import Path

from fkat_core._store import layout
from fkat_core._store.process import Process

_CLOCK_SKEW = 0.5


class RunFolderError(Exception):
    """The path is no run folder that this version can read."""


class RunFolder:
    """The run at `path` as it stands, with its `format` and `world_size`. Open it again to see what is new."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._damaged: set[Path] = set()
        if (version := read_format(self.path)) is None:
            self._damaged.add(self.path / layout.RUN_FILE)
        self.format = version or layout.FORMAT
        folders = [
            folder
            for folder in self.path.glob(f"{layout.RANKS}/*/[!.]*")
            if folder.parent.name.isdecimal() and folder.is_dir()
        ]
        found = [Process(folder, self._damaged.add) for folder in folders]
        self.processes = sorted(found, key=lambda process: (process.opened, process.folder.name))
        """All of them, oldest first."""
        self.world_size = self.processes[-1].world_size if self.processes else 0
        newest = {process.rank: process for process in self.processes if process.rank < self.world_size}
        self.ranks = dict(sorted(newest.items()))
        """Each rank's newest process. Ranks whose node's folder has not been merged in are missing."""

    @functools.cached_property
    def attempts(self) -> list[list[Process]]:
        """The processes that were started together, oldest first. A requeue or an elastic restart adds a list."""
        return _attempts(self.processes)

    @property
    def damaged(self) -> list[str]:
        """The files in which something unreadable has been met so far."""
        return sorted(path.relative_to(self.path).as_posix() for path in self._damaged)


def _attempts(processes: list[Process]) -> list[list[Process]]:
    attempts: list[list[Process]] = []
    seats: dict[int, Process] = {}
    ended = 0.0
    for process in processes:
        if not attempts or _begins_attempt(process, seats, ended):
            for earlier in attempts[-1] if attempts else ():
                earlier.is_superseded = True
            attempts.append([])
            seats, ended = {}, 0.0
        attempts[-1].append(process)
        seats[process.rank] = process
        ended = max(ended, process.ended)
    return attempts


def _begins_attempt(process: Process, seats: dict[int, Process], ended: float) -> bool:
    """`seats` has the current attempt's newest process of each rank, of which the last had `ended` by then."""
    if (before := seats.get(process.rank)) is None:  # its predecessor may have died before it had a record
        other = next(iter(seats.values()))
        return process.world_size != other.world_size or process.started > ended + _CLOCK_SKEW
    is_same_process = all(process.info.get(key) == before.info.get(key) for key in ("machine", "pid", "mark"))
    is_beside_it = process.world_size == 1 and (before.is_running or process.opened < before.last_seen)  # a sweep
    return before.crash is not None if is_same_process else not is_beside_it


def read_format(run_folder: Path) -> int | None:
    """None if the run's own file is damaged."""
    try:
        version = int(layout.decode((run_folder / layout.RUN_FILE).read_bytes())["format"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        if (run_folder / layout.RANKS).is_dir():
            return None
        problem = "is not a run folder" if run_folder.exists() else "does not exist"
        raise RunFolderError(f"{run_folder} {problem}.") from None
    if version > layout.FORMAT:
        raise RunFolderError(
            f"{run_folder} has format {version}, and this fkat reads up to format {layout.FORMAT}. Upgrade fkat-core."
        )
    return version
