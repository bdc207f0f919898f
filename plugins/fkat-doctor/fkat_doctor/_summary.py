"""The doctor's part of a run's summary, from the file of sampled seconds that each attempt leaves."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from fkat_core import Process, RunFolder, Section, format_seconds

FILE = "hotspots.json"

_HOTSPOTS, _SHOWN, _LONGEST_LOCATION = 20, 5, 32
_LEAST_SHARE_SHOWN = 0.01
_IDLE = "device_idle_seconds"


class Row(NamedTuple):
    part: str
    """Of the run's record."""
    activity: str
    seconds: float
    device_is_busy: bool
    location: str | None = None
    function: str | None = None
    source: str | None = None


def time_moves(folder: RunFolder) -> dict[str, dict[str, float]]:
    moves: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row, share in _shares(folder):
        if row.activity != row.part:
            moves[row.part][row.activity] += share
    return moves


def hotspots(folder: RunFolder, summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    recorded = {part: float(seconds) for part, seconds in summary["time"].items()}
    for move in summary["time_moved"]:
        recorded[move["from"]] += move["seconds"]
        recorded[move["to"]] -= move["seconds"]
    spots: dict[tuple[str | None, ...], dict[str, Any]] = {}
    shares = _shares(folder)
    has_device = any(row.device_is_busy for row, _ in shares)
    for row, share in shares:
        if row.location:
            where = {"location": row.location, "function": row.function, "source": row.source, "phase": row.activity}
            spot = spots.setdefault(tuple(where.values()), where | {"seconds": 0.0})
            spot["seconds"] += (seconds := share * recorded[row.part])
            if has_device:
                spot[_IDLE] = spot.get(_IDLE, 0.0) + seconds * (not row.device_is_busy)
    return sorted(spots.values(), key=lambda spot: -spot["seconds"])[:_HOTSPOTS]


def sections(summary: Mapping[str, Any]) -> list[Section]:
    spots, title, measure = summary.get("hotspots", []), "The lines that took longest:", "seconds"
    if spots and _IDLE in spots[0]:  # the host's longest waits are for the device, and cost nothing
        title = "The lines that took longest on the host:"
        if summary.get("device"):
            title, measure = "The lines at which the device idled longest:", _IDLE
    rows = [
        (f"{format_seconds(spot[measure]):>7}", spot["phase"].replace("_", " "), _short(spot), spot["source"])
        for spot in sorted(spots, key=lambda spot: -spot[measure])[:_SHOWN]
        if spot[measure] > _LEAST_SHARE_SHOWN * float(summary["wall_seconds"])
    ]
    return [Section(title, rows)] if rows else []


def _short(spot: Mapping[str, Any]) -> str:
    """A row is cut at its end, where the line's number is."""
    location = str(spot["location"])
    return location if len(location) <= _LONGEST_LOCATION else os.path.basename(location)


def _shares(folder: RunFolder) -> list[tuple[Row, float]]:
    """The first rank's rows, each with its share of its part."""
    rows = []
    for process in folder.processes:
        if process.rank == min(folder.ranks) and (path := process.folder / FILE).exists():
            try:
                sampled = [Row(*row)._replace(seconds=max(float(row[2]), 0)) for row in json.loads(path.read_bytes())]
            except (ValueError, TypeError, LookupError):
                raise ValueError(f"{path.relative_to(folder.path)} is damaged") from None
            rows += [*sampled, _unsampled_startup(process, sampled)]
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        totals[row.part] += row.seconds
    return [(row, row.seconds / totals[row.part]) for row in rows if row.seconds]


def _unsampled_startup(process: Process, sampled: list[Row]) -> Row:
    """Sampling begins once torch is imported, and the time before that belongs to none of the lines that it sees."""
    seen = sum(row.seconds for row in sampled if row.part == "startup")
    return Row("startup", "startup", max(process.startup_seconds - seen, 0), device_is_busy=False)
