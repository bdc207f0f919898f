"""Turns closed windows into artifacts: runs their reports one at a time, then publishes the files."""

import contextlib
import json
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fkat_core._delivery import report_process
from fkat_core._plugins.manager import Plugins
from fkat_core._store import layout
from fkat_core._store.record import Record
from fkat_core._system.files import copy_atomically
from fkat_core._system.helpers import Helper
from fkat_core._system.processes import await_readable, child_environment
from fkat_core._system.threads import start_thread
from fkat_core._text.messages import say
from fkat_core._window import Capture

_MAX_BACKLOG = 64
_REPORT_TIME_LIMIT = 900.0
_LINGER = 1.0  # seconds to wait for the next window, before the thread and the process end
_UNASKED_PATIENCE = 1.0  # at exit, for reports that nobody asked for
_POSTPONED_FOR = 60.0  # seconds of the run, as reports take about a second of CPU for each profiler
_LATE = "was cut short at exit, and is left for `fkat report`"


class Reporter:
    """A queue of windows, with a thread and a process that exist only while it has any."""

    def __init__(self, record: Record, plugins: Plugins, clock: Callable[[], float]) -> None:
        self._writer = record.writer
        self._record = record
        self._plugins = plugins
        self._queue: queue.SimpleQueue[Capture | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._process: Helper | None = None
        self._is_live = False
        self._patience = math.inf
        self._closed_at = math.inf
        self._last_stamp = 0
        self._awaited: set[Capture] = set()  # until their reports are made
        self._clock = clock
        self._postponed: list[Capture] = []
        self._postponed_until = clock() + _POSTPONED_FOR

    def start(self) -> None:
        self._is_live = True

    def has_room(self) -> bool:
        if self._queue.qsize() >= _MAX_BACKLOG:
            self._writer.warn(f"{_MAX_BACKLOG} windows are waiting for their reports, so new ones are skipped.")
            return False
        return not self._writer.full

    def submit(self, window: Capture) -> None:
        if not window.has_folder:
            return
        with contextlib.suppress(OSError):
            window.save()
        with self._lock:
            if self._can_wait(window):
                self._postponed.append(window)
            else:
                self._enqueue(window)

    def take_up_postponed(self) -> None:
        """Queue the postponed windows once they may wait no longer. A timer calls this.

        If the run ends first, `salvage` publishes their raw files, and `fkat report` makes their reports.
        """
        if not self._postponed or self._may_postpone():
            return
        with self._lock:
            while self._postponed:
                self._enqueue(self._postponed.pop(0))

    def _can_wait(self, window: Capture) -> bool:
        """Whether this window's reports can be postponed.

        A short job should not pay for the reports of a default window, which nobody may ever open.
        """
        is_default = window.allowance is not None and not window.is_awaited
        return is_default and bool(window.reports) and self._may_postpone()

    def _may_postpone(self) -> bool:
        return self._clock() < self._postponed_until and not self._plugins.sinks()

    def _enqueue(self, window: Capture) -> None:
        if window.is_awaited:
            self._awaited.add(window)
        self._queue.put(window)
        with contextlib.suppress(RuntimeError):  # with no thread to be had, it is salvaged at exit
            self._thread = self._thread or start_thread("reports", self._work)

    def close(self, patience: float) -> None:
        """Wait for the queued reports: up to `patience` seconds if they were asked for, and briefly if not.

        After that, the windows' files are published as they are, and their reports are left for a later `make`.
        """
        self._patience = min(patience, self._patience)
        self._closed_at = time.monotonic()
        with self._lock:
            self._postponed.clear()
        self._queue.put(None)
        thread = self._thread
        if thread:
            thread.join(_UNASKED_PATIENCE + 0.5)
            if self._awaited:
                say(f"waiting up to {self._patience:g} s for the profilers' reports that were asked for.")
            thread.join(patience + 5)  # other captures are only published by now
        with contextlib.suppress(OSError):
            (self._writer.folder / layout.CAPTURES).rmdir()

    def give_up(self) -> None:
        """Stop `close` from waiting for reports. It is safe in a signal handler."""
        self._patience = 0

    def leftovers(self) -> list[Capture]:
        return Capture.all_in(self._writer.folder / layout.CAPTURES)

    def salvage(self, step: int) -> None:
        """Publish the raw files of the windows that were left open or waiting when the process ended or died.

        `step` is the training step in which that happened.
        """
        for window in self.leftovers():
            if window.whole is None and not window.batches and not window.steps and window.stage == "train":
                window.last_step = max(step, window.first_step)
                window.last = window.reason == "continuous"
            with contextlib.suppress(OSError, ValueError):
                window.drop_half_written()
                if not window.stamp:
                    self._publish(window)

    def make(self, window: Capture) -> None:
        """Make as many of the window's reports as there is time for, and publish the files that it has then."""
        raw = window.files()
        try:
            if window.reports:
                window.save()  # which notes the files that are no report's
            while window.reports and self._make_report(window, window.reports[0]):
                del window.reports[0]
                window.save()
            if window.stamp:  # it was published raw before
                for superseded in raw - window.files():
                    self._record.remove_artifact(f"{window.plugin}/{self._name(window, superseded)}")
            self._publish(window)
        except OSError as error:
            self._writer.cannot_write(error)

    def end_process(self) -> None:
        process = self._process
        self._process = None
        if process:
            process.end()

    def _work(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                while window := self._queue.get(timeout=_LINGER):
                    self.make(window)
                    self._awaited.discard(window)
            self.end_process()
            with self._lock:
                if self._queue.empty():
                    self._thread = None
                    return

    def _is_late(self, window: Capture) -> bool:
        patience = self._patience if window.is_awaited else min(self._patience, _UNASKED_PATIENCE)
        return time.monotonic() > self._closed_at + patience

    def _make_report(self, window: Capture, report: dict[str, Any]) -> bool:
        """Make one report, and blame its plugin if it fails. False if time ran out at exit, so it is left for later."""
        self._writer.debug(f"{window.plugin} makes the report {report['function']}")
        problem = _LATE if self._is_late(window) else self._run(window, report)
        if problem:
            window.drop_half_written()
        if problem and (problem != _LATE or window.is_awaited):
            self._writer.blame(window.plugin, f"{report['function']} {problem}. The raw capture is kept.")
        return problem != _LATE

    def _run(self, window: Capture, report: dict[str, Any]) -> str | None:
        """Have the report process make one report. Returns what went wrong, or None."""
        job = window.folder / ".job.json"
        output_file = window.folder / report_process.OUTPUT
        job.write_bytes(layout.encode(report))
        with output_file.open("w+b") as output:
            limit = time.monotonic() + _REPORT_TIME_LIMIT
            status = self._ask(job, lambda: self._is_late(window) or time.monotonic() > limit)
            if status is None:
                return _LATE if self._is_late(window) else f"took over {_REPORT_TIME_LIMIT:.0f} s"
            output.seek(max(output.seek(0, os.SEEK_END) - 500, 0))
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        job.unlink()
        output_file.unlink()
        return f"failed: {last_line or f'exit status {status}'}" if status else None

    def _ask(self, job: Path, is_overdue: Callable[[], bool]) -> int | None:
        """The report's exit status, or None if it was cut short."""
        if self._process is None:
            command = [sys.executable, "-X", "utf8", "-P", "-m", report_process.__name__, str(os.getpid())]
            self._process = Helper(command, child_environment(), has_pipes=True, niceness=10)
        process = self._process
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(str(job)).encode() + b"\n")
            process.stdin.flush()
        while not await_readable(process.stdout.fileno(), 0.1):
            if is_overdue():
                self.end_process()
                return None
        answer = process.stdout.readline()
        if answer:
            return int(answer)
        self.end_process()
        return process.status or 1

    def _name(self, window: Capture, path: Path) -> str:
        # One folder for a window's ranks and `worker.digits.name` files: what TensorBoard and HTA expect.
        place = f"{window.stage}-step{window.last_step}" + ("-last" if window.last else "")
        return f"{place}/rank{self._record.rank}.{window.stamp}.{path.name}"

    def _publish(self, window: Capture) -> None:
        if not window.stamp:
            window.stamp = max(time.time_ns() // 1_000_000, self._last_stamp + 1)
        self._last_stamp = window.stamp
        for path in sorted(window.files()):
            key = layout.checked_key(f"{window.plugin}/{self._name(window, path)}")
            target = self._writer.artifacts / key
            is_published = target.exists() and target.samefile(path)
            if is_published or not self._writer.admit_artifact(path.stat().st_size):
                continue
            copy_atomically(path, target, link=True)
            artifact = self._record.list_artifact(key, window.plugin, window.stage, window.last_step)
            if self._is_live:  # or the process is dead, and these plugins never started
                self._plugins.call("on_artifact", artifact=artifact)
            if window.output_dir:
                self._copy(target, window.output_dir / self._name(window, path))
        if window.reports:
            window.save()
        else:
            window.remove()

    def _copy(self, source: Path, target: Path) -> None:
        try:
            copy_atomically(source, target)
        except OSError as error:
            self._writer.warn(f"cannot copy reports to {target.parents[1]} ({error.strerror}).")
