"""A TensorBoard run's folder, on disk or at a URL. A write that fails leaves nothing that a retry would repeat."""

import io
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fkat_core.toolkit import connect, copy_atomically
from fkat_tensorboard import _records
from fkat_tensorboard._destination import Destination

_REMOTE_FILE_SIZE = 256_000


class LocalFolder:
    """A run's folder on disk. `owner` ends the names of the event files that hold one training process's record."""

    def __init__(self, path: str, owner: str) -> None:
        self._path = Path(path)
        self._owner = owner
        self._events = self._path / _event_file_name(owner)
        self._size = 0

    def append(self, records: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        with self._events.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)  # the rest is from a write that failed halfway
            is_empty = file.seek(0, os.SEEK_END) == 0
            file.write(_records.header() + records if is_empty else records)
            size = file.tell()
        self._size = size

    def put(self, name: str, source: Path) -> None:
        target = self._path / name
        if not (target.exists() and target.samefile(source)):
            copy_atomically(source, target, link=True)

    def event_files(self) -> Iterator[BinaryIO]:
        """The owner's event files, newest first."""
        for path in sorted(self._path.glob(f"events.*{self._owner}"), reverse=True):
            with path.open("rb") as file:
                yield file

    def close(self) -> None:
        pass


class RemoteFolder:
    """A run's folder at a URL. Object stores cannot append, so the current event file is sent whole, and kept small."""

    def __init__(self, url: str, owner: str) -> None:
        self._destination = connect(Destination, url, {})
        self._owner = owner
        self._name = ""
        self._content = b""

    def append(self, records: bytes) -> None:
        if not self._content or len(self._content) >= _REMOTE_FILE_SIZE:
            self._name = _event_file_name(self._owner)
            self._content = _records.header()
        self._destination.write_hex(self._name, (self._content + records).hex())
        self._content += records

    def put(self, name: str, source: Path) -> None:
        self._destination.put(name, str(source))

    def event_files(self) -> Iterator[BinaryIO]:
        for name in sorted(self._destination.names(), reverse=True):
            if name.endswith(self._owner):
                yield io.BytesIO(bytes.fromhex(self._destination.read_hex(name)))

    def close(self) -> None:
        self._destination.close()


Folder = LocalFolder | RemoteFolder


def _event_file_name(owner: str) -> str:
    """A new event file's name. It sorts before the job's own, as TensorBoard's Python loader follows only the last."""
    return f"events.out.tfevents.0.{time.time_ns()}.fkat.{owner}"
