"""Where one rank's wall time went, and how long its steps took."""

import math
import re
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from fkat_core._events import PHASES
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._store.steps import StepTable

_MAX_SAMPLE = 1_000_000


def wall_time_of(processes: Sequence[Process]) -> dict[str, Any]:
    """The summary's keys on time, from one rank's processes. The parts add up to the whole."""
    totals = _Totals()
    for process in processes:
        totals.add(process)
    if processes:
        totals.add_launch(processes[0])
    parts = totals.parts
    parts["other"] = max(totals.wall_seconds - sum(parts.values()), 0)
    return {
        "batches": totals.batches,
        "wall_seconds": layout.json_number(sum(parts.values())),
        "time": {name: layout.json_number(seconds) for name, seconds in parts.items()},
        "time_moved": [],
        "own_cpu_seconds": totals.own_cpu_seconds or None,
        "step_seconds": totals.step_seconds.percentiles(),
    }


def unprofiled(table: StepTable, column: str) -> "array[float]":
    """A column's values for the steps in which no profiler recorded."""
    values = table.column(column)
    kept = array("f")
    for stretch in re.finditer(b"\0+", table.column("profiled").tobytes()):
        kept += values[stretch.start() : stretch.end()]
    return kept


def _seconds_in(record: Mapping[str, Any], key: str) -> float:
    """The seconds under this key, or 0 if they are missing or damaged."""
    seconds = record.get(key)
    return seconds if isinstance(seconds, float) and 0 < seconds < math.inf else 0.0


class _Sample:
    """Values spread evenly over all that were added. Whenever there are too many, every second one goes."""

    def __init__(self) -> None:
        self._values: array[float] = array("f")
        self._stride = 1
        self._largest = 0.0

    def add(self, values: "array[float]") -> None:
        self._largest = max(self._largest, max(values, default=0.0))
        self._values.extend(values[:: self._stride])
        if len(self._values) > _MAX_SAMPLE:
            self._values = self._values[::2]
            self._stride *= 2

    def percentiles(self) -> dict[str, float | str] | None:
        ordered = sorted(self._values)
        if not ordered:
            return None
        last = len(ordered) - 1
        figures = {f"p{percent}": ordered[last * percent // 100] for percent in (50, 90, 99)}
        figures["mean"] = sum(ordered) / len(ordered)
        figures["max"] = self._largest
        return {name: layout.json_number(value) for name, value in figures.items()}


class _Totals:
    """Adds up the time and the batches of one rank's processes."""

    def __init__(self) -> None:
        phases = [phase for phase in PHASES if phase != "other"]
        self.parts = dict.fromkeys(["startup", *phases, "validation", "test", "predict"], 0.0)
        self.batches = dict.fromkeys(["train", "validation", "test", "predict"], 0)
        self.wall_seconds = 0.0
        self.own_cpu_seconds = 0.0
        self.step_seconds = _Sample()
        self._counted_until: dict[tuple[str, int], float] = {}

    def add(self, process: Process) -> None:
        ended = process.ended
        counted_before = self._seconds_counted_before(process, ended)
        self.wall_seconds += max(process.seconds - counted_before, 0)
        self.parts["startup"] += max(process.startup_seconds - counted_before, 0)

        end = process.last_event("end")
        is_closed = end is not None
        self.own_cpu_seconds += _seconds_in(end or {}, "own_cpu_seconds")
        closing = process.last_event("closing")
        if is_closed and closing:
            self.parts["fkat"] += max(ended - closing["time"], 0)  # waiting for reports

        recorded_until = process.started + process.startup_seconds
        for stage in (*self.batches, layout.BETWEEN):
            for table in process.steps(stage):
                recorded_until = max(recorded_until, table[-1].time)
                self._add_steps(table, stage)
        if not is_closed:
            self._add_time_stuck(process, max(ended - recorded_until, 0))

    def add_launch(self, first: Process) -> None:
        seconds = _seconds_in(first.info, "launch_seconds")
        self.wall_seconds += seconds
        self.parts["fkat"] += seconds

    def _seconds_counted_before(self, process: Process, ended: float) -> float:
        """How many of this record's seconds an earlier record of the same process has counted.

        After `exec`, one process has two records, and both count from its start.
        """
        identity = (process.host, process.pid)
        counted_until = max(process.started, self._counted_until.get(identity, 0))
        self._counted_until[identity] = ended
        return counted_until - process.started

    def _add_steps(self, table: StepTable, stage: str) -> None:
        for part, seconds in table.time_spent().items():
            if part != "other":
                self.parts[part] += seconds
        if stage in self.batches:
            self.batches[stage] += sum(table.column("batches"))
        if stage == "train":
            self.step_seconds.add(unprofiled(table, "seconds"))

    def _add_time_stuck(self, process: Process, seconds_since_last_step: float) -> None:
        """Give the time since the last step to the part in which the process is stuck, as that step has no record."""
        crash = process.crash
        if crash and crash.stuck:
            part = crash.phase if crash.stage == "train" else crash.stage
            if part in self.parts:
                self.parts[part] += seconds_since_last_step
