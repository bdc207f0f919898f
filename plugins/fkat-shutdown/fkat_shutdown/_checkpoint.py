"""Has the framework write the checkpoint, sees it to its destination, and says where it is."""

import contextlib
import itertools
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from fkat_core import Run, redact
from fkat_core.toolkit import upload

T = TypeVar("T")


class Checkpoint:
    """Saves the checkpoint of a stop. `destination` is a folder or a URL, and by default the run folder."""

    def __init__(self, run: Run, destination: str | None, to_trackers: bool) -> None:
        self._run = run
        self._to_trackers = to_trackers
        destination = (destination or "").removeprefix("file://")
        self._url: str | None = None
        self._folder: Path | None = None
        if "://" in destination:
            self._url = destination.rstrip("/")
        elif destination:
            # Resolved now, as the script may change its working directory.
            self._folder = Path(destination).expanduser().absolute()

    def check_url(self) -> None:
        """Warn if fsspec cannot use the URL, so that a missing package or a typo shows before preemption."""
        if self._url and self._run.rank == 0:
            try:
                with _random_state_kept():
                    import fsspec

                    for part in self._url.split("::"):
                        fsspec.get_filesystem_class(part.partition("://")[0])
            except (ImportError, ValueError) as error:
                self._run.warn(f"cannot use {self._url} ({error}). A stop's checkpoint will be in the run folder.")

    def save(self) -> None:
        """Save the checkpoint and say where it is. Every rank has to call this, after the same step."""
        run = self._run
        name = f"{run.id}-step{run.step}"
        if self._url:
            # A bridge that cannot write there raises this on every rank.
            with contextlib.suppress(ValueError), _random_state_kept():
                self._announce(run.bridge.save_checkpoint(f"{self._url}/{name}"))
                return
        users_folder = self._users_folder_if_writable()
        folder = users_folder or run.folder / "artifacts" / "shutdown"
        stem = self._free_stem(folder, name if users_folder else f"step{run.step}")
        path = Path(run.bridge.save_checkpoint(str(folder / stem)))
        files, exists = self._own_files(path)
        if not exists:
            run.warn(f"the framework left no checkpoint at {path}.")
            return
        if self._url:
            url = f"{self._url}/{run.id}-{path.name}"
            if self._copy(files, path, url):
                how = f"Training resumes from a download of it, or from {path}"
                self._announce(url, f"the checkpoint is at {url}. {how}")
                return
        self._announce(str(path))
        if not users_folder:
            for file in files:
                key = f"shutdown/{file.relative_to(folder).as_posix()}"
                run.log_artifact(key, file, self._to_trackers)

    def _users_folder_if_writable(self) -> Path | None:
        """The folder of the option `dir`, unless rank 0 cannot write there. All ranks get the same answer."""
        if self._folder is None:
            return None
        problem = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            problem = error.strerror
        problem = self._from_all_ranks(problem)[0]
        if problem and self._run.rank == 0:
            self._run.warn(f"cannot write the checkpoint to {self._folder} ({problem}), so it is in the run folder.")
        return None if problem else self._folder

    def _free_stem(self, folder: Path, name: str) -> str:
        """A name that is free in `folder` on every node, whatever earlier attempts left. All ranks get the same one."""
        here = []
        with contextlib.suppress(OSError):  # no rank may miss the exchange
            folder.mkdir(parents=True, exist_ok=True)
            alike = [found for found in os.listdir(folder) if found.startswith(name)]
            here = [found.removesuffix(".ckpt") for found in alike]
        taken = set().union(*self._from_all_ranks(here))
        stems = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(stem for stem in stems if stem not in taken)

    def _own_files(self, path: Path) -> tuple[list[Path], bool]:
        """The checkpoint's files that this rank has to upload, and whether any rank sees a file at all.

        Nodes may or may not share a disk, so each node's first rank takes the files that no lower rank sees.
        """
        seen = []
        if self._run.local_rank == 0:
            with contextlib.suppress(OSError):
                files = [file for file in (path, *path.rglob("*")) if file.is_file()]
                seen = [str(file.relative_to(path)) for file in files]
        seen_by_rank = self._from_all_ranks((self._run.rank, seen))
        own = set(seen)
        for rank, names in seen_by_rank:
            if rank < self._run.rank:
                own.difference_update(names)
        exists = any(names for _, names in seen_by_rank)
        return [path / name for name in sorted(own)], exists

    def _copy(self, files: list[Path], path: Path, url: str) -> bool:
        """Upload this rank's files, and return whether every rank's have arrived."""
        problem = None
        try:
            if files:
                _upload_all(files, path, url)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        problem = next(filter(None, self._from_all_ranks(problem)), None)
        if problem and self._run.rank == 0:
            self._run.warn(f"cannot write the checkpoint to {self._url} ({problem}), so it is in the run folder.")
        return problem is None

    def _announce(self, place: str, message: str | None = None) -> None:
        if self._run.rank == 0:
            self._run.set_tags({"checkpoint": redact(place)})
            self._run.warn(message or f"training resumes from the checkpoint {place}")

    def _from_all_ranks(self, value: T) -> list[T]:
        distributed = sys.modules.get("torch.distributed")
        if self._run.bridge.single_process or not (distributed and distributed.is_available()):
            return [value]
        if not distributed.is_initialized():
            return [value]
        values: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values


def _upload_all(files: list[Path], path: Path, url: str) -> None:
    """Upload the files, which are `path` or lie below it, each to the same relative place at `url`."""
    with _random_state_kept():
        import fsspec

        filesystem, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        for file in files:
            upload(filesystem, str(root) + str(file).removeprefix(str(path)), file)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restore `random` afterwards: a filesystem's client draws from it to retry, and the script may go on."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
