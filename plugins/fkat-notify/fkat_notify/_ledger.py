"""What has been told of the job, so that no rank, watcher or `fkat sync` tells it again."""

import contextlib
import json
import os
import time
from pathlib import Path

import attrs

from fkat_core.toolkit import write_atomically
from fkat_notify._options import Event

HEALTH = "health"
"""The subject of crashes, hangs and recoveries."""


@attrs.frozen
class Occurrence:
    """An `event` as one rank saw it. Only those of the same `subject` bear on each other."""

    event: Event
    subject: str
    time: float

    def is_news_after(self, last: "Entry | None") -> bool:
        if last is None:
            return self.event not in ("recovered", "withdrawn")
        if self.subject != HEALTH:
            return {last.event, self.event} == {"finding", "withdrawn"}
        if last.event == "recovered":
            return self.event != "recovered" and self.time > last.time
        if self.event == "recovered":
            return self.time > last.time
        return (last.event, self.event) == ("hang", "crash")


@attrs.frozen
class Entry(Occurrence):
    """An occurrence that has been dealt with, for the processes that opened their records from `first` to `last`."""

    first: float = attrs.field(converter=float)
    last: float = attrs.field(converter=float)
    rank: int | None = None
    is_ours: bool = True
    """Whether sending it was up to the ranks in this run folder, and not to another node."""
    needs_relay: bool = False
    """Whether a watcher sent it. A watcher cannot let the other nodes know, so a live rank does that."""
    name: str = attrs.field(factory=lambda: f"told-{time.time_ns()}-{os.getpid()}.json")


class Ledger:
    """The occurrences that have been dealt with. Each is a file, so that the folders of several nodes merge."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def read(self, folder: Path) -> None:
        for path in folder.glob("told-*.json"):
            if path.name not in self._entries:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    self._entries[path.name] = Entry(**json.loads(path.read_bytes()))

    def add(self, folder: Path, entry: Entry) -> None:
        if self._entries.setdefault(entry.name, entry) is entry:
            with contextlib.suppress(OSError):  # a full disk must not make us send it again
                write_atomically(folder / entry.name, json.dumps(attrs.asdict(entry)).encode())

    def latest(self, subject: str, first: float, last: float) -> Entry | None:
        """The newest entry on this subject, in the attempt whose processes opened their records between these times."""
        entries = [
            entry
            for entry in self._entries.values()
            if entry.subject == subject and entry.first <= last and first <= entry.last
        ]
        return max(entries, key=lambda entry: entry.name, default=None)
