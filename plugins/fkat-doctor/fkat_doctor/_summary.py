"""The doctor's part of a run's summary, from the account of time that each attempt leaves."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fkat_core import Process, RunFolder, Section, format_seconds
from fkat_doctor._limits import MOST_SUSPECTS
from fkat_doctor._record.whole_run import Row, WholeRun, shares

Spot = dict[str, Any]
"""A hotspot, as the summary has it: the seconds of one activity at one line."""

_HOTSPOTS = 20
_SHOWN = 5
_LIBRARY_LINES = 3
_LONGEST_LOCATION = 32
_LEAST_SHARE_SHOWN = 0.01
_IDLE = "device_idle_seconds"


def time_moves(folder: RunFolder) -> dict[str, dict[str, float]]:
    """For each recorded part of the time, the shares of it that samples show to be other activities."""
    moves: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row, share in _first_ranks_shares(folder):
        if row.activity != row.part:
            moves[row.part][row.activity] += share
    return moves


def hotspots(folder: RunFolder, summary: Mapping[str, Any]) -> list[Spot]:
    recorded = {part: float(seconds) for part, seconds in summary["time"].items()}
    for move in summary["time_moved"]:
        recorded[move["from"]] += move["seconds"]
        recorded[move["to"]] -= move["seconds"]
    rows = []
    for row, share in _first_ranks_shares(folder):
        rows.append(row._replace(seconds=share * recorded[row.part]))
    return _spots(rows)


def blamed_hotspots(folder: RunFolder, summary: Mapping[str, Any]) -> dict[str, list[Spot]]:
    """The hotspots of the ranks that a finding about time names, other than the first rank."""
    blamed = {finding["rank"] for finding in summary["findings"] if finding["cost"]}
    first_rank = min(folder.ranks, default=0)
    ranks = sorted(blamed.intersection(folder.ranks) - {first_rank})[:MOST_SUSPECTS]
    return {str(rank): _spots(WholeRun.of(folder.ranks[rank]).exact_rows()) for rank in ranks}


def sections(summary: Mapping[str, Any]) -> list[Section]:
    found = [_section(summary.get("hotspots", []), "", summary)]
    for rank, spots in summary.get("blamed_hotspots", {}).items():
        found.append(_section(spots, f" on rank {rank}", summary))
    return [section for section in found if section.rows]


def _spots(rows: list[Row]) -> list[Spot]:
    by_place: dict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.location:
            by_place[row.location, row.function, row.source, row.activity].append(row)
    has_device = any(row.device_is_busy for row in rows)
    spots = [_spot(its_rows, has_device) for its_rows in by_place.values()]
    return sorted(spots, key=lambda spot: -spot["seconds"])[:_HOTSPOTS]


def _spot(rows: list[Row], has_device: bool) -> Spot:
    first = rows[0]
    spot: Spot = {
        "location": first.location,
        "function": first.function,
        "source": first.source,
        "phase": first.activity,
        "seconds": sum(row.seconds for row in rows),
    }
    if has_device:
        spot[_IDLE] = sum(row.seconds for row in rows if not row.device_is_busy)
    libraries: Counter[tuple[tuple[str, str], ...]] = Counter()
    for row in rows:
        if row.library:
            libraries[tuple(row.library.items())] += row.seconds  # type: ignore[assignment]
    if libraries:
        costliest = libraries.most_common(_LIBRARY_LINES)
        spot["library"] = [dict(line, seconds=seconds) for line, seconds in costliest]
    return spot


def _section(spots: list[Spot], where: str, summary: Mapping[str, Any]) -> Section:
    title = f"The lines that took longest{where}:"
    measure = "seconds"
    if spots and _IDLE in spots[0]:  # the host's longest waits are for the device, and cost nothing
        title = f"The lines that took longest on the host{where}:"
        if summary.get("device"):
            title = f"The lines at which the device idled longest{where}:"
            measure = _IDLE
    least = _LEAST_SHARE_SHOWN * float(summary["wall_seconds"])
    longest = sorted(spots, key=lambda spot: -spot[measure])[:_SHOWN]
    shown = [spot for spot in longest if spot[measure] > least]
    return Section(title, list(_text_rows(shown, measure, least)))


def _text_rows(spots: Iterable[Spot], measure: str, least: float) -> Iterator[tuple[str, ...]]:
    for spot in spots:
        took = format_seconds(spot[measure])
        activity = spot["phase"].replace("_", " ")
        yield f"{took:>7}", activity, _short(spot), spot["source"]
        for line in spot.get("library", [])[:1]:
            if line["seconds"] > least and spot["phase"] != "startup":
                yield "", f"  {format_seconds(line['seconds'])} in", _short(line), line["source"]


def _short(spot: Mapping[str, Any]) -> str:
    """The location, without its folders if it is long, as a long row would lose the line number at its end."""
    location = str(spot["location"])
    return location if len(location) <= _LONGEST_LOCATION else os.path.basename(location)


def _first_ranks_shares(folder: RunFolder) -> list[tuple[Row, float]]:
    rows = []
    for process in folder.processes:
        if process.rank != min(folder.ranks):
            continue
        sampled = WholeRun.of(process).rows
        if sampled:
            rows += [*sampled, _unsampled_startup(process, sampled)]
    return shares(rows)


def _unsampled_startup(process: Process, sampled: list[Row]) -> Row:
    """A row with no line, for the start-up time before torch was imported, which is when sampling begins."""
    seen = sum(row.seconds for row in sampled if row.part == "startup")
    return Row("startup", "startup", max(process.startup_seconds - seen, 0), device_is_busy=False)
