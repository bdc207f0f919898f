"""Puts small files in a folder on any fsspec filesystem, so that no half-written one is ever seen there."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from fkat_valmetrics._names import versions

# These show a file only once it is whole, and have no folders to make.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "adl", "oss", "oci", "memory", "hf"}


class Destination:
    """Making one costs nothing: fsspec is imported by the thread that first writes."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url = url
        self._storage_options = storage_options

    def add(self, name: str, content: bytes) -> None:
        """Write it once, and under another name if an earlier run has left something else under this one."""
        filesystem, folder = self._place
        filesystem.invalidate_cache()
        for version in versions(name):
            try:
                with filesystem.open(posixpath.join(folder, version), "rb") as file:
                    if file.read() == content:
                        return
            except FileNotFoundError:
                self.replace(version, content)
                return

    def replace(self, name: str, content: bytes) -> None:
        filesystem, folder = self._place
        target = posixpath.join(folder, name)
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        if protocols & _OBJECT_STORES:
            filesystem.pipe_file(target, content)
            return
        scratch = posixpath.join(folder, f".{os.urandom(8).hex()}.part")
        filesystem.makedirs(folder, exist_ok=True)
        try:
            filesystem.pipe_file(scratch, content)
            # fsspec's mv reads "[" and "*" in a local name as a pattern.
            (os.replace if "file" in protocols else filesystem.mv)(scratch, target)
        except BaseException:
            with contextlib.suppress(Exception):
                filesystem.rm_file(scratch)
            raise

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        import fsspec

        filesystem, folder = fsspec.core.url_to_fs(self._url, **{"skip_instance_cache": True, **self._storage_options})
        return filesystem, folder
