"""Decides which of this process's files the mirror lacks, and when to send them."""

import math
import time
from pathlib import Path
from typing import Any

import attrs

from fkat_core import Run, Seconds, StandAside, hookimpl, option
from fkat_fsspec._destination import Destination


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
        self._sent: dict[Path, tuple[int, int]] = {}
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
            for path in run.files():
                self._send(self._destination, path, f"{run.id}/{path.relative_to(run.folder).as_posix()}")
        except BaseException:
            # Whatever took the destination away may have taken what we had sent, too.
            self._sent.clear()
            self._distrusts = True
            raise
        self._distrusts = False
        self._due = time.monotonic() + self._options.interval

    def _send(self, destination: Destination, path: Path, name: str) -> None:
        try:
            found = path.stat()
        except FileNotFoundError:
            return  # dropped to keep under the cap on disk use
        version = found.st_size, found.st_mtime_ns
        if self._sent.get(path) == version or (not found.st_size and path.name == "stacks.txt"):
            return
        if not (self._distrusts and destination.has(name, path)):
            destination.put(name, path)
        self._sent[path] = version
