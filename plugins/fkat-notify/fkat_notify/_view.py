"""This process's attempt at the job, as far as the run folder shows it."""

import itertools
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from fkat_core import Process, Run, RunFolder, summarize
from fkat_core.toolkit import run_command

# In seconds.
_PROBE_PATIENCE = 3.0
_WATCHER_PATIENCE = 5.0
_PROBE_AGAIN = 5.0
_PROBE_AGAIN_IF_FROZEN = 120.0


class View:
    """Reads the records of the attempt that this process belongs to.

    `first` and `last` are when the attempt's processes opened their records, and `ranks` are those in sight.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._root = run.folder
        self._probe_at = 0.0
        self.first = self.own().opened
        self.last = self.first
        self.ranks = {run.rank}
        self.is_alone = False
        """The folder cannot be written, so each rank has to decide for itself."""

    @property
    def ledger_folder(self) -> Path:
        return self._root / ".notify"

    @property
    def is_partial(self) -> bool:
        return len(self.ranks) < self._run.world_size

    def own(self) -> Process:
        return Process(self._run.process_folder)

    def avoid_frozen_mount(self) -> None:
        """Use this rank's local copy of the record while the run folder's mount is frozen, a common cause of hangs."""
        local = self._run.process_folder.parents[2]
        if local != self._run.folder and time.monotonic() >= self._probe_at:
            answers = _answers(self._run.folder)
            self._root = self._run.folder if answers else local
            pause = _PROBE_AGAIN if answers else _PROBE_AGAIN_IF_FROZEN
            self._probe_at = time.monotonic() + pause

    def refresh(self) -> RunFolder:
        """Read the run folder again, and return it as of this process's attempt.

        This reads every rank's record, so only the holder of the claim calls it.
        """
        folder = RunFolder(self._root)
        for number, attempt in enumerate(folder.attempts):
            peers = _peers(attempt, self._run.rank, self._run.process_folder.name)
            if peers:
                self._see(peers)
                # A launcher may have restarted the job already, and a summary is of the last attempt.
                folder.attempts = [*folder.attempts[:number], peers]
                folder.processes = list(itertools.chain.from_iterable(folder.attempts))
                folder.ranks = {process.rank: process for process in peers}
                folder.world_size = self._run.world_size
                break
        return folder

    def summary(self) -> dict[str, Any]:
        """The summary of this process's attempt, after a short wait for dead ranks' watchers to report.

        `summarize` would wait for the watchers too, but then read the newest attempt.
        """
        folder = self.refresh()
        deadline = time.monotonic() + _WATCHER_PATIENCE
        while _awaits_a_watcher(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
            folder = self.refresh()
        return summarize(folder)

    def _see(self, peers: list[Process]) -> None:
        self.first = min(process.opened for process in peers)
        self.last = max(process.opened for process in peers)
        self.ranks = {self._run.rank} if self.is_alone else {process.rank for process in peers}


def _awaits_a_watcher(folder: RunFolder) -> bool:
    return any(process.awaits_watcher for process in folder.ranks.values())


def _peers(attempt: list[Process], rank: int, name: str) -> list[Process]:
    """Each rank's record from the same run as the process `name`.

    A rank has several records in one attempt if its script makes several runs with one id.
    """
    records = defaultdict(list)
    for process in attempt:
        records[process.rank].append(process)
    for index, process in enumerate(records[rank]):
        if process.folder.name == name:
            return [own[index] for _, own in sorted(records.items()) if index < len(own)]
    return []


def _answers(folder: Path) -> bool:
    """Whether a file can be touched in the folder. A process tries, as a thread stuck in a mount can block the exit."""
    try:
        return run_command(["touch", folder / ".notify-probe"], _PROBE_PATIENCE).returncode == 0
    except subprocess.TimeoutExpired:
        return False
