"""Brings the mirror up to date with one process's files, and sends as little as it can."""

import contextlib
import json
import posixpath
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core import Run
from fkat_fsspec import _pieces
from fkat_fsspec._destination import Destination

_RUN = "run.json"
_PROCESS = "process.json"
_STATE = "state.json"
_JOURNAL = "events.jsonl"
_STACKS = "stacks.txt"
_COMPARED_BYTES = 80_000
_MOST_RESENT_PER_NEW_BYTE = 8
_ROUTINE_EVENTS = {"tags", "artifact", "finding", "shared", "warning"}


class _Version(NamedTuple):
    """What tells that a local file has changed."""

    size: int
    modified_ns: int
    inode: int


class Copier:
    """Sends what has changed in one process's record.

    It remembers what it sent, and lists the mirror only when in doubt: after a failure, or when acting for another
    process.
    """

    def __init__(self, destination: Destination, run: Run, interval: float) -> None:
        self._destination = destination
        self._run = run
        self._interval = interval
        self._can_append = destination.can_append()
        self._own_folder = f"{run.id}/ranks/{run.rank}/{run.process_folder.name}"
        self._sizes: dict[str, int] = {}  # by name in the mirror, as we left them
        self._versions: dict[str, _Version] = {}  # of the local files, when they were sent
        self._state_sent: str | None = None
        self._journal_sent_at = 0.0
        self._is_in_doubt = run.reopened
        self._listings: dict[str, dict[str, int] | None] = {}

    def copy(self) -> None:
        self._listings.clear()
        try:
            self._copy()
        except BaseException:
            # Whatever took the destination away may have taken what we had sent, too.
            self._is_in_doubt = True
            raise
        self._is_in_doubt = None in self._listings.values()

    def _copy(self) -> None:
        """Send each file that has changed.

        The journal names the artifacts and the state points into the metrics, so both are read first and sent last. The
        paths are not those of `run.files()`, which may lag behind on a network filesystem.
        """
        run = self._run
        folder = run.process_folder
        journal_size = (folder / _JOURNAL).stat().st_size
        state_file = folder / _STATE
        state = state_file.read_text(errors="replace") if state_file.exists() else None
        if self._is_in_doubt or f"{run.id}/{_RUN}" not in self._versions:
            self._send_file(f"{run.id}/{_RUN}", run.folder / _RUN)
        self._send_file(f"{self._own_folder}/{_PROCESS}", folder / _PROCESS)
        unsent = self._artifacts_since_last_copy() if run.reopened else set()
        for artifact in run.artifacts:
            may_differ = not run.reopened or artifact.key in unsent
            self._send_file(f"{run.id}/artifacts/{artifact.key}", artifact.path, may_differ)
        for path in sorted(folder.glob("[!.]*")):
            if _pieces.is_segment(path.name):
                self._send_segment(path)
            elif path.name not in (_PROCESS, _STATE, _JOURNAL):
                self._send_file(f"{self._own_folder}/{path.name}", path, may_differ=True)
        if state:
            self._send_state(state)
        self._send_journal(folder / _JOURNAL, journal_size)

    def _send_file(self, name: str, path: Path, may_differ: bool = False) -> None:
        """Send a file that is replaced whole, possibly by another of the same size, unless the mirror has it."""
        version = _version(path)
        if version is None:
            return
        if version.size == 0 and name == f"{self._own_folder}/{_STACKS}":
            return
        if not self._is_there(name, path, version, may_differ):
            self._destination.put(name, str(path))
        self._sizes[name] = version.size
        self._versions[name] = version

    def _is_there(self, name: str, path: Path, version: _Version, may_differ: bool) -> bool:
        if self._size_there(name) != version.size:
            return False
        if name in self._versions:
            return self._versions[name] == version
        if version.size <= _COMPARED_BYTES:
            return self._destination.holds(name, str(path))
        return not may_differ

    def _send_segment(self, path: Path) -> None:
        name = f"{self._own_folder}/{path.name}"
        version = _version(path)
        if version is None:
            return
        if self._versions.get(name) == version and not self._asks_mirror:
            return
        if self._can_append:
            self._extend(name, path, version.size)
        else:
            self._send_pieces(path, version.size)
        self._versions[name] = version

    def _send_pieces(self, path: Path, size: int) -> None:
        sizes = {}
        lacking = []
        for piece in _pieces.cut(path, size):
            name = f"{self._own_folder}/{piece.name}"
            sizes[name] = piece.end - piece.start
            if self._size_there(name) != sizes[name]:
                lacking.append((name, piece.start, piece.end))
        if lacking:
            self._destination.put_ranges(str(path), lacking)
        self._sizes.update(sizes)

    def _send_state(self, state: str) -> None:
        if state == self._state_sent and not self._asks_mirror:
            return
        text = state
        if not self._can_append:
            # A damaged one goes as it is.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                text = _pieces.renumber_state(state)
        self._destination.put_text(f"{self._own_folder}/{_STATE}", text)
        self._state_sent = state

    def _send_journal(self, path: Path, size: int) -> None:
        name = f"{self._own_folder}/{_JOURNAL}"
        sent = self._size_there(name) or 0
        self._sizes[name] = sent
        if sent == size or self._may_journal_wait(path, sent, size):
            return
        self._extend(name, path, size)
        self._journal_sent_at = time.monotonic()

    def _may_journal_wait(self, path: Path, sent: int, size: int) -> bool:
        """Whether to put off sending the journal, of whose `size` in bytes the mirror has `sent`.

        A destination that cannot append gets all of it again each time.
        So routine events wait one interval for each piece's worth of bytes that is there already.
        """
        if self._can_append or self._run.closing or self._run.reopened:
            return False
        is_costly = sent > max(_pieces.PIECE_BYTES, _MOST_RESENT_PER_NEW_BYTE * (size - sent))
        waited = time.monotonic() - self._journal_sent_at
        is_early = waited < self._interval * sent / _pieces.PIECE_BYTES
        if not (is_costly and is_early):
            return False
        return all(event.get("event") in _ROUTINE_EVENTS for event in _events(path, sent))

    def _extend(self, name: str, path: Path, size: int) -> None:
        """Bring a file that only ever grows up to `size` bytes in the mirror, by appending where that is possible."""
        sent = self._size_there(name)
        if self._can_append and sent and sent < size:
            self._destination.append(name, str(path), sent, size)
        elif sent != size:
            self._destination.put_ranges(str(path), [(name, 0, size)])
        self._sizes[name] = size

    def _artifacts_since_last_copy(self) -> set[object]:
        """The keys of the artifacts that were logged after the end of the mirror's journal, and may be new versions."""
        sent = self._size_there(f"{self._own_folder}/{_JOURNAL}") or 0
        events = _events(self._run.process_folder / _JOURNAL, sent)
        return {event.get("key") for event in events if event.get("event") == "artifact"}

    @property
    def _asks_mirror(self) -> bool:
        return self._is_in_doubt and None not in self._listings.values()

    def _size_there(self, name: str) -> int | None:
        """The file's size in the mirror, or None if it is missing.

        This goes by what we have sent, unless that is in doubt and the mirror can be listed.
        """
        folder, file = posixpath.split(name)
        if self._asks_mirror and folder not in self._listings:
            self._listings[folder] = self._destination.sizes(folder)
        listing = self._listings.get(folder)
        if listing is None:
            return self._sizes.get(name)
        return listing.get(file)


def _version(path: Path) -> _Version | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None  # dropped to keep under the cap on disk use
    return _Version(found.st_size, found.st_mtime_ns, found.st_ino)


def _events(journal: Path, offset: int) -> Iterator[dict[str, Any]]:
    with journal.open("rb") as file:
        file.seek(offset)
        for line in file:
            with contextlib.suppress(ValueError):
                event = json.loads(line)
                if isinstance(event, dict):
                    yield event
