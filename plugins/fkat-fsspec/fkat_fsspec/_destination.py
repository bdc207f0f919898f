"""The mirror's filesystem. Arguments and results are JSON values, as it may be called from another process."""

import contextlib
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fkat_core.toolkit import upload

_APPENDING = {"file", "sftp", "smb", "hdfs", "webhdfs"}


class Destination:
    """Lists, reads and writes files in the mirror, by their names below its URL."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        import fsspec

        # An instance of our own: the job's may belong to another thread, or have listings cached.
        options = {"skip_instance_cache": True, **storage_options}
        self._fs, self._root = fsspec.core.url_to_fs(url, **options)

    def can_append(self) -> bool:
        protocol = self._fs.protocol
        return bool(_APPENDING.intersection([protocol] if isinstance(protocol, str) else protocol))

    def sizes(self, folder: str) -> dict[str, int] | None:
        """The sizes of the folder's files, by name. None if it cannot be listed, as without S3's ListBucket."""
        self._fs.invalidate_cache()
        try:
            entries = self._fs.ls(self._at(folder), detail=True)
            return {posixpath.basename(entry["name"]): entry["size"] for entry in entries}
        except FileNotFoundError:
            return {}
        except Exception:
            return None

    def holds(self, name: str, path: str) -> bool:
        """Whether the mirror's file `name` is known to have the same bytes as the small local file at `path`."""
        try:
            with self._fs.open(self._at(name), "rb") as file:
                return bool(file.read() == Path(path).read_bytes())
        except Exception:
            return False

    def put(self, name: str, path: str) -> None:
        upload(self._fs, self._at(name), Path(path))

    def put_text(self, name: str, text: str) -> None:
        upload(self._fs, self._at(name), text.encode())

    def put_ranges(self, path: str, ranges: Sequence[tuple[str, int, int]]) -> None:
        """For each name, start and end in `ranges`, write those bytes of the local file under that name."""
        contents = {self._at(name): _read(path, start, end) for name, start, end in ranges}
        if len(contents) > 1 and self._fs.async_impl:
            first = next(iter(contents))
            upload(self._fs, first, contents.pop(first))  # which makes any folders
            self._fs.pipe(contents)  # many at a time
            return
        for target, content in contents.items():
            upload(self._fs, target, content)

    def append(self, name: str, path: str, start: int, end: int) -> None:
        """Add the file's new bytes. If the copy is not as we left it, or is left torn, replace it."""
        target = self._at(name)
        with contextlib.suppress(Exception):
            self._fs.invalidate_cache()
            if self._fs.size(target) == start:
                with self._fs.open(target, "ab") as file:
                    file.write(_read(path, start, end))
                if self._fs.size(target) == end:
                    return
        self.put_ranges(path, [(name, 0, end)])

    def close(self) -> None:
        """Does nothing here. The stand-in for a destination in another process ends that process."""

    def _at(self, name: str) -> str:
        return posixpath.join(self._root, name)


def _read(path: str, start: int, end: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(end - start)
