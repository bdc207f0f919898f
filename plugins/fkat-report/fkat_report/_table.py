"""A run as a table, with a row for each training step."""

import csv
import operator
import os
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fkat_core import PHASES, Process, RunFolder, RunFolderError, find_run, phases_of_every_step
from fkat_report._steps import Steps

_RECORDED = {"step": "number", "time": "time", "seconds": "seconds"}
_RECORDED |= {name: name for name in (*PHASES, "batches", "rss", "profiled")}
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")

Row = dict[str, float | None]


def step_rows(run: str | os.PathLike[str] | None = None, rank: int | None = None) -> Iterator[Row]:
    """A dict for each training step, as `pandas.DataFrame` takes them. Raises RunFolderError.

    `run` is a run folder or its id, by default the latest, and `rank` is by default the first. The keys are `step`,
    `time`, `seconds`, the phases, `batches`, `rss`, `profiled`, `loss` and the other metrics. What was not
    measured or not kept at a step is None.
    """
    return StepRows(find_run(None if run is None else os.fspath(run)), rank).rows()


class _Curve:
    """One metric of one process. Of several values for a step, the last counts."""

    def __init__(self) -> None:
        self.steps = array("d")
        self.values = array("d")

    def sort(self) -> None:
        if any(map(operator.gt, self.steps, self.steps[1:])):
            order = sorted(range(len(self.steps)), key=self.steps.__getitem__)
            self.steps = array("d", map(self.steps.__getitem__, order))
            self.values = array("d", map(self.values.__getitem__, order))

    def at(self, step: int) -> float | None:
        index = bisect_right(self.steps, step) - 1
        return self.values[index] if index >= 0 and self.steps[index] == step else None


class StepRows:
    """One rank's steps with their metrics. A step that was done again has one row, as it went the last time."""

    def __init__(self, folder: Path, rank: int | None) -> None:
        self.run = RunFolder(folder)
        rank = min(self.run.ranks, default=0) if rank is None else rank
        processes = [process for process in self.run.processes if process.rank == rank]
        if not processes:
            raise RunFolderError(f"{folder.name} has no record of rank {rank}.")
        self._steps = Steps("train")
        self._unmeasured = set(phases_of_every_step(self.run.world_size))
        for process in processes:
            for table in process.steps():
                self._steps.add(process, table)
                measured = {phase for phase in self._unmeasured if any(table.column(phase))}
                self._unmeasured -= measured
        if not self._steps.numbers:
            raise RunFolderError(f"{folder.name} has no training steps.")
        self._curves = {process: _curves_of(process) for process in processes}
        metrics = {name for curves in self._curves.values() for name in curves}
        self._metrics = {_column_of(name): name for name in ["loss", *sorted(metrics)]}
        self.columns = [*_RECORDED, *self._metrics]

    def rows(self) -> Iterator[Row]:
        every_index = range(len(self._steps.numbers))
        for process, table in self._steps.columns(list(_RECORDED.values()), every_index):
            curves = self._curves[process]
            for values in zip(*table.values(), strict=True):
                row: dict[str, Any] = dict(zip(_RECORDED, values, strict=True))
                row |= dict.fromkeys(self._unmeasured)
                for column, name in self._metrics.items():
                    row[column] = curves[name].at(row["step"]) if name in curves else None
                yield row

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(self.columns)
            writer.writerows(map(_as_cells, self.rows()))


def _curves_of(process: Process) -> dict[str, _Curve]:
    curves: dict[str, _Curve] = defaultdict(_Curve)
    for metrics in process.metrics():
        for name, value in metrics.values.items():
            curves[name].steps.append(metrics.step)
            curves[name].values.append(value)
    for curve in curves.values():
        curve.sort()
    return dict(curves)


def _column_of(metric: str) -> str:
    """The metric's column name. It gets `metric/` in front if it would clash, or a spreadsheet would run it."""
    if metric in _RECORDED or metric.startswith((*_FORMULA_SIGNS, "metric/")):
        return f"metric/{metric}"
    return metric


def _as_cells(row: Row) -> list[object]:
    """The row's cells for the CSV. Durations get seven digits, as that is how precisely they are recorded."""
    cells: dict[str, object] = dict(row)
    for name in ("seconds", *PHASES):
        if row[name] is not None:
            cells[name] = f"{row[name]:.7g}"
    return list(cells.values())
