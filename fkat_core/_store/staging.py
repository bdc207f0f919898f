"""Keeps a network filesystem away from the job: the record is staged on a local disk, and a process copies it.

A thread would not do. One that is stuck in a frozen mount can keep its whole process from ending.
"""

import contextlib
import os
import re
import shutil
import signal
import stat
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fkat_core._store import layout, mailbox
from fkat_core._store.process import Process
from fkat_core._system.files import copy_atomically, replacing
from fkat_core._system.helpers import Helper
from fkat_core._system.processes import child_environment, is_runnable, runnable_seconds

# A staged process's folder is TOP/runs/RUN/ranks/RANK/PROCESS. These files are in TOP.
_TARGET = "target"  # holds the path at which the process's folder belongs
_ALIVE = "alive"  # the copier renews it while it makes progress
_HURRY = "hurry"  # asks for a copy at once, after which the copier removes it
DONE = "done"  # asks for the last copy, after which the copier removes TOP

_TOP_PREFIX = "fkat-staged-"
_LOCAL_FILESYSTEM = re.compile(
    r"ext\d|xfs|btrfs|zfs|f2fs|bcachefs|jfs|tmpfs|ramfs|rootfs|overlay|aufs|vfat|exfat|ntfs3"
)
_INTERVAL = 0.5
_STALLED = 2.0
_CHUNK = 4_000_000
_PROGRESS = struct.Struct("qdd")  # in _ALIVE: the copier's id, the time, and its runnable seconds by then


def is_remote(path: Path) -> bool:
    return not _LOCAL_FILESYSTEM.fullmatch(_filesystem_of(path.resolve()))


def _filesystem_of(path: Path) -> str:
    """The type of the innermost mount that holds the path. A local one, if the system does not say."""
    filesystem = "ext4"
    longest = -1
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            _, escaped, kind, *_ = line.split()
            mount_point = _unescape(escaped)
            if path.is_relative_to(mount_point) and len(mount_point) >= longest:
                filesystem = kind.decode()
                longest = len(mount_point)
    return filesystem


def _unescape(mount_point: bytes) -> str:
    """The kernel writes spaces and the like as octal codes."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), mount_point))


def stage(folder: Path, parent: Path | str) -> tuple[Path, int]:
    """Copy a new process's folder to somewhere under `parent`. Returns the copy, and the id of its copier."""
    os.makedirs(parent, exist_ok=True)
    top = Path(tempfile.mkdtemp(prefix=_TOP_PREFIX, dir=parent))
    staged = Path(shutil.copytree(folder, top / "runs" / folder.relative_to(folder.parents[3])))
    (folder / layout.RESERVE).unlink()
    (top / _TARGET).write_bytes(os.fsencode(folder))
    (top / _ALIVE).write_bytes(bytes(_PROGRESS.size))
    command: list[str | Path] = [sys.executable, "-P", "-m", __name__, staged]
    copier = Helper(command, child_environment(), own_session=True)
    copier.leave()
    _note_progress(top, copier.pid)
    return staged, copier.pid


def target_of(folder: Path) -> Path:
    """Where a process's folder belongs: itself, unless it is staged."""
    with contextlib.suppress(OSError, IndexError):
        top = _top_of(folder)
        if top.name.startswith(_TOP_PREFIX):
            return Path(os.fsdecode((top / _TARGET).read_bytes()))
    return folder


def _top_of(staged: Path) -> Path:
    return staged.parents[4]


def catch_up(folder: Path, patience: float, flag: str = _HURRY) -> bool:
    """Wait until all that is staged has been copied. False if that takes too long, or the copier is stuck."""
    deadline = time.monotonic() + patience
    with contextlib.suppress(OSError):  # the copier has finished, and removed it all
        if target_of(folder) != folder:
            request = _top_of(folder) / flag
            request.touch()
            while request.exists():
                if time.monotonic() > deadline or _seconds_blocked(request.parent) > _STALLED:
                    return False
                time.sleep(0.01)
    return True


def _note_progress(top: Path, copier: int) -> None:
    """Write the copier's sign of life. The file is overwritten in place, as the local disk may be full."""
    with (top / _ALIVE).open("r+b") as file:
        file.write(_PROGRESS.pack(copier, time.monotonic(), runnable_seconds(copier)))


def _seconds_blocked(top: Path) -> float:
    """For how long the copier has been blocked since it last made progress.

    Time spent running, or waiting for a core, is not the mount's fault and does not count.
    """
    pid, noted_at, runnable_then = _PROGRESS.unpack((top / _ALIVE).read_bytes())
    if is_runnable(pid):
        return 0.0
    runnable_since = max(runnable_seconds(pid) - runnable_then, 0)
    return float(time.monotonic() - noted_at - runnable_since)


def _is_scratch(path: Path) -> bool:
    return path.suffix == ".part" and (path.name.startswith(".") or layout.CAPTURES in path.parts)


class _Copier:
    """The process that keeps the run folder up to date with a staged record, until the job has ended."""

    def __init__(self, staged: Path) -> None:
        self._staged = staged
        self._top = _top_of(staged)
        self._source = staged.parents[2]
        self._target = target_of(staged).parents[2]
        self._copied: dict[Path, os.stat_result] = {}
        self._answers: dict[Path, Path] = {}

    def run(self) -> None:
        tries_left = 1000  # once the job has ended
        while tries_left:
            is_hurried = self._is_set(_HURRY)
            process = Process(self._staged)
            is_over = self._is_set(DONE) or not (process.is_running or process.is_watched)
            if is_over:
                tries_left -= 1
            try:
                self._copy_changes(with_captures=is_over)
                if is_over:
                    shutil.rmtree(self._top)
                    return
                if process.local_rank == 0:
                    self._pass_requests(process.opened)
                _note_progress(self._top, os.getpid())
                if is_hurried:
                    (self._top / _HURRY).unlink()
            except OSError:
                time.sleep(_INTERVAL)
            self._pause()

    def _is_set(self, flag: str) -> bool:
        return (self._top / flag).exists()

    def _pause(self) -> None:
        """Wait for the next round, or until a copy is asked for."""
        for _ in range(10):
            if self._is_set(_HURRY) or self._is_set(DONE):
                return
            time.sleep(_INTERVAL / 10)

    def _copy_changes(self, with_captures: bool) -> None:
        """Copy what has changed to the run folder, and remove there what has gone here.

        The journal is measured first and copied after the files that it names, so it never names one that is missing.
        """
        # A frozen mount should stop our signs of life, even when there is nothing to copy.
        self._target.stat()

        journal = self._staged / layout.EVENTS_FILE
        found = {journal: journal.stat()}
        for path in self._paths_to_copy(with_captures):
            with contextlib.suppress(FileNotFoundError):
                found.setdefault(path, path.lstat())

        for path in sorted(found, key=lambda path: (layout.CAPTURES in path.parts, path == journal)):
            if stat.S_ISREG(found[path].st_mode):
                self._copy(path, found[path])

        for path in self._copied.keys() - found.keys():
            self._target_for(path).unlink(missing_ok=True)
            del self._copied[path]

    def _paths_to_copy(self, with_captures: bool) -> Iterator[Path]:
        left_out = {layout.REQUESTS, layout.RESERVE}
        if not with_captures:
            left_out.add(layout.CAPTURES)
        for path in self._source.rglob("*"):
            if not _is_scratch(path) and left_out.isdisjoint(path.parts):
                yield path

    def _target_for(self, path: Path) -> Path:
        return self._target / path.relative_to(self._source)

    def _copy(self, path: Path, now: os.stat_result) -> None:
        before = self._copied.get(path)
        target = self._target_for(path)
        if before and (before.st_size, before.st_mtime_ns) == (now.st_size, now.st_mtime_ns):
            return
        is_rewritten = path.suffix in (".json", layout.EVIDENCE_SUFFIX)
        only_grows = path.parent == self._staged and not is_rewritten
        if before and only_grows and target.exists():
            self._write(path, target, min(before.st_size, now.st_size), now.st_size)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as scratch:
                self._write(path, scratch, 0, now.st_size if only_grows else None)
        self._copied[path] = now
        _note_progress(self._top, os.getpid())

    def _write(self, path: Path, target: Path, start: int, end: int | None) -> None:
        """Copy the bytes from `start` to `end`, or to the end of the file."""
        with path.open("rb") as source, target.open("r+b" if start else "wb") as copy:
            copy.seek(start)
            source.seek(start)
            while True:
                size = _CHUNK if end is None else min(_CHUNK, end - source.tell())
                chunk = source.read(size)
                if not chunk:
                    return
                copy.write(chunk)
                _note_progress(self._top, os.getpid())

    def _pass_requests(self, not_before: float) -> None:
        """Bring the `fkat` command's requests to the staged folder, and take the answers back."""
        for request, answer in mailbox.take(self._target, not_before):
            staged_request = mailbox.send(self._source, request)
            self._answers[mailbox.answer_to(staged_request)] = answer
        answered = [path for path in self._answers if path.exists()]
        for staged_answer in answered:
            copy_atomically(staged_answer, self._answers.pop(staged_answer))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # schedulers signal every process of a job
    os.chdir(os.sep)  # it may outlast the job, and must not keep a mount busy
    _Copier(Path(sys.argv[1])).run()
