"""Decides when to stop, and ends a rank that is stuck."""

import ast
import contextlib
import math
import os
import signal
import time

import attrs

from fkat_core import Location, Process, Run, Seconds, StandAside, Stop, Window, format_seconds, hookimpl, option
from fkat_shutdown import _torchrun
from fkat_shutdown._checkpoint import Checkpoint

STOPPING = "SHUTTING_DOWN"
FINISHED = "JOB_FINISHED"
_NOT_A_REQUEST = {STOPPING.lower(), FINISHED.lower(), "", "false", "no", "off", "0"}
_CHECKPOINT_PATIENCE = 10  # times the grace
_SHARE_OF_TORCHRUNS = 2 / 3  # the most that the grace may take of torchrun's wait before it kills
_UNUSABLE_SIGNALS = (
    "SIGKILL",
    "SIGSTOP",
    "SIGSEGV",
    "SIGBUS",
    "SIGABRT",
    "SIGCHLD",
    "SIGFPE",
    "SIGILL",
)


def _signal(name: str) -> signal.Signals:
    name = name.upper()
    full_name = f"SIG{name.removeprefix('SIG')}"
    try:
        found = signal.Signals(int(name)) if name.isdecimal() else signal.Signals[full_name]
    except (KeyError, ValueError):
        problem = f'signals has the unknown name "{name}". Usual ones are SIGTERM and SIGUSR1.'
        raise ValueError(problem) from None
    if found.name in _UNUSABLE_SIGNALS:
        raise ValueError(f"signals cannot include {found.name}")
    return found


class Shutdown:
    """Stops all ranks after the same step, with one checkpoint.

    It acts on SIGTERM, `fkat stop`, a tracker's tag, a schedule, a time limit or a warning signal.
    """

    default_schedule = "never"

    @attrs.frozen
    class Options:
        """The plugin's settings."""

        signals: tuple[str, ...] = option(
            (),
            "Warning signals that stop the run as well, such as SIGUSR1",
        )
        sigterm: bool = option(True, "Stop cleanly on SIGTERM, and then exit with 143")
        time_limit: Seconds | None = option(None, "Stop when the process has run this long")
        grace: Seconds = option(
            60.0, "A rank that makes no progress for this long after a request is ended", minimum=0.1
        )
        checkpoint: bool = option(True, "Write a checkpoint")
        dir: Location | None = option(
            None, "A folder or URL for it; by default the run folder, from which sinks copy it"
        )
        to_trackers: bool = option(
            False,
            "Send it from the run folder to MLflow, W&B and TensorBoard too",
        )
        tag: str = option("shutdown", "The tracker's tag that asks for a stop")
        info_tag: str = option(
            "shutdown_info",
            "The tag that says why: a list of dicts whose last has Strategy",
        )
        poll_interval: Seconds | None = option(
            None, "Between looks at the tracker's tags; by default SHUTDOWN_DETECTION_INTERVAL, or 10 s", minimum=0.05
        )

        def __attrs_post_init__(self) -> None:
            for name in self.signals:
                _signal(name)

    def __init__(self, options: Options) -> None:
        self._options = options
        self._progress: object = None
        self._progress_at = 0.0

    @hookimpl
    def on_start(self, run: Run) -> None:
        options = self._options
        self._kill_after = _torchrun.patience() or math.inf
        # A stuck rank has to record where it is before torchrun kills it.
        self._grace = min(options.grace, _SHARE_OF_TORCHRUNS * self._kill_after)
        signals = [_signal(name) for name in options.signals]
        if options.sigterm:
            signals.insert(0, signal.SIGTERM)
        run.stop_on_signals(signals, self._grace)
        run.watch_tags(options.poll_interval or _interval_from_environment(run))
        self._deadline = math.inf
        if options.time_limit:
            self._deadline = Process(run.process_folder).started + options.time_limit
        self._checkpoint = Checkpoint(run, options.dir, options.to_trackers)
        if options.checkpoint:
            self._checkpoint.check_url()
        interval = min(max(self._grace / 4, 0.1), 1.0)
        run.every(interval, lambda: self._look(run), own_thread=False)

    @hookimpl
    def on_schedule_fire(self, run: Run, window: Window) -> None:
        if window.reason == "request":
            raise StandAside("`fkat profile` has nothing to record here. `fkat stop` stops the run.")
        self._request(run, "its schedule")

    @hookimpl
    def on_stop(self, run: Run) -> None:
        self._announce(run)
        if self._options.checkpoint and run.bridge.can_checkpoint:
            with run.phase("checkpoint"):
                self._checkpoint.save()

    @hookimpl
    def on_finish(self, run: Run) -> None:
        if run.rank == 0 and run.status != "failed" and (run.step or run.stop_request):
            run.set_tags({self._options.tag: FINISHED})

    def _look(self, run: Run) -> None:
        if run.stop_request:
            self._announce(run)
            self._end_if_stuck(run, run.stop_request)
            return
        self._progress = None
        tag = run.tags.get(self._options.tag) if run.rank == 0 else None
        if tag is not None and tag.strip().lower() not in _NOT_A_REQUEST:
            strategy = _strategy(run.tags.get(self._options.info_tag, ""))
            reason = f"the tag {self._options.tag}"
            if strategy:
                reason += f", with the strategy {strategy}"
            self._request(run, reason)
        elif time.time() > self._deadline and run.stage:
            limit = format_seconds(self._options.time_limit or 0)
            self._request(run, f"its time limit of {limit}")

    def _request(self, run: Run, reason: str) -> None:
        if run.bridge.can_stop:
            run.request_stop(reason)
        else:
            run.warn(f"{reason} asks for a stop, but this loop cannot be stopped. Drive it with `run.steps`.")

    def _announce(self, run: Run) -> None:
        if run.rank == 0:
            run.set_tags({self._options.tag: STOPPING})

    def _end_if_stuck(self, run: Run, stop: Stop) -> None:
        now = time.monotonic()
        activity = run.activity()
        progress = activity.stage, activity.step, activity.phase
        if progress != self._progress:
            self._progress = progress
            self._progress_at = now
        silence = now - self._progress_at
        if not stop.exit_code:  # no deadline forces it, so a step that is long but still moves is waited for
            silence = min(silence, run.seconds_still)
        is_saving = activity.phase == "checkpoint"
        # Once training has stopped, the rest of the script is the user's, unless SIGTERM wants it gone.
        if not stop.exit_code and not is_saving and (run.should_stop or activity.stage is None):
            return
        if stop.signal and is_saving and silence > self._kill_after / 2 and run.rank == 0:
            run.warn(
                f"torchrun kills the job {format_seconds(self._kill_after)} after the signal, and the checkpoint is "
                "not written yet. Its --shutdown-timeout allows more."
            )
        grace = self._grace if stop.signal else self._options.grace
        if is_saving or run.should_stop:
            grace = self._options.grace * _CHECKPOINT_PATIENCE
        if silence > grace and not run.crash:
            why = f"no progress for {format_seconds(grace)} after a request to stop ({stop.reason})"
            run.abort(why, stop.exit_code or 1)


def _interval_from_environment(run: Run) -> float:
    text = os.environ.get("SHUTDOWN_DETECTION_INTERVAL", "").strip()
    with contextlib.suppress(ValueError):
        seconds = float(text or 10)
        if 0 < seconds < math.inf:
            return max(seconds, 0.05)
    run.warn(f'SHUTDOWN_DETECTION_INTERVAL="{text}" is not a number of seconds, so 10 is used.')
    return 10.0


def _strategy(info: str) -> str | None:
    try:
        entries = ast.literal_eval(info.strip()[:10_000])
        return str(entries[-1]["Strategy"])[:200]
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        return None
