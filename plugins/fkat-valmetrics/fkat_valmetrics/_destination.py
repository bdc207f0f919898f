"""Puts small files in a folder on any fsspec filesystem, so that no half-written one is ever seen there."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core.toolkit import upload
from fkat_valmetrics._names import versions


class Destination:
    """The folder at the user's URL. Arguments and results are JSON values, as it may be in another process."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        import fsspec

        options = {"skip_instance_cache": True, **storage_options}
        self._fs, self._folder = fsspec.core.url_to_fs(url, **options)

    def add(self, name: str, path: str) -> bool:
        """Upload a file unless it is there already, and return whether it was new.

        If an earlier run has left other content under `name`, the file gets the next free name.
        """
        self._fs.invalidate_cache()
        for version in versions(name):
            try:
                with self._fs.open(posixpath.join(self._folder, version), "rb") as file:
                    if file.read() == Path(path).read_bytes():
                        return False
            except (FileNotFoundError, PermissionError):  # without ListBucket, S3 answers 403 for a missing file
                self.replace(version, path)
                break
        return True

    def replace(self, name: str, path: str) -> None:
        upload(self._fs, posixpath.join(self._folder, name), Path(path))

    def close(self) -> None:
        """Does nothing here. The stand-in for a destination in another process ends that process."""
