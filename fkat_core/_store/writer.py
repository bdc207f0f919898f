"""Writes one process's part of the run folder.

Every record is handed to the kernel as it is made, so SIGKILL loses nothing. Files are appended to and not
mapped, because a mapped file on a full disk or a lost mount kills its writer with SIGBUS.
"""

import contextlib
import os
import re
import shutil
import threading
import time
import traceback
from collections import deque
from pathlib import Path
from typing import Any

from fkat_core._events import STAGES
from fkat_core._store import layout, staging
from fkat_core._system import files, room
from fkat_core._system.processes import birth_mark
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._text.messages import say
from fkat_core._text.secrets import redact
from fkat_core._text.units import format_bytes

_SEGMENT_BYTES = 1_000_000  # a mirror on an object store uploads the newest segment again and again
_RESERVE_BYTES = 64_000
_ARTIFACT_SHARE = 0.8
_MAX_WARNINGS = 100
_MAX_FAULTS = 5  # for each plugin


class Series:
    """An append-only stream, cut into numbered segments. One thread at a time may append."""

    def __init__(self, writer: "Writer", name: str) -> None:
        self._writer = writer
        self._name = name
        self._descriptor = -1
        self._room = 0
        self._retry_at = 0.0
        existing = layout.segments(writer.folder, name)
        self.index = max(map(layout.segment_index, existing), default=0)
        self.size = 0

    def append(self, record: bytes) -> None:
        if self._room <= 0 and not self._next_segment():
            return
        try:
            written = os.write(self._descriptor, record)
            if written < len(record):
                raise OSError("no space left on the device")
        except OSError as error:
            self._give_up(error)
        else:
            self._room -= written
            self.size += written

    def close(self) -> None:
        self._room = 0
        if self._descriptor >= 0:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = -1
            self._writer.retire(self._path(self.index), self.size)

    def _path(self, index: int) -> Path:
        return self._writer.folder / layout.segment_name(self._name, index)

    def _next_segment(self) -> bool:
        if self._writer.closed or time.monotonic() < self._retry_at:
            return False
        self.close()
        path = self._path(self.index + 1)
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self._give_up(error)
            return False
        self.index += 1
        self.size = 0
        self._room = self._writer.segment_bytes
        return True

    def _give_up(self, error: OSError) -> None:
        if self._descriptor >= 0:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.size)  # half a record would pass for damage
        reraise_if_from_handler(error)
        self.close()
        self._retry_at = time.monotonic() + 5
        self._writer.cannot_write(error)


def _make_process_folder(run_folder: Path, process: dict[str, Any]) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S", time.gmtime()) + f"-{os.urandom(3).hex()}"
    folder = run_folder / layout.RANKS / str(process["rank"]) / name
    # Made whole under a hidden name, so that no reader meets a process without its description.
    hidden = folder.with_name(f".{name}")
    hidden.mkdir(parents=True)
    if not (run_folder / layout.RUN_FILE).exists():
        description = {"format": layout.FORMAT, "id": run_folder.name}
        files.write_atomically(run_folder / layout.RUN_FILE, layout.encode(description))
    (hidden / layout.PROCESS_FILE).write_bytes(layout.encode(process))
    (hidden / layout.RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))
    (hidden / layout.EVENTS_FILE).touch()
    hidden.rename(folder)
    return folder


class Writer:
    """Writes one process's events, steps and metrics, and keeps them and its artifacts within `max_disk` bytes.

    A disk that is full or gone costs a warning and a gap in the record, and raises nothing.
    """

    def __init__(self, folder: Path, max_disk: int = 10**15) -> None:
        self.folder = folder
        self.target = staging.target_of(folder)
        """The process's folder in the run folder. It equals `folder` unless the record is staged."""
        self.run_folder = self.target.parents[2]
        self.pid = os.getpid()
        self.segment_bytes = min(_SEGMENT_BYTES, max_disk // 40)
        self.closed = False
        self.full = False
        self.debugging = False
        self.job_has_ended = False
        self._has_crashed = False
        self._max_disk = max_disk
        self._artifact_bytes = 0
        self._retired: deque[tuple[Path, int]] = deque()
        self._retired_bytes = 0
        self._said: set[str] = set()
        self._warnings = 0
        self._lock = threading.RLock()
        self._unwritten: deque[bytes] = deque(maxlen=1000)
        self.steps = {name: Series(self, name) for name in (*STAGES, layout.BETWEEN)}
        self._metrics = Series(self, layout.METRICS)
        self.latest: dict[str, float] = {}

    @classmethod
    def create(
        cls, run_folder: Path, process: dict[str, Any], max_disk: int, staged_in: Path | None = None
    ) -> "Writer":
        """Make a new process's folder, staged under `staged_in` if given. Raises OSError if it cannot be made."""
        folder = _make_process_folder(run_folder, process)
        if not staged_in:
            return cls(folder, max_disk)
        try:
            staged, copier = staging.stage(folder, staged_in)
        except OSError as error:
            writer = cls(folder, max_disk)
            writer.warn(f"cannot stage the record in {staged_in} ({error.strerror}).")
            return writer
        writer = cls(staged, max_disk)
        writer.event("copier", pid=copier, mark=birth_mark(copier))
        return writer

    @property
    def artifacts(self) -> Path:
        return self.folder.parents[2] / layout.ARTIFACTS

    def catch_up(self, patience: float = 2.0) -> bool:
        """Wait up to `patience` seconds for a staged record to be copied to the run folder.

        True if the run folder has all of the record, and so can be read without a long wait.
        """
        return staging.catch_up(self.folder, patience)

    def is_forked(self) -> bool:
        """Whether this is a forked child of the record's owner. A child must not write, and tells the user once."""
        forked = os.getpid() != self.pid
        if forked and self.pid:
            self.pid = 0  # so that this is said once
            say("what a forked child of the training process logs is not recorded.")
        return forked

    def event(self, kind: str, /, **fields: object) -> None:
        if self.is_forked():
            return
        if kind in ("crash", "end"):
            self._release_reserve()
        if kind == "crash":
            self._has_crashed = True
        if self.debugging:
            self.debug(f"{kind} {fields}")
        with self._lock:
            self._unwritten.append(layout.encode({"event": kind, "time": time.time(), **fields}))
            self.flush_events()

    def flush_events(self) -> None:
        """Append the waiting events to the journal. They are few and important, so on an error they wait in memory."""
        with self._lock:
            if not self._unwritten:
                return
            try:
                with (self.folder / layout.EVENTS_FILE).open("ab+", buffering=0) as file:
                    end = file.seek(0, os.SEEK_END)
                    last_line_is_torn = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
                    data = b"".join(self._unwritten)
                    if last_line_is_torn:
                        data = b"\n" + data
                    if file.write(data) != len(data):
                        file.truncate(end)
                        raise OSError("no space left on the device")
                self._unwritten.clear()
            except OSError as error:
                self.cannot_write(error)

    def metrics(self, values: dict[str, float], step: int, **fields: object) -> None:
        numbers = {name: layout.json_number(value) for name, value in values.items()}
        now = round(time.time(), 3)
        line = layout.encode({"time": now, "step": step, "values": numbers, **fields})
        if self.is_forked():
            return
        with self._lock:
            self.latest.update(values)
            self._metrics.append(line)

    def write_state(self) -> None:
        """Write a sign of life, with each metric's last value so that readers need not scan them all."""
        with self._lock:
            latest = {name: layout.json_number(value) for name, value in self.latest.items()}
            state = {
                "time": time.time(),
                "metrics": latest,
                "read_on": [self._metrics.index, self._metrics.size],  # the segment and offset of any newer metrics
            }
        try:
            files.write_atomically(self.folder / layout.STATE_FILE, layout.encode(state))
        except OSError as error:
            self.cannot_write(error)
        self.flush_events()

    def debug(self, message: str, limit: int = 300) -> None:
        if self.debugging:
            say(f"[{time.time() % 1000:07.3f} rank {self.folder.parent.name}] {message[:limit]}")

    def warn(self, message: str, is_vital: bool = False) -> None:
        """Tell the user once, and keep it for the summary. The limit on warnings spares one that `is_vital`."""
        if (is_vital or self._warnings < _MAX_WARNINGS) and self._first_time(message):
            self._warnings += 1
            say(message)
            self.event("warning", message=redact(message))

    def blame(self, plugin: str, message: str, error: BaseException | None = None) -> None:
        """Like `warn`, for a plugin's fault. Only its first few different ones are reported."""
        is_news = self._is_new_fault(plugin, message)
        if not (is_news or self.debugging):
            return  # as for each retry of a sink that is down
        stack = redact("".join(traceback.format_exception(error))[-20_000:]) if error else ""
        self.debug(f"{plugin}: {stack or message}", limit=21_000)
        if is_news:
            say(f"{plugin}: {message[:1000]}")
            self.event("plugin_error", plugin=plugin, message=redact(message)[:1000], stack=stack)

    def _is_new_fault(self, plugin: str, message: str) -> bool:
        """Whether the fault is new, and among the plugin's first few. Messages that differ only in numbers are one."""
        wording = re.sub(r"0x\w+|\d+", "", message)[:80]
        if not self._first_time(f"{plugin} {wording}"):
            return False
        # Each fault uses up the first of the plugin's numbers that is still free.
        return any(self._first_time(f"{plugin} {number}") for number in range(_MAX_FAULTS))

    def cannot_write(self, error: OSError) -> None:
        reraise_if_from_handler(error)
        if self._first_time("cannot write"):
            problem = f"cannot write to {self.folder.parents[2]} ({error.strerror or error})."
            outcome = "Its record" if self.job_has_ended else "The job goes on, and its record"
            self.warn(f"{problem} {outcome} will have gaps.", is_vital=True)

    def admit_artifact(self, size: int) -> bool:
        """Count an artifact's bytes against `max_disk`. False, with a warning, if there is no room for them.

        Artifacts leave a share of `max_disk` to the steps. After a crash they may use that too, for its evidence.
        """
        allowed = self._max_disk * (1 if self._has_crashed else _ARTIFACT_SHARE)
        if size > allowed:
            most = format_bytes(allowed)
            self.warn(f"an artifact of over {most} is left out, as FKAT_MAX_DISK has no room for it.")
            return False
        with self._lock:
            if self._artifact_bytes + size <= allowed:
                self._artifact_bytes += size
                return True
            self.full = True
        self._warn_of_cap("no more profiles are kept")
        return False

    def retire(self, segment: Path, size: int) -> None:
        """Count a closed segment, and drop the oldest if they exceed the cap, or half of what the disk has for us."""
        with self._lock:
            self._retired.append((segment, size))
            self._retired_bytes += size
            if self.closed:
                return
            consequence = "the oldest steps and metrics are dropped"
            room_under_cap = self._max_disk - self._artifact_bytes - 4 * self.segment_bytes
            if self._drop_oldest(room_under_cap):
                self._warn_of_cap(consequence)
            room_on_disk = self._retired_bytes + room.disk(self.folder)
            if self._drop_oldest(room_on_disk / 2):
                self.warn(f"the disk is nearly full, so {consequence}.", is_vital=True)

    def _drop_oldest(self, allowed: float) -> bool:
        """Drop closed segments until they come to no more bytes than this. False if none had to go."""
        count = len(self._retired)
        while self._retired_bytes > allowed and len(self._retired) > 1:
            oldest, size = self._retired.popleft()
            self._retired_bytes -= size
            with contextlib.suppress(OSError):
                oldest.unlink()
        return len(self._retired) < count

    def discard(self) -> None:
        """Remove the record of a process that turned out to belong to another run.

        The run folder goes too if nothing else is in it. It may be where the job keeps files of its own.
        """
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.parent.rmdir()
            (self.run_folder / layout.RANKS).rmdir()
            if not any(self.run_folder.glob(f"{layout.SUBPROCESSES}/*")):
                (self.run_folder / layout.RUN_FILE).unlink()
                self.run_folder.rmdir()

    def _release_reserve(self) -> None:
        """Delete the reserve file, so that a full disk has room for the event of a crash or of the end."""
        with contextlib.suppress(OSError):
            (self.folder / layout.RESERVE).unlink()

    def close(self, patience: float | None = None) -> None:
        """Stop writing steps and metrics.

        Give `patience` if nobody will write after us. A staged record then gets that many seconds for its last copy.
        """
        with self._lock:
            self.closed = True
            for series in (*self.steps.values(), self._metrics):
                series.close()
        if patience is not None:
            if not staging.catch_up(self.folder, patience, staging.DONE):
                problem = f"{self.run_folder} is slow to answer, or full."
                say(f"{problem} A process stays to copy {self.folder}.")
            self.folder = self.target

    def disown(self) -> None:
        """Stop writing, in a forked child. The lock may have been held by a thread that is not here."""
        self._lock = threading.RLock()
        self.closed = True
        for series in self.steps.values():
            series.close()

    def _warn_of_cap(self, consequence: str) -> None:
        cap = format_bytes(self._max_disk)
        self.warn(f"the run folder has reached FKAT_MAX_DISK={cap}: {consequence}.", is_vital=True)

    def _first_time(self, key: str) -> bool:
        with self._lock:
            if key in self._said or len(self._said) > 10 * _MAX_WARNINGS:
                return False
            self._said.add(key)
            return True
