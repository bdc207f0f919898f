"""Reads one process's record, whether it is live, finished, killed or damaged. It parses JSON and records only."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fkat_core._events import STAGES, Artifact, Crash, Finding, Metrics
from fkat_core._store import layout, steps
from fkat_core._store.events import (
    from_event,
    seconds_jumped,
    standing_crash,
    tags_in,
    without_withdrawn,
)
from fkat_core._store.steps import StepTable
from fkat_core._system import processes

# For processes on other machines, whose state file is rewritten every 10 s.
SILENCE_MEANS_DEATH = 120.0

# `fkat report` and `fkat sync` may add these, days after the process has ended.
_ADDED_LATER = frozenset(
    [
        "artifact",
        "artifact_removed",
        "finding",
        "ignored",
        "plugin_error",
        "shared",
        "tags",
        "warning",
        "withdrawn",
    ]
)

# What each kind of event must hold before the rest of the code relies on it.
_REQUIRED: dict[str, dict[str, type]] = {
    "plugins": {"active": list, "sinks": list},
    "tags": {"tags": dict},
    "artifact": {"key": str, "plugin": str, "stage": str, "step": int},
    "finding": {"kind": str, "message": str},
    "ignored": {"kind": str, "message": str},
    "clock_jump": {"seconds": float},
    "ignoring": {"rules": list},
    "withdrawn": {"kind": str, "message": str},
    "crash": {"cause": str, "rank": int, "step": int, "message": str},
    "idle": {"cause": str, "rank": int, "step": int, "message": str},
    "plugin_error": {"plugin": str, "message": str},
    "warning": {"message": str},
    "left_out": {"plugin": str, "message": str},
    "shared": {"key": str},
    "artifact_removed": {"key": str},
    "watcher": {"pid": int},
    "copier": {"pid": int},
    "window": {"plugin": str, "is_open": bool},
    "stop": {"reason": str, "rank": int, "step": int},
    "resume": {"step": int},
    "trial": {"number": int, "offset": int},
    "end": {"status": str},
}


def is_sound(event: dict[str, Any] | None) -> bool:
    if event is None:
        return False
    if not isinstance(event.get("event"), str) or not isinstance(event.get("time"), float | int):
        return False
    required = _REQUIRED.get(event["event"], {})
    return all(isinstance(event.get(name), kind) for name, kind in required.items())


def to_metrics(line: dict[str, Any] | None, rank: int) -> Metrics | None:
    line = line or {}
    try:
        values = {name: float(value) for name, value in line["values"].items()}
        return Metrics(values, int(line["step"]), rank, float(line["time"]), "auto" in line)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return None


def to_artifact(event: dict[str, Any], run_folder: Path, rank: int) -> Artifact | None:
    try:
        key = layout.checked_key(event["key"])
    except ValueError:
        return None
    path = run_folder / layout.ARTIFACTS / key
    return Artifact(path, key, event["plugin"], event["stage"], event["step"], rank)


class Process:
    """What one process of one `rank` recorded in its `folder`. A requeue or a restart adds another.

    `info` is its process.json, and has its `world_size`, `local_rank`, `host`, `pid` and `command`, whether it
    is `in_pool` of multiprocessing, and the times at which it `started` and `opened` its record. It `is_here`
    if it ran on this machine, and only then can we tell that it `is_running`. One on another machine is taken for
    dead after a long silence, or once it `is_superseded` by a later attempt.
    """

    def __init__(self, folder: Path, damaged: Callable[[Path], None] = lambda path: None) -> None:
        self.folder = folder
        self.rank = int(folder.parent.name)
        self._damaged = damaged
        self.is_superseded = False
        self.info = self._read_json(layout.PROCESS_FILE, required=True)
        self.world_size: int = self._field("world_size", int, self.rank + 1)
        self.local_rank: int = self._field("local_rank", int, 0)
        self.host: str = self._field("host", str, "unknown")
        self.pid: int = self._field("pid", int, 0)
        self.command: list[str] = [str(word) for word in self._field("command", list, [])]
        self.in_pool: bool = self._field("in_pool", bool, False)
        self.is_subprocess: bool = self._field("is_subprocess", bool, False)
        """Whether the job has started it, other than as a rank. How it ends then says nothing about the job."""
        self.opened: float = self._field("opened", float, 0.0)
        self.started: float = self._field("started", float, self.opened)
        # Asked before anything is read, so that a process which ends meanwhile is not taken for killed.
        self.is_here = self.info.get("machine") == _machine()
        mark = self.info.get("mark")
        self.is_running = self.is_here and self.pid > 0 and processes.is_alive(self.pid, mark)

    def _field(self, name: str, kind: type, default: Any) -> Any:
        value = self.info.get(name)
        return value if isinstance(value, kind) else default

    def _read_json(self, name: str, required: bool = False) -> dict[str, Any]:
        try:
            return layout.decode((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            if required or not isinstance(error, FileNotFoundError):
                self._damaged(self.folder / name)
            return {}

    def _lines(self, path: Path, offset: int = 0) -> Iterator[dict[str, Any] | None]:
        try:
            for line, end in layout.read_lines(path, offset):
                offset = end
                yield line
            if not self.is_running and path.stat().st_size > offset:
                self._damaged(path)
        except FileNotFoundError:
            pass
        except OSError:
            self._damaged(path)

    @functools.cached_property
    def _all_events(self) -> list[dict[str, Any]]:
        lines = list(self._lines(self.folder / layout.EVENTS_FILE))
        sound = [line for line in lines if line and is_sound(line)]
        if len(sound) < len(lines):
            self._damaged(self.folder / layout.EVENTS_FILE)
        return without_withdrawn(sound)

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        """The lines of its journal that are of these kinds. Findings that were withdrawn are left out."""
        return [event for event in self._all_events if event["event"] in kinds]

    def last_event(self, *kinds: str) -> dict[str, Any] | None:
        """The newest event of these kinds, or None."""
        return next(reversed(self.events(*kinds)), None)

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        state = self._read_json(layout.STATE_FILE)
        return state if isinstance(state.get("time"), float) else {}

    @property
    def alive(self) -> bool:
        """Whether it is running and has not closed its record. On another machine, a recent sign of life counts."""
        if self.last_event("end", "dead"):
            return False
        if self.is_here:
            return self.is_running
        return not self.is_superseded and time.time() - self.last_seen < SILENCE_MEANS_DEATH

    @property
    def is_watched(self) -> bool:
        """Whether its watcher process is running on this machine."""
        return self._has_running("watcher")

    def _has_running(self, *helpers: str) -> bool:
        if not self.is_here:
            return False
        started = self.events(*helpers)
        return any(processes.is_alive(helper["pid"], helper.get("mark")) for helper in started)

    @property
    def awaits_watcher(self) -> bool:
        """Whether it has died, and its watcher or copier is still running, and so may yet record how."""
        if self.is_running or self.last_event("end", "dead"):
            return False
        return self._has_running("watcher", "copier")

    @functools.cached_property
    def last_seen(self) -> float:
        """The time of its last sign of life."""
        times = [self.opened, self._state.get("time", 0.0)]
        times += [event["time"] for event in self._all_events if event["event"] not in _ADDED_LATER]
        for stage in STAGES:
            table = self._last_table(stage)
            if table:
                times.append(table[-1].time)
        return float(max(times))

    @property
    def ended(self) -> float:
        """When its record was closed, or else when it was last seen. The present, while it is alive."""
        if self.alive:
            return time.time()
        end = self.last_event("end")
        return end["time"] if end else self.last_seen

    @property
    def startup_seconds(self) -> float:
        """The time from its start until its first stage, or all its time if none began."""
        jumped = 0.0
        # Despite its name, `first_step` is written as the first stage begins.
        for event in self.events("clock_jump", "first_step"):
            if event["event"] == "first_step":
                return max(float(event["time"]) - self.started - jumped, 0.0)
            jumped += event["seconds"]
        return self.seconds

    @property
    def seconds(self) -> float:
        """The time from its start until it `ended`, without any jumps of the wall clock."""
        return max(self.ended - self.started - seconds_jumped(self.events("clock_jump")), 0.0)

    @property
    def last_step(self) -> int | None:
        """The last training step that it completed."""
        table = self._last_table("train")
        return table[-1].number if table else None

    @property
    def crash(self) -> Crash | None:
        """Its first crash that it did not recover from. What follows a crash is only a consequence."""
        event = standing_crash(self.events("crash", "recovered", "closing"))
        return from_event(Crash, event | {"host": self.host, "pid": self.pid}) if event else None

    @property
    def left_at(self) -> dict[str, Any] | None:
        """The time, step, stage and phase at which it began to close its record."""
        event = self.last_event("closing")
        if event is None or not isinstance(event.get("step"), int):
            return None
        return {name: event.get(name) for name in ("time", "step", "stage", "phase")}

    @property
    def stop(self) -> dict[str, Any] | None:
        """The event in which it agreed to stop, unless it trained on afterwards."""
        event = self.last_event("stop", "resumed")
        return event if event and event["event"] == "stop" else None

    @property
    def tags(self) -> dict[str, str]:
        """Each tag's last value."""
        return tags_in(self.events("tags"))

    @property
    def artifacts(self) -> list[Artifact]:
        """Its artifacts: the last one of each key, without those that were removed."""
        removed = {event["key"] for event in self.events("artifact_removed")}
        by_key = {}
        for event in self.events("artifact"):
            artifact = to_artifact(event, self.folder.parents[2], self.rank)
            if artifact and artifact.key not in removed:
                by_key[artifact.key] = artifact
        return list(by_key.values())

    @property
    def findings(self) -> list[Finding]:
        """Its findings in order, including those that were replaced, but not those that were withdrawn."""
        return [from_event(Finding, event) for event in self.events("finding")]

    @property
    def ignored_findings(self) -> list[Finding]:
        """Like `findings`, but those that the job's settings, or a comment on their line, said to ignore."""
        return [from_event(Finding, event) for event in self.events("ignored")]

    @property
    def ignore_rules(self) -> tuple[str, ...]:
        """The job's setting `ignore`."""
        return tuple(str(rule) for event in self.events("ignoring") for rule in event["rules"])

    def evidence(self, plugin: str) -> dict[str, Any]:
        """What that plugin has kept through `run.evidence()`, by key."""
        path = self.folder / layout.evidence_name(plugin)
        found: dict[str, Any] = {}
        for line in self._lines(path):
            match line:
                case {"key": str(key), "value": value}:
                    found[key] = value
                case {"key": str(key), "point": point} if isinstance(found.get(key, []), list):
                    found.setdefault(key, []).append(point)
                case _:
                    self._damaged(path)
        return found

    def steps(self, stage: str = "train") -> Iterator[StepTable]:
        """The stage's steps in order, at most a megabyte at a time."""
        tables = map(self._table, self._segments(stage))
        return (table for table in tables if table)

    def metrics(self) -> Iterator[Metrics]:
        """Everything that was logged, in order."""
        return self._metrics_from(0, 0)

    def latest_metrics(self) -> dict[str, float]:
        """Each metric's last value."""
        # The state file has the values up to some place in the segments, and says where to read on.
        known = to_metrics({"values": self._state.get("metrics"), "step": 0, "time": 0}, self.rank)
        match self._state.get("read_on"):
            case [int(index), int(offset)] if known and offset >= 0:
                latest = dict(known.values)
            case _:
                latest = {}
                index = 0
                offset = 0
        for metrics in self._metrics_from(index, offset):
            latest.update(metrics.values)
        return latest

    def _metrics_from(self, index: int, offset: int) -> Iterator[Metrics]:
        for path in self._segments(layout.METRICS):
            if layout.segment_index(path) < index:
                continue
            start = offset if layout.segment_index(path) == index else 0
            if self._sizes[path.name] < start and not self.alive:
                self._damaged(path)
            for line in self._lines(path, start):
                metrics = to_metrics(line, self.rank)
                if metrics:
                    yield metrics
                else:
                    self._damaged(path)

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        sizes = {}
        for entry in os.scandir(self.folder):
            try:
                sizes[entry.name] = entry.stat().st_size
            except OSError:
                continue  # a scratch file that has just been renamed
        return sizes

    def _segments(self, series: str) -> list[Path]:
        names = sorted(self._sizes)
        return [self.folder / name for name in names if layout.is_segment(name, series)]

    def _last_table(self, stage: str) -> StepTable | None:
        """Some steps that end with the stage's last. A whole segment is read only if its tail is damaged."""
        for path in reversed(self._segments(stage)):
            tail = steps.tail_offset(self._sizes[path.name])
            table = self._table(path, tail) or self._table(path)
            if table:
                return table
        return None

    def _table(self, path: Path, offset: int = 0) -> StepTable:
        try:
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(offset)
                length = max(size - offset, 0)
                data = file.read(min(length, 64 * layout.MAX_LINE_BYTES))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._damaged(path)
            return StepTable(b"")
        sound = steps.intact(data)
        # A running process may be in the middle of writing a record.
        tolerated = steps.RECORD.size - 1 if self.is_running else 0
        if len(data) - len(sound) > tolerated:
            self._damaged(path)
        return StepTable(sound)


_machine = functools.cache(processes.machine)
