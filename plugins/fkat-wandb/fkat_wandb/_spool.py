"""Brings every rank's record to the one process that may write to the W&B run.

Each process appends entries to files of its own. The writer notes how far it has read each, and removes those that
it is done with. Where it cannot see a rank's files, it gets their tail through torch.distributed's store.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fkat_core import Artifact, Process, Run
from fkat_core.toolkit import copy_atomically
from fkat_wandb._ledger import Ledger

Entry = dict[str, Any]

_POSTED = "wandb"
# The bytes that may be in the store: for all ranks together, and the limits for each.
_ALL_TAILS = 4_000_000
_MIN_TAIL = 16_000
_MAX_TAIL = 256_000
_FULL_SIZE = 1_000_000  # a file that has reached it gets no more entries
_KEPT_WHEN_RELAYED = 16  # files, in case rank 0 is only late and will see them after all


class Spool:
    """The folder of entries that wait for W&B. Every rank appends to it, and one process reads it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.folder = run.folder / ".wandb"
        self._own_files = [self._new_file()]
        self._ledger = Ledger(self.folder / "read.json")
        self._has_news = False

    # Every rank

    def append(self, entries: Sequence[Entry]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._own_files[-1].open("ab", buffering=0) as file:
            size = file.tell()
            data = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(f"no room in {self.folder}")
        if data:
            self._has_news = True
        if size + len(data) >= _FULL_SIZE:
            self._own_files.append(self._new_file())
            self._own_files[-1].touch()

    def entry_for(self, artifact: Artifact) -> Entry:
        """The spool's entry for an artifact.

        A file that is staged on this node reaches the run folder late, so it is copied into the spool for the writer.
        """
        entry = {"time": artifact.path.stat().st_mtime, "name": f"artifacts/{artifact.key}"}
        if self._run.rank and not artifact.path.is_relative_to(self._run.folder):
            name = f"{os.urandom(8).hex()}.artifact"
            entry["copy"] = name
            copy_atomically(artifact.path, self.folder / name)
        return entry

    def post(self, is_last: bool = False) -> None:
        """Put the end of our files in the store, for a rank 0 that does not share our folder."""
        if not (self._has_news or is_last):
            return
        if any(self.folder.glob("0-*.jsonl")):  # it does share it
            return
        self._run.post(_POSTED, {"parts": self._own_tail(), "is_last": is_last})
        self._has_news = False
        while len(self._own_files) > _KEPT_WHEN_RELAYED:
            self._own_files.pop(0).unlink(missing_ok=True)

    def close(self) -> None:
        if self._run.rank and not self._run.reopened and self._own_files[-1].exists():
            self.post(is_last=True)
        self._path(self._run.process_folder, ".closed").touch()

    # The writer

    @contextlib.contextmanager
    def file_of(self, entry: Entry) -> Iterator[Path | None]:
        """An artifact's file, if it can be seen from here. Our copy is removed if the block succeeds."""
        copy = self.folder / Path(entry["copy"]).name if "copy" in entry else None
        places = [copy] if copy else []
        for artifact in self._run.artifacts:
            if f"artifacts/{artifact.key}" == entry["name"]:
                places.append(artifact.path)
        places.append(self._run.folder / entry["name"])
        yield next((path for path in places if path.is_file()), None)
        if copy:
            copy.unlink(missing_ok=True)

    def is_closed(self, process: Process) -> bool:
        return self._path(process.folder, ".closed").exists()

    def are_tails_closed(self) -> bool:
        return all(tail["is_last"] for tail in self._tails())

    def release(self) -> None:
        """Say that this process no longer has the W&B run open."""
        self._path(self._run.process_folder, ".released").touch()

    def is_released(self, process: Process) -> bool:
        return self._path(process.folder, ".released").exists()

    @contextlib.contextmanager
    def reading(self, safe_after: float) -> Iterator[Iterator[Entry]]:
        """The entries that are waiting. One counts as delivered when the next is asked for.

        If this process dies within `safe_after` seconds of that, the one that takes over gets the entry again.
        """
        self._ledger.load()
        try:
            yield self._waiting()
        finally:
            self._ledger.save(safe_after)

    def remove_delivered(self, is_last: bool) -> None:
        """Remove the files that are delivered and will get no more entries.

        Until the last call each process keeps a file, which shows that it shares this folder.
        """
        for name, offset in list(self._ledger.safe.items()):
            path = self.folder / name
            owner, _, _ = name.partition(".")
            is_closed = is_last and (self.folder / f"{owner}.closed").exists()
            gets_no_more = offset >= _FULL_SIZE or is_closed
            if gets_no_more and path.exists() and path.stat().st_size == offset:
                path.unlink()
                self._ledger.forget(name)

    def _path(self, process_folder: Path, suffix: str) -> Path:
        return self.folder / f"{process_folder.parent.name}-{process_folder.name}{suffix}"

    def _new_file(self) -> Path:
        return self._path(self._run.process_folder, f".{time.time_ns()}.jsonl")

    def _own_tail(self) -> list[dict[str, Any]]:
        """As much of the end of our last two files as fits into our part of the store."""
        room = min(max(_ALL_TAILS // self._run.world_size, _MIN_TAIL), _MAX_TAIL)
        parts: list[dict[str, Any]] = []
        for path in reversed(self._own_files[-2:]):
            if not path.exists():  # rank 0 may have come and gone
                continue
            part = _end_of(path, room)
            parts.insert(0, part)
            room -= len(part["text"])
            if part["start"]:  # the file did not fit
                break
        return parts

    def _tails(self) -> list[dict[str, Any]]:
        """What has been posted by the ranks whose files cannot be seen from here."""
        seen = {int(path.name.partition("-")[0]) for path in self.folder.glob("*.jsonl")}
        if self._run.reopened or len(seen) >= self._run.world_size:
            return []
        return [tail for rank, tail in self._run.collect(_POSTED).items() if rank not in seen]

    def _waiting(self) -> Iterator[Entry]:
        for path in sorted(self.folder.glob("*.jsonl")):
            if path.stat().st_size > self._ledger.handed_over.get(path.name, 0):
                yield from self._from_file(path)
        for tail in self._tails():
            for part in tail["parts"]:
                yield from self._from_tail(part)

    def _from_file(self, path: Path) -> Iterator[Entry]:
        read = self._ledger.handed_over
        with path.open("rb") as file:
            file.seek(read.get(path.name, 0))
            while (line := file.readline()).endswith(b"\n"):
                yield from _parsed(line)
                read[path.name] = file.tell()

    def _from_tail(self, part: Mapping[str, Any]) -> Iterator[Entry]:
        read = self._ledger.handed_over
        name = part["name"]
        offset = part["start"]
        if offset > read.get(name, 0):
            self._run.warn("a rank on another node logs faster than it can be relayed, so W&B lacks some points.")
        for line in part["text"].encode().splitlines(keepends=True):
            offset += len(line)
            if offset > read.get(name, 0):
                yield from _parsed(line)
                read[name] = offset


def _end_of(path: Path, length: int) -> dict[str, Any]:
    """The whole lines among a file's last bytes, and where they start."""
    with path.open("rb") as file:
        size = path.stat().st_size
        if size > length:
            file.seek(size - length)
            file.readline()
        return {"name": path.name, "start": file.tell(), "text": file.read().decode()}


def _parsed(line: bytes) -> list[Entry]:
    try:
        return [json.loads(line)]
    except ValueError:
        return []  # cut short by a kill
