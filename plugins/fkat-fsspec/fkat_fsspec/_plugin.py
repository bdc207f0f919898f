"""Decides which of this process's files the mirror lacks, and when to send them."""

import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fkat_core import Run, Seconds, StandAside, hookimpl, option
from fkat_fsspec._destination import Destination


class _Version(NamedTuple):
    size: int
    modified: int


class Mirror:
    """Keeps a copy of the run folder under URL/RUN_ID. The nodes of a job merge there."""

    @attrs.frozen
    class Options:
        url: str | None = option(None, "A path or an fsspec URL, such as s3://bucket/runs. Without one it is idle")
        interval: Seconds = option(10.0, "Between copies of the files that keep growing. Artifacts go at once")
        storage_options: dict[str, Any] = option({}, "Arguments of the filesystem, such as endpoint_url")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._destination: Destination | None = None
        self._sent: dict[Path, _Version] = {}
        self._due = -math.inf
        self._distrusts = False

    @hookimpl
    def on_start(self, run: Run) -> None:
        url = self._options.url
        if not url:
            raise StandAside
        # Resolved now, as the script may change its working directory.
        self._url = url if "://" in url else str(Path(url).expanduser().absolute())
        if "://" not in url and Path(self._url).resolve() == run.folder.parent.resolve():
            raise StandAside("its url is the folder that holds the run, so there is nothing to mirror.")
        self._distrusts = run.reopened

    @hookimpl
    def publish_artifact(self) -> None:
        self._due = -math.inf

    @hookimpl
    def on_crash(self) -> None:
        self._due = -math.inf

    @hookimpl
    def flush_sink(self, run: Run) -> None:
        if time.monotonic() < self._due and not run.closing:
            return
        try:
            self._destination = self._destination or Destination(self._url, self._options.storage_options)
            # The last file names the artifacts, so it is read before they are listed, and sent after them.
            journal = run.files()[-1]
            version = _version(journal)
            entries = journal.read_bytes() if version and self._sent.get(journal) != version else journal
            for path in run.files():
                if path != journal:
                    self._send(self._destination, run, path, _version(path), path)
            self._send(self._destination, run, journal, version, entries)
        except BaseException:
            # Whatever took the destination away may have taken what we had sent, too.
            self._sent.clear()
            self._distrusts = True
            raise
        self._distrusts = False
        self._due = time.monotonic() + self._options.interval

    def _send(
        self, destination: Destination, run: Run, path: Path, version: _Version | None, source: Path | bytes
    ) -> None:
        if not version or self._sent.get(path) == version or (not version.size and path.name == "stacks.txt"):
            return
        name = f"{run.id}/{path.relative_to(run.folder).as_posix()}"
        if not (self._distrusts and destination.has(name, path)):
            destination.put(name, source)
        self._sent[path] = version


def _version(path: Path) -> _Version | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None  # dropped to keep under the cap on disk use
    return _Version(found.st_size, found.st_mtime_ns)
