"""The process that follows this one from outside. A plugin brings its program, and we start and end it."""

import contextlib
import json
import os
import weakref
from collections.abc import Iterable
from typing import Any

from fkat_core._bridge import Bridge
from fkat_core._engine.progress import Progress
from fkat_core._events import PHASES, STAGES
from fkat_core._runtime.heartbeat import Heartbeat
from fkat_core._store import layout
from fkat_core._store.record import Record
from fkat_core._system import processes
from fkat_core._system.helpers import Helper
from fkat_core._system.lifeline import Lifeline
from fkat_core._system.shared_state import EXIT_CODE, FIELDS, STACK_BYTES, SharedState
from fkat_core._system.stacks import Frame
from fkat_core._system.wrapping import wrap

_PULSE, _LOSSES, _LIFELINE, _PIDFD = range(3, 7)  # the descriptors that it gets


class Watcher:
    """Starts the watcher process, and leaves it what it needs to explain a death or a hang."""

    def __init__(self, progress: Progress, record: Record, shared: SharedState, heartbeat: Heartbeat) -> None:
        self._progress = progress
        self._record = record
        self._shared = shared
        self._heartbeat = heartbeat
        self._process: Helper | None = None
        self._patches = contextlib.ExitStack()
        self._loop_lines = record.writer.folder / layout.LOOP_LINES
        self._bridge_with_loops: weakref.ref[Bridge] | None = None

    def start(self, command: list[str]) -> None:
        writer = self._record.writer
        pidfd = processes.own_pidfd()  # here, as we may be dead before the watcher is up
        lifeline = Lifeline()
        self._patches.callback(lifeline.release)
        descriptors = {
            _PULSE: self._shared.descriptor,
            _LOSSES: self._record.last_losses.descriptor,
            _LIFELINE: lifeline.descriptor,
        }
        if pidfd:
            descriptors[_PIDFD] = pidfd
        target = {
            "pidfd": _PIDFD if pidfd else None,
            "pid": os.getpid(),
            "mark": processes.birth_mark(os.getpid()),
            "lifeline": _LIFELINE,
            "losses": _LOSSES,
            "rank": self._record.rank,
            "folder": str(writer.folder),
            "pulse": _PULSE,
            "pulse_fields": FIELDS,
            "pulse_stack_bytes": STACK_BYTES,
            "stages": STAGES,
            "phases": PHASES,
            "stacks": str(writer.folder / layout.STACKS_FILE),
            "loop_lines": str(self._loop_lines),
            "thread": self._progress.thread,
            **self._heartbeat.how_to_dump_stacks(),
        }
        self._process = Helper(
            [*command, json.dumps(target)], processes.child_environment(), descriptors=descriptors, own_session=True
        )
        if pidfd:
            os.close(pidfd)
        self._note_abrupt_exits()
        self._heartbeat.chores.append(self._forget_earlier_loops)
        self._patches.callback(self._forget_loops)
        self._heartbeat.dumps.dump_when_fatal()
        self._heartbeat.keep_last_stack()
        writer.event("watcher", pid=self._process.pid, mark=self._process.mark)

    def keep_loop_lines(self, lines: Iterable[Frame]) -> None:
        """Write the source lines of the bridge's loops to a file for the watcher, in the format of a stack dump."""
        text = "".join(f'File "{file}", line {line} in {function}\n' for file, line, function in lines)
        if self._process and self._progress.bridge and text:
            self._bridge_with_loops = weakref.ref(self._progress.bridge)
            with contextlib.suppress(OSError):
                self._loop_lines.write_text(text, "ascii", "backslashreplace")
        else:
            self._forget_loops()

    def _forget_earlier_loops(self) -> None:
        """Delete the loop lines if they came from another bridge than the one that drives now."""
        if self._bridge_with_loops and self._bridge_with_loops() is not self._progress.bridge:
            self._forget_loops()

    def _forget_loops(self) -> None:
        if self._bridge_with_loops:
            self._bridge_with_loops = None
            with contextlib.suppress(OSError):
                self._loop_lines.unlink()

    def _note_abrupt_exits(self) -> None:
        """Have `os._exit` leave its status for the watcher. Before Linux 6.15, only a parent can be sure of it."""
        pid = os.getpid()

        def note(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            status = args[0] if args else kwargs.get("status")
            if os.getpid() == pid and isinstance(status, int):
                self._shared.values[EXIT_CODE] = status & 0xFF

        self._patches.enter_context(wrap(os, "_exit", note))

    def end(self) -> None:
        if self._process:
            self._process.end()
        self._patches.close()
