"""How the run is going in this process: running, stopped, failed or finished."""

import os
import socket
from typing import Any

import attrs

from fkat_core._engine.progress import Progress
from fkat_core._engine.requests import Requests
from fkat_core._engine.trials import RunTrials
from fkat_core._events import Crash, Stage, Status, Stop
from fkat_core._plugins.manager import Plugins
from fkat_core._store.process import Process
from fkat_core._store.record import Record
from fkat_core._summary import blame
from fkat_core._system.data_workers import fatal_stack
from fkat_core._system.stacks import format_stack, user_frame
from fkat_core._text.messages import name_step, say


class Outcome:
    """Records crashes, stops and recoveries, and tells the plugins of them."""

    def __init__(
        self, progress: Progress, record: Record, plugins: Plugins, requests: Requests, trials: RunTrials
    ) -> None:
        self.status: Status = "running"
        self.crash: Crash | None = None
        self.stop: Stop | None = None
        self.closing = False
        self._progress = progress
        self._record = record
        self._plugins = plugins
        self._requests = requests
        self._trials = trials
        self._signals = requests.signals
        self._was_stopped = False

    def restore(self, process: Process) -> None:
        self.crash = process.crash
        self.closing = True
        if process.alive:
            return
        end = process.last_event("end")
        if end:
            self.status = end["status"]
        elif process.stop and not self.crash:
            self.status = "stopped"
        else:
            self.status = "failed"

    def whereabouts(self) -> dict[str, Any]:
        """Return the current rank, step, stage and phase, as keyword arguments for a `Crash`."""
        now = self._progress.activity()
        phase = now.phase if now.stage else None
        return {"rank": self._record.rank, "step": now.step, "stage": now.stage, "phase": phase}

    def stage_started(self, stage: Stage) -> None:
        """Note that the script goes on: withdraw an earlier crash, and take over the signals that request a stop.

        A training stage also ends an earlier stop that the script has ignored, and may begin the next trial.
        """
        if stage == "train":
            self._trials.training_starts()
        if self.crash and not self.closing:
            self.recover()
        if self._was_stopped and not self.stop and stage == "train":
            self._was_stopped = False
            self._record.writer.event("resumed")
        bridge = self._progress.bridge
        if len(self._progress.open_stages) == 1 and bridge and bridge.can_stop:
            self._signals.arm()

    def recover(self, cause: str | None = None) -> None:
        self.crash = None
        self.status = "running"
        details = {"cause": cause} if cause else {}
        self._record.writer.event("recovered", **details)
        self._plugins.call("on_recover")

    def stages_ended(self) -> None:
        if self._signals.caught == "SIGTERM":
            self._record_stop(Stop("SIGTERM", self._record.rank, "SIGTERM"))  # too late for a vote, but it still counts
        # Once stopping, we keep the handler: launchers send SIGTERM to the rest when one rank has gone.
        if not (self.stop and self.stop.signal):
            self._signals.disarm()

    def obey(self, stop: Stop) -> None:
        """Record the stop, tell the plugins, and have the bridge halt. Every rank calls it after the same step."""
        if self.stop:
            return
        self._record_stop(stop)
        self._plugins.call("on_stop", stop=stop)
        if stop.signal:
            self._signals.run_deferred_handler(stop.signal)
        if self._progress.bridge:
            self._progress.bridge.halt(self.stop or stop)

    def carry_on(self) -> None:
        self._signals.disarm()
        self._signals.caught = None
        self._requests.stop_heard = None
        self.stop = None

    def crash_from(self, error: BaseException, signal: str | None = None) -> Crash | None:
        """Describe the exception as a `Crash`. Return None for a `SystemExit` with status 0 or after a stop.

        `signal` names the signal that caused the exception. With one, the result is always a crash.
        """
        if isinstance(error, SystemExit) and not signal and (error.code in (None, 0) or self.stop):
            return None
        crash = blame.from_exception(error, **self.whereabouts())
        if "DataLoader worker" in crash.message or crash.phase == "input":
            crash = self._with_dead_worker(crash)
        if signal:
            return attrs.evolve(crash, cause="terminated", message=f"ended by {signal}", signal=signal, exit_code=None)
        return blame.inspected(crash, error, self._plugins)

    def _with_dead_worker(self, crash: Crash) -> Crash:
        """Add the stack of a DataLoader worker that has died, if there is one, to the crash.

        The rank may learn of that death by any error, such as an EOFError for a batch that the worker was sending.
        """
        frames = fatal_stack(self._record.writer.folder)
        if not frames:
            return crash
        own = user_frame(frames)
        is_named = "DataLoader worker" in crash.message
        return attrs.evolve(
            crash,
            message=crash.message if is_named else f"{crash.message}, as a DataLoader worker has exited unexpectedly",
            stack=f"{crash.stack}In the DataLoader worker:\n{format_stack(frames)}",
            location=own.location if own else crash.location,
        )

    def record_crash(self, crash: Crash) -> None:
        self.crash = attrs.evolve(crash, host=socket.gethostname(), pid=os.getpid())
        self.status = "failed"
        self._record.writer.event("crash", **attrs.asdict(self.crash))

    def close(self, left_at: dict[str, Any]) -> None:
        if self.crash:
            self.status = "failed"
        elif self._was_stopped:
            self.status = "stopped"
        else:
            self.status = "finished"
        self.closing = True
        self._record.writer.event("closing", status=self.status, **left_at)

    def _record_stop(self, stop: Stop) -> None:
        if self._signals.caught == "SIGTERM":
            stop = attrs.evolve(stop, signal="SIGTERM")
        # A stop is recorded once, and again if SIGTERM comes on top of another reason.
        if self.stop and (self.stop.signal == "SIGTERM" or stop.signal != "SIGTERM"):
            return
        self.stop = stop
        self._was_stopped = True
        now = self._progress.activity()
        self._record.writer.event("stop", **attrs.asdict(stop), step=now.step, stage=now.stage)
        if self._record.rank == 0:
            say(f"stopping after {name_step(now.step, now.stage)} ({stop.reason}).")
