"""What requeues and restarts have cost: each attempt, and the share of the wall time that made progress."""

import bisect
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import attrs

from fkat_core._events import STAGES, Crash
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._store.steps import StepTable
from fkat_core._summary.status import first_stop, newest_of, status

_WORTH_SAYING = 0.8  # another interval is suggested only if it would lose at most this share of what was lost

Row = dict[str, Any]
"""An entry of the summary's `attempts`."""


class _Checkpoint(NamedTuple):
    """When a checkpoint was noted, and how long it took."""

    time: float
    seconds: float


@attrs.define
class _Work:
    """One attempt's steps, on its first rank."""

    processes: list[Process]
    first_step: int | None = None
    last_step: int | None = None
    began: float = math.inf
    ended: float = 0.0
    checkpoints: list[_Checkpoint] = attrs.field(factory=list)

    @classmethod
    def of(cls, attempt: Sequence[Process]) -> "_Work":
        first_rank = min(process.rank for process in attempt)
        work = cls([process for process in attempt if process.rank == first_rank])
        for process in work.processes:
            work.began = min(work.began, process.started + process.startup_seconds)
            for stage in (*STAGES, layout.BETWEEN):
                for table in process.steps(stage):
                    work.add(table, stage)
        return work

    def add(self, table: StepTable, stage: str) -> None:
        saving = table.column("checkpoint")
        if any(saving):
            steps = zip(table.column("time"), saving, strict=True)
            self.checkpoints += [_Checkpoint(time, seconds) for time, seconds in steps if seconds]
        if stage != layout.BETWEEN:
            self.ended = max(self.ended, table[-1].time)
        if stage == "train":
            self.first_step = self.first_step or table[0].number
            self.last_step = table[-1].number

    @property
    def resumed_from(self) -> int | None:
        """The step after which this attempt resumed. None if it recorded no resume and did not start above step 1."""
        for process in self.processes:
            for event in process.events("resume"):
                return int(event["step"])
        if self.first_step and self.first_step > 1:
            return self.first_step - 1
        return None

    def time_of(self, step: int) -> float:
        """The time at which this attempt had completed this step."""
        reached = self.began
        for process in self.processes:
            for table in process.steps():
                steps_until = bisect.bisect_right(table.column("number"), step)
                if steps_until:
                    reached = table[steps_until - 1].time
        return reached

    def progress_until(self, end: float) -> float:
        """The seconds that it had worked by then, less those of its checkpoints."""
        saving = sum(saved.seconds for saved in self.checkpoints if saved.time <= end)
        return max(end - self.began - saving, 0.0)


class _Repeated(NamedTuple):
    """The work that later attempts had to do again."""

    steps: int
    seconds: float


def account_for(attempts: Sequence[Sequence[Process]], endings: Sequence[list[Crash]]) -> dict[str, Any]:
    """The summary's `attempts` and `goodput`. `endings` are each attempt's crashes."""
    works = [_Work.of(attempt) for attempt in attempts]
    rows = [_row(attempt, work, crashes) for attempt, work, crashes in zip(attempts, works, endings, strict=True)]
    for before, row in pairwise(rows):
        row["downtime_seconds"] = max(row["started"] - before["ended"], 0.0)

    trained = [(work, row) for work, row in zip(works, rows, strict=True) if work.last_step]
    repeated = _fill_in_lost_steps(trained)
    progress = sum(work.progress_until(work.ended) for work in works)
    wall = max(row["ended"] for row in rows) - rows[0]["started"] if rows else 0
    goodput = {
        "share": min((progress - repeated.seconds) / wall, 1.0) if wall > 0 else 0.0,
        "wall_seconds": wall,
        "downtime_seconds": sum(row["downtime_seconds"] for row in rows),
        "startup_seconds": sum(row["startup_seconds"] for row in rows),
        "repeated_steps": None,
        "repeated_seconds": None,
        "checkpoint_interval": None,
    }
    if all(row["lost_steps"] is not None for row in rows):
        goodput["repeated_steps"] = repeated.steps
        goodput["repeated_seconds"] = repeated.seconds
        goodput["checkpoint_interval"] = _better_interval(trained, progress, repeated.seconds)
    return {"attempts": rows, "goodput": goodput}


def _row(attempt: Sequence[Process], work: _Work, crashes: list[Crash]) -> Row:
    started = min(process.started for process in attempt)
    ended = max(process.ended for process in attempt)
    newest = newest_of(attempt)
    return {
        "started": started,
        "ended": ended,
        "first_step": work.first_step,
        "last_step": work.last_step,
        "status": status(newest, crashes),
        "cause": _cause_of_end(newest, crashes),
        "world_size": attempt[-1].world_size,
        "startup_seconds": max(min(work.began, ended) - started, 0.0),
        "lost_steps": 0,
        "downtime_seconds": 0.0,
    }


def _cause_of_end(processes: Sequence[Process], crashes: list[Crash]) -> str | None:
    if crashes:
        return crashes[0].cause
    stop = first_stop(processes)
    if stop and stop.get("signal") == "SIGTERM":
        return "terminated"
    return None


def _fill_in_lost_steps(trained: list[tuple[_Work, Row]]) -> _Repeated:
    """Set each row's `lost_steps`, to None where that is unknown. Returns the sum of what is known."""
    steps = 0
    seconds = 0.0
    kept = math.inf  # the last step that no later attempt has done again
    for (work, row), (later, _) in reversed(list(pairwise(trained))):
        resumed_from = later.resumed_from
        if row["status"] == "finished" and not resumed_from:
            kept = math.inf  # another training follows, as in a sweep
            continue
        if resumed_from is None:
            kept = math.inf
            row["lost_steps"] = None
            continue
        kept = min(kept, resumed_from)
        if kept < row["last_step"]:
            row["lost_steps"] = row["last_step"] - max(int(kept), row["first_step"] - 1)
            steps += row["lost_steps"]
            kept_seconds = work.progress_until(work.time_of(int(kept)))
            seconds += work.progress_until(work.ended) - kept_seconds
    return _Repeated(steps, seconds)


def _better_interval(
    trained: list[tuple[_Work, Row]], progress: float, repeated_seconds: float
) -> dict[str, float] | None:
    """An interval between checkpoints that would have lost clearly less time, if there is one.

    It follows Young's formula: the square root of twice a checkpoint's cost times the mean time between the failures
    that lost work.
    """
    saves = [checkpoint.seconds for work, _ in trained for checkpoint in work.checkpoints]
    failures = sum(1 for _, row in trained if row["lost_steps"])
    steps = sum(row["last_step"] - row["first_step"] + 1 for _, row in trained)
    if not (saves and failures and progress and steps > 0):
        return None

    save_seconds = sum(saves) / len(saves)
    step_seconds = progress / steps
    best_seconds = math.sqrt(2 * save_seconds * progress / failures)
    best_steps = max(round(best_seconds / step_seconds), 1)

    would_repeat = failures * best_steps * step_seconds / 2
    would_save = steps / best_steps * save_seconds
    would_have_lost = would_repeat + would_save
    lost = repeated_seconds + sum(saves)
    if would_have_lost > _WORTH_SAYING * lost:
        return None
    return {
        "steps": best_steps,
        "seconds": best_steps * step_seconds,
        "would_have_lost_seconds": would_have_lost,
        "lost_seconds": lost,
    }
