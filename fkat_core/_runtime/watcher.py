"""The process that follows this one from outside. A plugin brings its program, and we start and end it."""

import contextlib
import json
import os
import signal
import subprocess
from typing import Any

from fkat_core._engine.progress import Progress
from fkat_core._events import PHASES, STAGES
from fkat_core._runtime.heartbeat import Heartbeat
from fkat_core._store import layout
from fkat_core._store.record import Record
from fkat_core._system import processes
from fkat_core._system.shared_state import EXIT_CODE, FIELDS, STACK_BYTES, SharedState
from fkat_core._system.wrapping import wrap


class Watcher:
    def __init__(self, progress: Progress, record: Record, shared: SharedState, heartbeat: Heartbeat) -> None:
        self._progress = progress
        self._record = record
        self._shared = shared
        self._heartbeat = heartbeat
        self._process: subprocess.Popen[bytes] | None = None
        self._patches = contextlib.ExitStack()

    def start(self, command: list[str]) -> None:
        writer, pidfd = self._record.writer, processes.own_pidfd()  # here, as we may be dead before the watcher is up
        target = {
            "pidfd": pidfd,
            "pid": os.getpid(),
            "rank": self._record.rank,
            "folder": str(writer.folder),
            "pulse": self._shared.descriptor,
            "pulse_fields": FIELDS,
            "pulse_stack_bytes": STACK_BYTES,
            "stages": STAGES,
            "phases": PHASES,
            "stacks": str(writer.folder / layout.STACKS_FILE),
            "thread": self._progress.thread,
            **self._heartbeat.how_to_dump_stacks(),
        }
        self._process = subprocess.Popen(
            [*command, json.dumps(target)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # or whoever reads the job's output would wait for the watcher too
            stderr=subprocess.DEVNULL,
            pass_fds=[self._shared.descriptor, *filter(None, [pidfd])],
            env=processes.child_environment(),
            start_new_session=True,  # launchers signal the rank's whole process group
        )
        if pidfd:
            os.close(pidfd)
        self._note_abrupt_exits()
        self._heartbeat.dumps.dump_when_fatal()
        self._heartbeat.keep_last_stack()
        writer.event("watcher", pid=self._process.pid, mark=processes.birth_mark(self._process.pid))

    def _note_abrupt_exits(self) -> None:
        """Before Linux 6.15, only a process's parent can be sure of its status."""
        pid = os.getpid()

        def note(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            status = args[0] if args else kwargs.get("status")
            if os.getpid() == pid and isinstance(status, int):
                self._shared.values[EXIT_CODE] = status & 0xFF

        self._patches.enter_context(wrap(os, "_exit", note))

    def end(self) -> None:
        self._patches.close()
        if self._process and self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
