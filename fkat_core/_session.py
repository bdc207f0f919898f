"""One process's part in a run: the parts wired together, started, and shut down in the right order."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from signal import SIGKILL
from typing import Any, NoReturn

import attrs

from fkat_core import _blame, _opening, _processes, _pulse, _steering, _vitals
from fkat_core._bridge import Bridge
from fkat_core._config import Settings
from fkat_core._control import Control
from fkat_core._driver import Driver
from fkat_core._events import PHASES, STAGES, Crash, Stage, Status, Stop
from fkat_core._guard import Plugin, Plugins
from fkat_core._loading import Loaded
from fkat_core._messages import describe, name_step, say
from fkat_core._publisher import Delivery, Publisher
from fkat_core._pulse import Pulse
from fkat_core._ranks import Place
from fkat_core._record import Record
from fkat_core._reporter import Reporter, child_environment
from fkat_core._scheduler import Scheduler
from fkat_core._stacks import current_frames, format_stack, frames_of, user_frame
from fkat_core._steering import Steering
from fkat_core._store import layout
from fkat_core._store.reader import Process
from fkat_core._store.writer import Writer
from fkat_core._termination import Signals, StackDumps
from fkat_core._timers import Timer
from fkat_core._window import Window

_HURRIED_REPORTS = 10.0  # after a signal, someone is waiting for the process to go
_TAG_INTERVAL = 5.0


class Session:
    """Building one starts nothing, so a dead process's session can be built again to deliver for it."""

    def __init__(
        self,
        run: object,
        settings: Settings,
        loaded: list[Loaded],
        place: Place,
        writer: Writer,
        run_number: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.place = place
        self.writer = writer
        self.status: Status = "running"
        self.crash: Crash | None = None
        self.stop: Stop | None = None
        self.closing = self.reopened = False
        self.pid = os.getpid()
        self.watcher: subprocess.Popen[bytes] | None = None
        self.timers: list[Timer] = []
        self.wake_watchers: list[Callable[[], object]] = []
        self.record = Record(writer, place.rank)
        self.plugins = Plugins(loaded, writer)
        self.pulse = Pulse()
        self.reporter = Reporter(writer, place.rank, self._list_artifact)
        self.control = Control(place, run_number, lambda message: self.steering.heard(message), writer.warn)
        self.scheduler = Scheduler(self.plugins.active(), place, writer, self.reporter, self._fire, clock())
        self.driver = Driver(self, writer, self.scheduler, self.control, self.pulse, clock)
        self.steering: Steering = Steering(place, self.control, self.driver, self.scheduler, self.record, writer)
        self.signals = Signals(self.pulse, lambda name: self.steering.request_stop(name, name))
        self.tag_interval = _TAG_INTERVAL if self.scheduler.waits_for_tags else None
        self._run = run
        self._was_stopped = False
        self._own_timers: list[Timer] = []
        self._ending = threading.Lock()

    def start(self) -> None:
        self.dumps = StackDumps(self.writer.folder / layout.STACKS_FILE)
        self._vitals = _vitals.Vitals(self.driver, self.writer, self.record, self.pulse, self.signals, self.dumps)
        self._ticking = self._chore("vitals", _vitals.INTERVAL, self._vitals.tick)
        self._polling = self._chore("control", _steering.POLL_INTERVAL, self._poll)
        self.control.wake = self._polling.trigger
        self.control.poll()
        self.reporter.start()
        self.plugins.hook.on_start(run=self._run)
        active = self.plugins.active()
        self.writer.event(
            "plugins",
            active=[plugin.name for plugin in active],
            sinks=[plugin.name for plugin in active if plugin.is_sink],
            dump_signal=self.dumps.signal,
            dump_thread=self._polling.native_id,
        )
        self.start_publisher(done=set())
        self.driver._on_batch = self.plugins.direct_caller("on_batch", self._run)
        self.driver._on_step = self.plugins.direct_caller("on_step", self._run)

    def restore(self, process: Process) -> None:
        """Take on what a process had recorded, to act for it."""
        end = process.last_event("end")
        self.reopened = self.closing = True
        self.crash = process.crash
        if not process.alive:
            self.status = end["status"] if end else "stopped" if process.stop and not self.crash else "failed"
        self.driver.resume(process.last_step or 0)
        self.record.tags = process.tags
        self.record.artifacts = {artifact.key: artifact for artifact in process.artifacts}
        self.record.shared = {event["key"]: event.get("value") for event in process.events("shared")}
        self.record.kept = set(self.record.shared)

    def start_publisher(self, done: set[str]) -> None:
        sinks = [plugin for plugin in self.plugins.active() if plugin.is_sink]
        deliveries = [Delivery(sink, self._run, self.writer, self.place.rank, sink.name in done) for sink in sinks]
        self.publisher = Publisher(deliveries, self.steering.tracker_has)
        self.publisher.tag_interval = self.tag_interval if self.place.rank == 0 and not self.reopened else None
        self.publisher.start()

    def start_watcher(self, command: list[str]) -> None:
        pidfd = _processes.own_pidfd()  # here, as we may be dead before the watcher is up
        brief = {
            "pidfd": pidfd,
            "pid": self.pid,
            "rank": self.place.rank,
            "folder": str(self.writer.folder),
            "pulse": self.pulse.descriptor,
            "pulse_fields": _pulse.FIELDS,
            "pulse_stack_bytes": _pulse.STACK_BYTES,
            "stages": STAGES,
            "phases": PHASES,
            "stacks": str(self.writer.folder / layout.STACKS_FILE),
            "thread": self.driver._thread,
            "dump_signal": self.dumps.signal,
            "dump_thread": self._polling.native_id,
        }
        self.watcher = subprocess.Popen(
            [*command, json.dumps(brief)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # or whoever reads the job's output would wait for the watcher too
            stderr=subprocess.DEVNULL,
            pass_fds=[self.pulse.descriptor, *filter(None, [pidfd])],
            env=child_environment(),
            start_new_session=True,  # launchers signal the rank's whole process group
        )
        if pidfd:
            os.close(pidfd)
        self.dumps.dump_when_fatal()
        self._vitals.keep_last_stack()
        self.writer.event("watcher", pid=self.watcher.pid, mark=_processes.birth_mark(self.watcher.pid))

    def bridge_changed(self, bridge: Bridge | None) -> None:
        if bridge:
            self.signals.note_jobs_handlers()
            self.control.alone = bridge.single_process or self.place.world_size == 1

    def stage_started(self, stage: Stage, outermost: bool) -> None:
        if self.crash and not self.closing:
            self.crash, self.status = None, "running"
            self.writer.event("recovered")
            self.plugins.hook.on_recover(run=self._run)
        if self._was_stopped and not self.stop and stage == "train":
            self._was_stopped = False
            self.writer.event("resumed")
        if outermost and self.driver.bridge and self.driver.bridge.can_stop:
            self.signals.arm()
        self.plugins.hook.on_stage_start(run=self._run, stage=stage)

    def stage_ended(self, stage: Stage, outermost: bool) -> None:
        self.plugins.hook.on_stage_end(run=self._run, stage=stage)
        if outermost:
            self._vitals.log_step_times()
            if self.signals.caught == "SIGTERM":
                self._record_stop(Stop("SIGTERM", self.place.rank, "SIGTERM"))  # too late to agree, not to obey
            # Once stopping, we keep the handler: launchers send SIGTERM to the rest when one rank has gone.
            if not (self.stop and self.stop.signal):
                self.signals.disarm()

    def carry_on(self) -> None:
        self.signals.disarm()
        self.stop = self.steering.stop_heard = self.signals.caught = None

    def act_on_requests(self) -> None:
        self.driver.mark("wait")
        stop = self.steering.act()
        self.driver.mark("fkat")
        if stop and not self.stop:
            self._record_stop(stop)
            self.plugins.hook.on_stop(run=self._run, stop=stop)
            if stop.signal:
                self.signals.run_deferred_handler(stop.signal)
            if self.driver.bridge:
                self.driver.bridge.halt(self.stop or stop)

    def failed(self, error: BaseException, signal: str | None = None) -> None:
        is_exit = isinstance(error, SystemExit) and not signal
        if self.crash or self.closing:
            return
        if is_exit and (error.code in (None, 0) or self.stop):  # type: ignore[attr-defined]
            self.driver._abandon()
            return
        crash = _blame.from_exception(error, **self.whereabouts())
        if signal:
            crash = attrs.evolve(crash, cause="terminated", message=f"ended by {signal}", signal=signal, exit_code=None)
        self.crashed(crash)

    def crashed(self, crash: Crash) -> None:
        if self.crash or self.closing:
            return
        self._record_crash(crash)
        self.driver._abandon()
        self.signals.disarm()
        self.plugins.hook.on_crash(run=self._run, crash=self.crash)

    def abort(self, message: str, exit_code: int) -> NoReturn:
        """From a background thread: the training thread is stuck."""
        frames = frames_of(current_frames().get(self.driver._thread))
        own, heard = user_frame(frames), self.steering.stop_heard
        signal = "SIGTERM" if "SIGTERM" in (self.signals.caught, heard and heard.signal) else None
        self.dumps.dump()
        crash = Crash(
            "terminated" if signal else "hang",
            message=message,
            stack=format_stack(frames),
            location=own.location if own else None,
            signal=signal,
            exit_code=exit_code,
            stuck=True,
            **self.whereabouts(),
        )
        try:
            self._record_crash(crash)
            self.plugins.hook.on_crash(run=self._run, crash=self.crash)
            self.finish(aborting=True)
            _processes.kill_daemonic_children()
        finally:
            os._exit(exit_code)

    def finish(self, aborting: bool = False) -> None:
        if os.getpid() != self.pid or not self._ending.acquire(blocking=False):
            return
        left_at = self.whereabouts()
        if not aborting:
            if self.crash is None and self.driver._thread == threading.get_ident():
                self.driver.detach()
            self.driver._abandon()
        self.status = "failed" if self.crash else "stopped" if self._was_stopped else "finished"
        self.closing = True
        self.writer.event("closing", status=self.status, **left_at)
        for timer in self.timers:
            timer.cancel()
        self._vitals.log_step_times()
        self.plugins.hook.on_finish(run=self._run)
        try:
            self._drain(hurried=bool(self.crash and self.crash.signal) or bool(self.stop and self.stop.signal))
        finally:
            self._release(aborting)

    def close_publisher(self, finishes: bool = True) -> dict[str, str]:
        missing = self.publisher.close(self.settings.core.exit_deadline, finishes)
        for delivery in self.publisher.deliveries:
            name = delivery.sink.name
            if name in missing:
                self.writer.blame(name, f"{missing[name]}. `fkat sync` delivers the rest from the run folder.")
            elif finishes and not self.reopened:
                delivery.forget()
        return missing

    def after_fork(self) -> None:
        """In a forked child, which owns nothing of the run."""
        self.writer.closed = True
        if not self.closing:
            self.dumps.release()
            self.signals.after_fork()

    def _drain(self, hurried: bool) -> None:
        patience = self.settings.core.report_deadline
        self.reporter.close(min(patience, _HURRIED_REPORTS) if hurried else patience)
        self._ticking.cancel()
        self.reporter.salvage(self.driver._activity().step)
        self.dumps.remove_if_empty()
        self.writer.state()
        self.writer.event("end", status=self.status)
        self.close_publisher()
        self._polling.cancel()  # only now, as sinks share their runs' ids between ranks
        self.control.leave()
        if not self.crash:
            self._wait_for_child_ranks(patience + self.settings.core.exit_deadline)

    def _release(self, aborting: bool) -> None:
        for timer in self._own_timers:
            timer.cancel()
        if self.watcher and self.watcher.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self.watcher.pid, SIGKILL)
            self.watcher.wait()
        if not aborting:
            self.signals.disarm()
            self.dumps.release()
            self.writer.close()
            self.pulse.close()
            self.driver._pulse = self.pulse.values
            _opening.note_end_of_record()

    def _wait_for_child_ranks(self, patience: float) -> None:
        """Lightning's first rank starts the others and does not wait for them, but its caller waits for it."""
        if self.place.local_rank or self.place.world_size == 1:
            return
        ranks = self.writer.run_folder / layout.RANKS
        begun = time.monotonic()
        for rank in range(self.place.rank + 1, min(self.place.world_size, self.place.rank + 64)):
            children = [f for f in ranks.glob(f"{rank}/[!.]*") if Process(f).info.get("parent") == self.pid]
            if not children:
                return
            while (child := Process(max(children))).is_running:
                waited = time.monotonic() - begun
                if waited > (patience if child.last_event("closing") else 2):
                    break
                if child.last_event("end") and not (child.folder / layout.DELIVERED).exists():
                    break
                time.sleep(0.05)

    def _fire(self, plugin: Plugin, window: Window) -> AbstractContextManager[object] | None:
        def open_window() -> Any:
            if (context := plugin.call("on_schedule_fire", run=self._run, window=window)) is not None:
                context.__enter__()
            return context

        context: AbstractContextManager[object] | None = plugin.guard("on_schedule_fire", open_window)
        return context

    def _list_artifact(self, key: str, plugin: str, stage: Stage, step: int) -> None:
        artifact = self.record.list_artifact(key, plugin, stage, step)
        if not self.reopened:
            self.plugins.hook.on_artifact(run=self._run, artifact=artifact)

    def whereabouts(self) -> dict[str, Any]:
        now = self.driver._activity()
        return {
            "rank": self.place.rank,
            "step": now.step,
            "stage": now.stage,
            "phase": now.stage and now.phase,
        }

    def _record_crash(self, crash: Crash) -> None:
        crash = attrs.evolve(crash, host=socket.gethostname(), pid=self.pid)
        self.crash, self.status = crash, "failed"
        self.writer.event("crash", **attrs.asdict(crash))

    def _record_stop(self, stop: Stop) -> None:
        if self.signals.caught == "SIGTERM":
            stop = attrs.evolve(stop, signal="SIGTERM")
        if self.stop is None or (stop.signal == "SIGTERM" != self.stop.signal):
            self.stop, self._was_stopped = stop, True
            now = self.driver._activity()
            self.writer.event("stop", **attrs.asdict(stop), step=now.step, stage=now.stage)
            if self.place.rank == 0:
                say(f"stopping after {name_step(now.step, now.stage)} ({stop.reason}).")

    def on_wake(self) -> None:
        for watcher in self.wake_watchers:
            watcher()

    def _poll(self) -> None:
        self.steering.poll()
        self._polling.interval = self.steering.interval

    def _chore(self, name: str, interval: float, function: Callable[[], None]) -> Timer:
        def guarded() -> None:
            try:
                function()
            except Exception as error:
                self.writer.blame("core", f"error on its {name} thread: {describe(error)}", error)

        self._own_timers.append(Timer(name, interval, guarded, self.on_wake))
        return self._own_timers[-1]

    def discard(self) -> None:
        """Remove the record of a process that turned out to belong to another run."""
        shutil.rmtree(self.writer.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.writer.folder.parent.rmdir()
            (self.writer.run_folder / layout.RANKS).rmdir()
            shutil.rmtree(self.writer.run_folder)
