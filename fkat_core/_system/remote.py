"""fsspec filesystems, for the plugins that write to one. The core itself does not need fsspec."""

import contextlib
import functools
import json
import os
import pkgutil
import posixpath
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from fkat_core._system.worker import Worker, serve

T = TypeVar("T")

# These show a file only once it is whole, and have no folders. A rename there would be a second copy.
_OBJECT_STORES = {
    "s3",
    "s3a",
    "gs",
    "gcs",
    "abfs",
    "abfss",
    "az",
    "adl",
    "oss",
    "oci",
    "memory",
    "hf",
}
_SMALL_FILE = 8_000_000


def upload(filesystem: Any, target: str, source: Path | bytes) -> None:
    """Put a file on an fsspec filesystem, with its folders, so that half of it is never seen there."""
    if _is_object_store(filesystem):
        _write(filesystem, target, source)  # makedirs would create a mistyped bucket
        return
    folder = posixpath.dirname(target)
    scratch = posixpath.join(folder, f".{os.urandom(8).hex()}.part")
    filesystem.makedirs(folder, exist_ok=True)
    try:
        _write(filesystem, scratch, source)
        if not _rename(filesystem, scratch, target):
            filesystem.rm_file(target)
            filesystem.mv(scratch, target)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(scratch)
        raise


def _is_object_store(filesystem: Any) -> bool:
    under_cache = getattr(filesystem, "fs", None)
    protocol = getattr(under_cache, "protocol", filesystem.protocol)
    protocols = [protocol] if isinstance(protocol, str) else protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def _rename(filesystem: Any, scratch: str, target: str) -> bool:
    """Rename `scratch` to `target`. False if an existing target is in the way.

    Onto an existing file, a rename raises on SMB, and does nothing on WebHDFS.
    """
    if "local" in filesystem.protocol:
        os.replace(scratch, target)  # fsspec's mv reads "[" and "*" in a local name as a pattern
    else:
        try:
            filesystem.mv(scratch, target)
        except Exception:
            if filesystem.isfile(target) and filesystem.exists(scratch):
                return False
            raise
    return not filesystem.exists(scratch)


def _write(filesystem: Any, target: str, source: Path | bytes) -> None:
    # Files that are still growing are small, and are sent as they stood at one moment.
    if isinstance(source, Path) and source.stat().st_size >= _SMALL_FILE:
        filesystem.put_file(str(source), target)
    else:
        filesystem.pipe_file(target, source if isinstance(source, bytes) else source.read_bytes())


def connect(
    cls: Callable[[str, Mapping[str, Any]], T],
    url: str,
    storage_options: Mapping[str, Any],
) -> T:
    """Make `cls(url, storage_options)` in a process of its own, and return a proxy for it.

    In the job, a remote client's retries would draw from the job's `random`. The proxy's methods take and return JSON
    values, and `close` ends the process. The object is made in this process if the filesystem is local or exists only
    inside the job, or if the options are not JSON values.
    """
    from fsspec.config import conf
    from fsspec.registry import known_implementations

    protocols = [part.partition("://")[0] for part in url.split("::")] if "://" in url else ["file"]
    classes = {name: known_implementations.get(name, {}).get("class", "") for name in protocols}
    is_local = protocols[-1] in ("file", "local", "memory")
    if is_local or any(_is_jobs_own(name, path) for name, path in classes.items()):
        return cls(url, storage_options)

    class_name = f"{cls.__module__}:{cls.__name__}"
    paths = list(map(str, sys.path))
    try:
        setup = json.dumps([class_name, url, dict(storage_options), conf, classes, paths])
    except (TypeError, ValueError):  # an option is an object, such as a session
        setup = None
    return cast(T, _Proxy(setup)) if setup else cls(url, storage_options)


def _is_jobs_own(protocol: str, usual_class: str) -> bool:
    """Whether the job has registered a class for the protocol, from another package than the usual one."""
    from fsspec.registry import registry

    if protocol not in registry:
        return False
    package: str = registry[protocol].__module__.partition(".")[0]
    return package != usual_class.partition(".")[0]


class _Proxy:
    """Stands for the object in the other process, and passes each call of a method on to it."""

    def __init__(self, setup: str) -> None:
        # It goes with each call, as a worker may be restarted and its command line is public.
        self._setup = setup
        self._worker = Worker(__name__, [], {})

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._worker.call, "call", self._setup, method)

    def close(self) -> None:
        self._worker.kill()


class _Service:
    """In the other process: makes the object at the first call, and calls its methods."""

    _destination: Any = None

    def call(self, setup: str, method: str, *arguments: object) -> object:
        try:
            self._destination = self._destination or _open(*json.loads(setup))
            return getattr(self._destination, method)(*arguments)
        except Exception as error:
            # With the name of the error's type, as many messages are only a path.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _open(
    cls: str,
    url: str,
    options: Any,
    conf: Any,
    classes: dict[str, str],
    paths: list[str],
) -> Any:
    """Make the object, after giving this process the job's import path, fsspec configuration and protocols."""
    import fsspec

    sys.path += [path for path in paths if path not in sys.path]
    fsspec.config.conf.update(conf)
    for name, path in classes.items():
        if path:
            fsspec.register_implementation(name, path, clobber=True)
    return pkgutil.resolve_name(cls)(url, options)


if __name__ == "__main__":
    serve(_Service())
