"""Any number of steps and ranks, boiled down to what a chart can show. Maxima keep single slow steps visible."""

import math
import operator
from array import array
from collections.abc import Iterator
from typing import Any

from fkat_core import PHASES, Process, RunFolder, StepTable

MAX_POINTS = 1000
MAX_COLUMNS, MAX_ROWS = 250, 256
MAX_METRICS, MAX_METRIC_POINTS = 36, 400

Numbers = list[float | None]


class Buckets:
    """Equal stretches of step numbers."""

    def __init__(self, run: RunFolder, most: int) -> None:
        spans = [(min(numbers), max(numbers)) for _, numbers in _tables(lead_processes(run))]
        self.first = min((low for low, _ in spans), default=1)
        last = max([high for _, high in spans] + [process.last_step or 0 for process in run.ranks.values()] + [0])
        self.width = max(math.ceil((last - self.first + 1) / most), 1)
        self.count = max((last - self.first) // self.width + 1, 0)

    @property
    def starts(self) -> list[int]:
        return [self.first + index * self.width for index in range(self.count)]

    def slices(self, numbers: "array[int]") -> Iterator[tuple[int, slice]]:
        """Each bucket's part of a table. The numbers rise by one, except where a fit resumes."""
        at = 0
        while at < len(numbers):
            bucket, offset = divmod(numbers[at] - self.first, self.width)
            end = min(at + self.width - offset, len(numbers))
            if numbers[end - 1] - numbers[at] != end - 1 - at:
                end = at + 1
            if 0 <= bucket < self.count:
                yield bucket, slice(at, end)
            at = end


def lead_processes(run: RunFolder) -> list[Process]:
    return [process for process in run.processes if process.rank == min(run.ranks)]


def _tables(processes: list[Process]) -> Iterator[tuple[StepTable, "array[int]"]]:
    return ((table, table.column("number")) for process in processes for table in process.steps())


def step_times(run: RunFolder) -> dict[str, Any]:
    """The first rank's mean milliseconds by phase, and each bucket's slowest step."""
    buckets = Buckets(run, MAX_POINTS)
    counts = [0] * buckets.count
    totals = {phase: [0.0] * buckets.count for phase in PHASES}
    slowest = [(0.0, 0, False)] * buckets.count
    for table, numbers in _tables(lead_processes(run)):
        seconds, profiled = table.column("seconds"), table.column("profiled")
        columns = {phase: table.column(phase) for phase in PHASES}
        for bucket, part in buckets.slices(numbers):
            counts[bucket] += part.stop - part.start
            for phase, column in columns.items():
                totals[phase][bucket] += sum(column[part])
            worst = max(range(part.start, part.stop), key=seconds.__getitem__)
            slowest[bucket] = max(slowest[bucket], (seconds[worst], numbers[worst], bool(profiled[worst])))
    seen = [row for row, count in zip(slowest, counts, strict=True) if count]
    return {
        "steps": buckets.starts,
        "width": buckets.width,
        "phases": {phase: _means(total, counts) for phase, total in totals.items() if any(total)},
        "order": PHASES,
        "slowest": [{"ms": _short(1000 * seconds), "step": step, "profiled": slow} for seconds, step, slow in seen],
    }


def by_rank(run: RunFolder) -> dict[str, Any]:
    """For rows of ranks and columns of steps: own time, which leaves out waiting, and memory."""
    buckets = Buckets(run, MAX_COLUMNS)
    ranks = list(run.ranks)
    per_row = max(math.ceil(len(ranks) / MAX_ROWS), 1)
    rows = [ranks[start : start + per_row] for start in range(0, len(ranks), per_row)]
    processes: dict[int, list[Process]] = {rank: [] for rank in ranks}
    for process in run.processes:
        processes.get(process.rank, []).append(process)
    means, peaks, memory = [], [], []
    for row in rows:
        found = [_own_times(processes[rank], buckets) for rank in row]
        means.append(_highest([mean for mean, _, _ in found]))
        peaks.append(_highest([peak for _, peak, _ in found]))
        memory.append(_highest([rss for _, _, rss in found]))
    names = [f"{row[0]}" if len(row) == 1 else f"{row[0]}-{row[-1]}" for row in rows]
    lines = dict(zip([f"rank {name}" for name in names], memory, strict=True))
    if len(lines) > 8:
        lines = {f"rank {names[0]}": memory[0], "highest of all ranks": _highest(memory)}
    return {"steps": buckets.starts, "width": buckets.width, "rows": names, "mean": means, "max": peaks, "mb": lines}


def _own_times(processes: list[Process], buckets: Buckets) -> tuple[Numbers, Numbers, Numbers]:
    counts = [0] * buckets.count
    totals, peaks, memory = ([0.0] * buckets.count for _ in range(3))
    for table, numbers in _tables(processes):
        not_own = map(operator.add, table.column("wait"), table.column("fkat"))
        own, rss = list(map(operator.sub, table.column("seconds"), not_own)), table.column("rss")
        for bucket, part in buckets.slices(numbers):
            counts[bucket] += len(values := own[part])
            totals[bucket] += sum(values)
            peaks[bucket] = max(peaks[bucket], *values)
            memory[bucket] = max(memory[bucket], rss[part.stop - 1])
    present = [min(count, 1) for count in counts]
    return _means(totals, counts), _means(peaks, present), _means(memory, present, scale=1e-6)


def metric_series(run: RunFolder) -> list[dict[str, Any]]:
    """The first rank's metrics that have a history: the user's own, then the plugins'."""
    series: dict[str, list[tuple[int, float]]] = {}
    for process in lead_processes(run):
        for metrics in process.metrics():
            for name, value in metrics.values.items():
                if math.isfinite(value) and not name.startswith("time/"):
                    (points := series.setdefault(name, [])).append((metrics.step, value))
                    if len(points) >= 20 * MAX_METRIC_POINTS:
                        points[:] = _extremes(points, 5 * MAX_METRIC_POINTS)
    varying = [name for name, points in series.items() if len({value for _, value in points}) > 1 and len(points) > 2]
    return [
        {"name": name, "points": [(step, _short(value)) for step, value in _extremes(series[name], MAX_METRIC_POINTS)]}
        for name in sorted(varying, key=lambda name: ("/" in name, name))[:MAX_METRICS]
    ]


def _extremes(points: list[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    """The lowest and highest point of each stretch of steps."""
    if len(points) <= most:
        return points
    first = min(points)[0]
    width = (max(points)[0] - first) // (most // 2) + 1
    stretches: dict[int, list[tuple[int, float]]] = {}
    for point in points:
        stretches.setdefault((point[0] - first) // width, []).append(point)
    value = operator.itemgetter(1)
    return sorted({pick(stretch, key=value) for stretch in stretches.values() for pick in (min, max)})


def _means(totals: list[float], counts: list[int], scale: float = 1000) -> Numbers:
    return [_short(scale * total / count) if count else None for total, count in zip(totals, counts, strict=True)]


def _highest(rows: list[Numbers]) -> Numbers:
    return [max((value for value in column if value is not None), default=None) for column in zip(*rows, strict=True)]


def _short(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
