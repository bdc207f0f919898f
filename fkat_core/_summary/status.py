"""Whether a run is going, and if not, who ended it."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from fkat_core._events import Crash, Status
from fkat_core._plugins.guard import Plugin
from fkat_core._plugins.manager import Plugins
from fkat_core._store.events import from_event
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder
from fkat_core._summary import blame

_PATIENCE = 3.0  # how long a watcher may take to report, once another has


def settled(run: RunFolder) -> RunFolder:
    """The run, read again until the watchers of processes that have just died have reported, for up to 3 s."""
    deadline = time.monotonic() + _PATIENCE
    while any(process.awaits_watcher for process in run.ranks.values()):
        if time.monotonic() >= deadline:
            break
        time.sleep(0.05)
        run = RunFolder(run.path)
    return run


def newest_of(attempt: Sequence[Process]) -> list[Process]:
    """Each rank's newest process, in the order of the ranks."""
    by_rank = {process.rank: process for process in attempt}
    return [by_rank[rank] for rank in sorted(by_rank)]


def current_processes(run: RunFolder) -> list[Process]:
    return newest_of(run.attempts[-1]) if run.attempts else []


def first_stop(processes: Sequence[Process]) -> dict[str, Any] | None:
    """The event in which the first of these processes agreed to stop."""
    return next((process.stop for process in processes if process.stop), None)


def crashes_of(processes: Sequence[Process], plugins: Plugins | None = None) -> list[Crash]:
    """The crashes of one attempt's ranks, the culprit first."""
    crashes = _by_stacks_and_times(processes)
    if not crashes:
        return []
    if plugins:
        for plugin in plugins.active():
            crashes = _explained_by(plugin, processes, crashes)
    if crashes and _is_too_early(processes, crashes[0]):
        return []
    return crashes


def _explained_by(plugin: Plugin, processes: Sequence[Process], crashes: list[Crash]) -> list[Crash]:
    explain = functools.partial(plugin.call, "explain_crash", processes=processes, crashes=crashes)
    return list(plugin.guard("explain_crash", explain) or crashes)


def status(processes: Sequence[Process], crashes: list[Crash]) -> Status:
    is_alive = any(process.alive or process.awaits_watcher for process in processes)
    if crashes:
        dead = {process.rank for process in processes if not process.alive}
        may_recover = all(crash.cause == "hang" and crash.rank not in dead for crash in crashes)
        return "running" if is_alive and may_recover else "failed"
    if is_alive:
        return "running"
    return "stopped" if first_stop(processes) else "finished"


def run_status(run: RunFolder, crashes: list[Crash]) -> Status:
    if not run.processes:  # its first process is making its folder, or died at it
        return "running" if time.time() - run.path.stat().st_mtime < _PATIENCE else "failed"
    return status(current_processes(run), crashes)


def _by_stacks_and_times(processes: Sequence[Process]) -> list[Crash]:
    endings = (process.crash or _vanished(process) for process in processes)
    crashes = [crash for crash in endings if crash]
    idle = [crash for crash in map(_idle, processes) if crash]
    if _is_deadlock(processes, idle) or any(crash.stuck for crash in crashes):
        crashes += idle
    if not crashes:
        return []
    crashes = blame.culprit_first(crashes)
    deserter = _deserter(processes, crashes[0])
    return [deserter, *crashes] if deserter else crashes


def _is_deadlock(processes: Sequence[Process], idle: list[Crash]) -> bool:
    """Whether every rank of several is idle, and waits for the others."""
    all_are_idle = len(idle) > 1 and len(idle) == processes[0].world_size
    return all_are_idle and all(map(blame.is_waiting, idle))


def _is_too_early(processes: Sequence[Process], first: Crash) -> bool:
    """Whether it is too early to name the culprit of a hang.

    The rank at fault may not have reported yet, and a victim must not be named in its place.
    """
    if first.cause != "hang" or first.collective or not blame.is_waiting(first):
        return False
    reports = (process.last_event("crash", "idle") for process in processes)
    first_reported = min(report["time"] for report in reports if report)
    return (
        any(_has_yet_to_report(process) for process in processes)
        and all(process.alive for process in processes)
        and abs(time.time() - first_reported) < 2 * _PATIENCE
    )


def _has_yet_to_report(process: Process) -> bool:
    if process.crash or _idle(process):
        return False
    return process.last_event("watcher") is not None


def _idle(process: Process) -> Crash | None:
    event = process.last_event("idle", "recovered", "closing", "crash")
    if event and event["event"] == "idle" and process.alive:
        return from_event(Crash, event)
    return None


def _vanished(process: Process) -> Crash | None:
    if process.alive or process.awaits_watcher or process.last_event("end") or process.stop:
        return None
    message = "ended without a word, so it was killed or crashed in native code"
    if not process.last_event("watcher"):
        message += ". With fkat-crash installed, the cause and the stack are recorded"
    step = (process.last_step or 0) + 1
    return Crash("signal", process.rank, step, message, time=process.last_seen)


def _deserter(processes: Sequence[Process], first: Crash) -> Crash | None:
    """A crash for the first rank that exited while others still needed it, however cleanly, or None.

    Such a rank is the cause only if even the `first` crash is that of a rank that waited for a peer or lost one.
    """
    if not (first.lost_a_peer or blame.is_waiting(first)):
        return None
    message = "it left while other ranks still needed it"
    departures = []
    for process in processes:
        left_at = process.left_at
        if not left_at or process.crash or process.stop:
            continue
        if left_at["time"] < first.time + 1:
            where = {"host": process.host, "pid": process.pid, **left_at}
            departures.append(Crash("exit", process.rank, message=message, **where))
    return min(departures, key=lambda crash: crash.time, default=None)
