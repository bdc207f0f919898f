"""Rank 0's progress, which stands for the job's."""

import functools
import threading
import time

from fkat_core import Run
from fkat_prometheus._attempts import Attempts
from fkat_prometheus._series import Group, Sample, unlabelled
from fkat_prometheus._tally import STAGES, Tally

_STATES = ("starting", "running", "idle", "finished", "stopped", "failed")
_READ_EVERY = 0.5


class LiveProgress:
    """Follows the steps of this process, and says when its progress is due to be sent. Make it in `on_start`."""

    def __init__(self, run: Run, interval: float) -> None:
        self._run = run
        self._interval = interval
        self._feed = run.step_feed()
        self._tally = Tally()
        self._lock = threading.Lock()
        self._told: tuple[str, bool] | None = None
        self._due = 0.0
        # The feed would overflow while the sink's thread waits for a gateway.
        run.every(_READ_EVERY, self._read, own_thread=False)

    def news(self) -> list[Group]:
        run = self._run
        is_last = run.closing  # asked first, so that the last figures have every step
        self._read()
        with self._lock:
            state = self._state()
            samples = self._tally.samples(run.world_size)
            last_step = self._tally.last_time
        if (state, is_last) == self._told and time.monotonic() < self._due:
            return []
        self._told = (state, is_last)
        self._due = time.monotonic() + self._interval
        now = time.time()
        progressed = max(last_step or 0, int(now - run.seconds_still))
        return [_group(run, self._attempts, state, samples, heartbeat=now, progressed=progressed)]

    @functools.cached_property
    def _attempts(self) -> Attempts:
        return Attempts(self._run)

    def _read(self) -> None:
        with self._lock:
            self._tally.add_steps(self._feed.table())
            self._tally.add_time(self._feed.time_outside_steps())

    def _state(self) -> str:
        run = self._run
        steps = self._tally.steps
        if run.status != "running":
            return run.status
        # Lightning validates a little before its first step, which may still have to compile.
        if not any(steps.values()) or (run.stage == "train" and not steps["train"]):
            return "starting"
        return "idle" if run.is_idle else "running"


def recorded_progress(run: Run, attempts: Attempts) -> Group:
    """The progress of a process that is dead or frozen, read from the run folder."""
    process = attempts.own
    tally = Tally()
    for stage in STAGES:
        for table in process.steps(stage):
            tally.add_steps(table)
    for table in process.steps("between"):
        tally.add_time(table.time_spent())
    progressed = tally.last_time or process.opened
    if run.status == "running":  # its journal's last line is the watcher's, and so no sign of life
        state = "running" if tally.last_time else "starting"
        heartbeat = progressed
    else:
        state = run.status
        ended = process.last_event("end", "dead")
        heartbeat = ended["time"] if ended else process.last_seen
    return _group(run, attempts, state, tally.samples(run.world_size), heartbeat, progressed)


def _group(
    run: Run,
    attempts: Attempts,
    state: str,
    sums: list[Sample],
    heartbeat: float,
    progressed: float,
) -> Group:
    states = [Sample("fkat_run_state", {"state": name}, int(name == state)) for name in _STATES]
    figures = unlabelled(
        # Until a restart has loaded its checkpoint, the step is the one reached before.
        fkat_step=run.step or attempts.step_reached_before(),
        fkat_ranks=run.world_size,
        fkat_restarts_total=len(attempts.earlier),
        fkat_start_timestamp_seconds=attempts.own.started,
        fkat_heartbeat_timestamp_seconds=heartbeat,
        fkat_last_progress_timestamp_seconds=progressed,
    )
    return Group({}, states + figures + sums)
