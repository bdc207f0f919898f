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
        version = read_format(self.path)
        if version is None:
            self._damaged.add(self.path / layout.RUN_FILE)
        self.format = version or layout.FORMAT
        folders = [
            folder
            for folder in self.path.glob(f"{layout.RANKS}/*/[!.]*")
            if folder.parent.name.isdecimal() and folder.is_dir()
        ]
        found = [Process(folder, self._damaged.add) for folder in folders]
        self.processes = sorted(found, key=lambda process: (process.opened, process.folder.name))
        """All the run's processes, oldest first."""
        self.world_size = self.processes[-1].world_size if self.processes else 0
        in_world = [process for process in self.processes if process.rank < self.world_size]
        newest = {process.rank: process for process in in_world}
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
    newest_by_rank: dict[int, Process] = {}
    ended = 0.0
    for process in processes:
        if not attempts:
            attempts.append([])
        elif _begins_attempt(process, newest_by_rank, ended):
            for earlier in attempts[-1]:
                earlier.is_superseded = True
            attempts.append([])
            newest_by_rank = {}
            ended = 0.0
        attempts[-1].append(process)
        newest_by_rank[process.rank] = process
        ended = max(ended, process.ended)
    return attempts


def _begins_attempt(process: Process, newest_by_rank: dict[int, Process], ended: float) -> bool:
    """Whether the process starts a new attempt.

    `newest_by_rank` has the current attempt's processes, and `ended` is the time at which the last of them ended.
    """
    predecessor = newest_by_rank.get(process.rank)
    if predecessor is None:  # it may have died before it had a record
        peer = next(iter(newest_by_rank.values()))
        return process.world_size != peer.world_size or process.started > ended + _CLOCK_SKEW
    if _is_same_process(process, predecessor):
        return predecessor.crash is not None
    return not _runs_beside(process, predecessor)


def _is_same_process(process: Process, other: Process) -> bool:
    return all(process.info.get(key) == other.info.get(key) for key in ("machine", "pid", "mark"))


def _runs_beside(process: Process, earlier: Process) -> bool:
    """Whether the two overlap, as the processes of a sweep do."""
    return process.world_size == 1 and (earlier.is_running or process.opened < earlier.last_seen)


def read_format(run_folder: Path) -> int | None:
    """The version of a run folder's format, or None if its run.json is damaged.

    Raises RunFolderError if it is no run folder, or its format is too new.
    """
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
