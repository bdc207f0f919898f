"""What requeues and restarts have cost: each attempt, and the share of the wall time that made progress."""

import bisect
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import attrs

from fkat_core._events import STAGES, Crash
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._summary.status import newest_of, status

_WORTH_SAYING = 0.8  # of what was lost, which another interval has to stay under


@attrs.define
class _Work:
    """One attempt's steps, on its first rank."""

    processes: list[Process]
    first_step: int | None = None
    last_step: int | None = None
    began: float = math.inf
    ended: float = 0.0
    checkpoints: list[tuple[float, float]] = attrs.field(factory=list)
    """When each was noted, and its seconds."""

    @classmethod
    def of(cls, attempt: Sequence[Process]) -> "_Work":
        lead = min(process.rank for process in attempt)
        work = cls([process for process in attempt if process.rank == lead])
        for process in work.processes:
            work.began = min(work.began, process.started + process.startup_seconds)
            for stage in (*STAGES, layout.BETWEEN):
                for table in process.steps(stage):
                    if any(seconds := table.column("checkpoint")):
                        work.checkpoints += [one for one in zip(table.column("time"), seconds, strict=True) if one[1]]
                    if stage != layout.BETWEEN:
                        work.ended = max(work.ended, table[-1].time)
                    if stage == "train":
                        work.first_step, work.last_step = work.first_step or table[0].number, table[-1].number
        return work

    @property
    def resumed_from(self) -> int | None:
        """None if it counts from 1 only because nothing has told it better."""
        told = [event["step"] for process in self.processes for event in process.events("resume")]
        return told[0] if told else (self.first_step or 1) - 1 or None

    def time_of(self, step: int) -> float:
        """When it had come so far."""
        reached = self.began
        for table in (table for process in self.processes for table in process.steps()):
            if count := bisect.bisect_right(table.column("number"), step):
                reached = table[count - 1].time
        return reached

    def progress_until(self, end: float) -> float:
        return max(end - self.began - sum(seconds for at, seconds in self.checkpoints if at <= end), 0.0)


def account_for(attempts: Sequence[Sequence[Process]], endings: Sequence[list[Crash]]) -> dict[str, Any]:
    """The summary's `attempts` and `goodput`. `endings` are each attempt's crashes."""
    works = [_Work.of(attempt) for attempt in attempts]
    rows = [_row(*one) for one in zip(attempts, works, endings, strict=True)]
    trained = [(work, row) for work, row in zip(works, rows, strict=True) if work.last_step]
    progress = sum(work.progress_until(work.ended) for work in works)
    repeated_steps, repeated_seconds, is_known = 0, 0.0, True
    kept = math.inf  # the last step that no later attempt has done again
    for (work, row), (later, _) in reversed(list(pairwise(trained))):
        if row["status"] == "finished" and not later.resumed_from:  # another training follows, as in a sweep
            kept = math.inf
        elif later.resumed_from is None:
            is_known, kept, row["lost_steps"] = False, math.inf, None
        elif (kept := min(kept, later.resumed_from)) < row["last_step"]:
            row["lost_steps"] = row["last_step"] - max(int(kept), row["first_step"] - 1)
            repeated_steps += row["lost_steps"]
            repeated_seconds += work.progress_until(work.ended) - work.progress_until(work.time_of(int(kept)))
    wall = max(row["ended"] for row in rows) - rows[0]["started"] if rows else 0
    goodput = {
        "share": min((progress - repeated_seconds) / wall, 1.0) if wall > 0 else 0.0,
        "wall_seconds": wall,
        "downtime_seconds": sum(row["downtime_seconds"] for row in _with_downtime(rows)),
        "startup_seconds": sum(row["startup_seconds"] for row in rows),
        "repeated_steps": repeated_steps if is_known else None,
        "repeated_seconds": repeated_seconds if is_known else None,
        "checkpoint_interval": _better_interval(trained, progress, repeated_seconds) if is_known else None,
    }
    return {"attempts": rows, "goodput": goodput}


def _row(attempt: Sequence[Process], work: _Work, crashes: list[Crash]) -> dict[str, Any]:
    started, ended = min(process.started for process in attempt), max(process.ended for process in attempt)
    newest = newest_of(attempt)
    stopped_by = next((stop.get("signal") for process in newest if (stop := process.stop)), None)
    return {
        "started": started,
        "ended": ended,
        "first_step": work.first_step,
        "last_step": work.last_step,
        "status": status(newest, crashes),
        "cause": crashes[0].cause if crashes else "terminated" if stopped_by == "SIGTERM" else None,
        "world_size": attempt[-1].world_size,
        "startup_seconds": max(min(work.began, ended) - started, 0.0),
        "lost_steps": 0,
    }


def _with_downtime(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for before, row in zip([None, *rows], rows, strict=False):
        row["downtime_seconds"] = max(row["started"] - before["ended"], 0.0) if before else 0.0
    return rows


def _better_interval(
    trained: list[tuple[_Work, dict[str, Any]]], progress: float, repeated: float
) -> dict[str, float] | None:
    """Young's: the root of twice a checkpoint's cost times the mean time between the failures that lost work."""
    saves = [seconds for work, _ in trained for _, seconds in work.checkpoints]
    failures = sum(bool(row["lost_steps"]) for _, row in trained)
    steps = sum(row["last_step"] - row["first_step"] + 1 for _, row in trained)
    if not (saves and failures and progress and steps > 0):
        return None
    cost, step_seconds = sum(saves) / len(saves), progress / steps
    every = max(round(math.sqrt(2 * cost * progress / failures) / step_seconds), 1)
    expected = failures * every * step_seconds / 2 + steps / every * cost
    if expected > _WORTH_SAYING * (lost := repeated + sum(saves)):
        return None
    return {"steps": every, "seconds": every * step_seconds, "would_have_lost_seconds": expected, "lost_seconds": lost}
