"""All ranks' steps, findings and profile windows as one trace, in the JSON format that Perfetto reads."""

import gzip
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from fkat_core import PHASES, Process, RunFolder, StepTable
from fkat_report._html.metrics import curves
from fkat_report._html.verdict import label
from fkat_report._series import lead_processes, stretches

MAX_SLICES = 50_000  # of steps. With their phases that is up to 50 MB, which Perfetto opens in a browser's tab
_STAGES = ("train", "validation", "test", "predict")
_COLUMNS = ("number", "time", "seconds", "rss", *PHASES)
_STANDS_OUT = 2.0  # times the mean of its stretch

Event = dict[str, Any]


def write_timeline(folder: Path, path: Path, steps: range | None) -> int:
    """Write the trace to `path`, and return how many steps a slice stands for.

    If `steps` is given, the other steps and the other stages are left out.
    """
    run = RunFolder(folder)
    count = 0
    for process in lead_processes(run):
        count += sum(len(table) for stage in _STAGES for table in process.steps(stage))
    if steps:
        count = min(count, len(steps))
    width = max(math.ceil(count * len(run.ranks) / MAX_SLICES), 1)
    origin = min((process.started for process in run.processes), default=0.0)
    about = {"run": run.path.name, "seconds_since_1970_at_zero": origin, "steps_in_a_slice": width}
    with gzip.open(path, "wt", compresslevel=4) if path.suffix == ".gz" else path.open("w") as file:
        file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(about)}, "traceEvents": [')
        for index, event in enumerate(_events(run, origin, width, steps)):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(event, separators=(",", ":")))
        file.write("\n]}\n")
    return width


def _events(run: RunFolder, origin: float, width: int, steps: range | None) -> Iterator[Event]:
    attempts: dict[Path, int] = {}
    for number, processes in enumerate(run.attempts, 1):
        attempts |= {process.folder: number for process in processes}
    losses = {curve["name"]: curve["lines"] for curve in curves(run)["losses"]}
    ordered = sorted(run.processes, key=lambda process: process.rank)
    for pid, process in enumerate(ordered, 1):
        tracks = _Tracks(pid, origin)
        attempt = f", attempt {attempts[process.folder]}" if len(run.attempts) > 1 else ""
        tracks.describe(f"rank {process.rank}{attempt}", process.host)
        tracks.slice("train", "start-up", process.started, process.started + process.startup_seconds)
        ends = _add_steps(tracks, process, width, steps)
        _add_windows(tracks, process)
        _add_verdicts(tracks, process, ends)
        if process.rank == ordered[0].rank:
            _add_losses(tracks, process, losses)
        yield from tracks.events


class _Tracks:
    """One process's events. Times are whole microseconds, as Perfetto drops slices that overlap by a rounding."""

    def __init__(self, pid: int, origin: float) -> None:
        self.events: list[Event] = []
        self._pid = pid
        self._origin = origin
        self._tids: dict[str, int] = {}
        self._free_from: dict[str, int] = {}

    def describe(self, name: str, host: str) -> None:
        self._add("M", "process_name", args={"name": f"{name} on {host}"})
        self._add("M", "process_sort_index", args={"sort_index": self._pid})

    def slice(
        self,
        track: str,
        name: str,
        began: float,
        ended: float,
        **args: object,
    ) -> tuple[int, int]:
        start = max(self._clock(began), self._free_from.get(track, 0))
        end = max(self._clock(ended), start)
        self._free_from[track] = end
        self._add("X", name, tid=self._tid(track), cat=track, ts=start, dur=end - start, args=args)
        return start, end

    def fill(self, track: str, start: int, end: int, parts: Mapping[str, float]) -> None:
        """Add a slice for each of the `parts`, one after another, inside the slice from `start` to `end`."""
        for name, seconds in parts.items():
            length = min(round(seconds * 1e6), end - start)
            if length > 0:
                self._add("X", name, tid=self._tid(track), cat="phase", ts=start, dur=length)
                start += length

    def instant(self, track: str, name: str, at: float, **args: object) -> None:
        self._add("i", name, tid=self._tid(track), cat=track, ts=self._clock(at), s="t", args=args)

    def counter(self, name: str, at: float, value: float) -> None:
        self._add("C", name, ts=self._clock(at), args={"value": value})

    def _clock(self, seconds: float) -> int:
        return max(round((seconds - self._origin) * 1e6), 0)

    def _tid(self, track: str) -> int:
        if track not in self._tids:
            tid = 1_000_000 + 100 * self._pid + len(self._tids)  # Perfetto wants them unique
            self._tids[track] = tid
            self._add("M", "thread_name", tid=tid, args={"name": track})
        return self._tids[track]

    def _add(self, kind: str, name: str, **fields: object) -> None:
        self.events.append({"ph": kind, "name": name, "pid": self._pid, **fields})


def _add_steps(
    tracks: _Tracks,
    process: Process,
    width: int,
    steps: range | None,
) -> dict[int, float]:
    """Add the process's steps and memory. Returns the end time of each step that one of its findings names."""
    wanted = {finding.step for finding in process.findings if finding.step is not None}
    ends: dict[int, float] = {}
    rss = 0.0
    stages = ("train",) if steps else _STAGES
    for stage in stages:
        for table in process.steps(stage):
            columns = {name: table.column(name) for name in _COLUMNS}
            numbers = columns["number"]
            times = columns["time"]
            if stage == "train":
                ends |= {step: times[numbers.index(step)] for step in wanted if step in numbers}
            for part in _parts(table, width, steps):
                _add_slice(tracks, stage, columns, part)
                last = part.stop - 1
                if columns["rss"][last] != rss:
                    rss = columns["rss"][last]
                    tracks.counter("resident bytes", times[last], rss)
    return ends


def _add_slice(
    tracks: _Tracks,
    stage: str,
    columns: Mapping[str, Sequence[Any]],
    part: slice,
) -> None:
    """Add one slice for this part of a table's steps, with their phases inside it."""
    first = part.start
    last = part.stop - 1
    numbers = columns["number"]
    if first == last:
        unit = "step" if stage == "train" else f"{stage} batch"
        name = f"{unit} {numbers[first]}"
    else:
        unit = "steps" if stage == "train" else f"{stage} batches"
        name = f"{unit} {numbers[first]} to {numbers[last]}"
    began = columns["time"][first] - columns["seconds"][first]
    start, end = tracks.slice(stage, name, began, columns["time"][last])
    tracks.fill(stage, start, end, {label(phase): sum(columns[phase][part]) for phase in PHASES})


def _parts(table: StepTable, width: int, steps: range | None) -> Iterator[slice]:
    """Cut the table into stretches of `width` steps. A step much slower than the rest of its stretch stands alone."""
    numbers = table.column("number")
    seconds = table.column("seconds")
    outside = bytes(number not in steps for number in numbers) if steps else bytes(len(numbers))
    for _, part in stretches(numbers, outside, 0, width):
        if outside[part.start]:
            continue
        values = seconds[part]
        worst = max(values)
        cuts = {part.start, part.stop}
        if worst * (len(values) - 1) > _STANDS_OUT * (sum(values) - worst):
            row = part.start + values.index(worst)
            cuts |= {row, row + 1}
        for start, stop in pairwise(sorted(cuts)):
            yield slice(start, stop)


def _add_windows(tracks: _Tracks, process: Process) -> None:
    opened: dict[str, float] = {}
    for event in process.events("window"):
        plugin = event["plugin"]
        if event["is_open"]:
            opened.setdefault(plugin, event["time"])
        elif plugin in opened:
            tracks.slice(f"{plugin} windows", plugin, opened.pop(plugin), event["time"])
    for plugin, began in opened.items():
        tracks.slice(f"{plugin} windows", plugin, began, process.ended)


def _add_verdicts(tracks: _Tracks, process: Process, ends: Mapping[int, float]) -> None:
    latest = {_identity(finding): finding for finding in process.events("finding")}
    for event in latest.values():
        details = {
            name: event[name]
            for name in ("message", "rank", "step", "location", "advice")
            if event.get(name) not in (None, "")
        }
        when = ends.get(event.get("step") or 0, event["time"])
        tracks.instant("findings", event["kind"], when, **details)
    crash = process.crash
    if crash:
        details = {"message": crash.message, "step": crash.step, "location": crash.location or ""}
        tracks.instant("findings", crash.cause, crash.time, **details)
    stop = process.stop
    if stop:
        tracks.instant("findings", "stop", stop["time"], message=stop["reason"], step=stop["step"])


def _identity(finding: Event) -> tuple[object, ...]:
    """What identifies a finding. A later finding with the same identity replaces the earlier."""
    subject = finding.get("key") or finding.get("location")
    return finding["kind"], finding.get("rank"), subject, finding.get("trial") or 1


def _add_losses(
    tracks: _Tracks,
    process: Process,
    losses: Mapping[str, list[list[tuple[int, object]]]],
) -> None:
    """Add the losses as counters, with the same points as the HTML report's chart."""
    kept = {}
    for name, lines in losses.items():
        kept[name] = {step for line in lines for step, _ in line}
    for metrics in process.metrics():
        for name, value in metrics.values.items():
            if metrics.step in kept.get(name, ()) and math.isfinite(value):
                tracks.counter(name, metrics.time, value)
