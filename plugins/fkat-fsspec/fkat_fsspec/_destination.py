"""Puts whole files on an fsspec filesystem, so that no half-written one is ever seen there."""

import contextlib
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These show a file only once it is whole. A rename there would be a second copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "adl", "oss", "oci", "memory", "hf"}
_SMALL = 8_000_000


class Destination:
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        import fsspec

        # An instance of our own: the job's may belong to another thread, or have listings cached.
        self._fs, self._root = fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **storage_options})
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self._is_object_store = bool(_OBJECT_STORES.intersection(protocols))

    def has(self, name: str, path: Path) -> bool:
        target, size = posixpath.join(self._root, name), path.stat().st_size
        self._fs.invalidate_cache()
        try:
            if self._fs.size(target) != size:
                return False
            # Only small files are ever replaced by others, which may have the same size.
            return size > _SMALL // 100 or bool(self._fs.cat_file(target) == path.read_bytes())
        except FileNotFoundError:
            return False

    def put(self, name: str, source: Path | bytes) -> None:
        target = posixpath.join(self._root, name)
        if self._is_object_store:
            self._write(target, source)
            return
        folder = posixpath.dirname(target)
        scratch = posixpath.join(folder, f".{os.urandom(8).hex()}.part")
        self._fs.makedirs(folder, exist_ok=True)
        try:
            self._write(scratch, source)
            if "file" in self._fs.protocol:
                os.replace(scratch, target)  # fsspec's mv reads "[" and "*" in a name as a pattern
            else:
                self._fs.mv(scratch, target)
        except BaseException:
            with contextlib.suppress(Exception):
                self._fs.rm_file(scratch)
            raise

    def _write(self, target: str, source: Path | bytes) -> None:
        # The files that are still growing are small, and are sent as they stood at one moment.
        if isinstance(source, Path) and source.stat().st_size >= _SMALL:
            self._fs.put_file(str(source), target)
        else:
            self._fs.pipe_file(target, source if isinstance(source, bytes) else source.read_bytes())
