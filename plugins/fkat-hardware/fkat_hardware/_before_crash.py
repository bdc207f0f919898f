"""What the GPUs said before a crash, for the summary."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fkat_core import Crash, Process, RunFolder, Section, format_seconds
from fkat_hardware import _xids
from fkat_hardware._health import KIND, XID_METRIC

KEY = "gpu_events"
_RECENT = 1800.0  # seconds, as a hang is reported that much later
_WHOSE = {"hardware": "the device", "application": "a program", "harmless": "no fault", "unknown": "unknown"}


def events(folder: RunFolder, crash: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Every rank's faults, as the rank that fails first need not have the bad GPU. None if no GPU was watched."""
    found = [
        {"rank": rank, "seconds_before": crash["time"] - time, "blame": blame, "what": what}
        for rank in folder.ranks
        for time, blame, what in _of_rank(folder, rank, with_xids=rank == crash["rank"])
    ]
    crashed = folder.ranks.get(crash["rank"])
    if not found and not (crashed and "hardware/gpu_index" in crashed.latest_metrics()):
        return None
    return sorted(found, key=lambda event: (event["blame"] != "hardware", -event["seconds_before"]))


def blame_the_node(processes: Sequence[Process], crashes: Sequence[Crash]) -> list[Crash] | None:
    """A GPU that broke shortly before, on any rank, is likelier the cause than whatever error came of it."""
    faults = {
        process.rank: event["message"]
        for process in processes
        for event in process.events("finding")
        if event["kind"] == KIND and event.get("key") != "throttled" and crashes[0].time - event["time"] < _RECENT
    }
    if not faults or crashes[0].cause in ("terminated", "interrupted"):
        return None
    first, *others = sorted(crashes, key=lambda crash: crash.rank not in faults)
    return [attrs.evolve(first, action="replace_node", advice=faults.get(first.rank) or min(faults.values())), *others]


def section(found: list[dict[str, Any]]) -> Section:
    if not found:
        return Section("No fault of that rank's GPU was seen before the crash.")
    rows = [(one["rank"], _when(one["seconds_before"]), _WHOSE[one["blame"]], one["what"]) for one in found]
    return Section("What the GPUs reported around the crash:", rows, columns=("rank", "seen", "cause", "what"))


def _of_rank(folder: RunFolder, rank: int, with_xids: bool) -> Iterator[tuple[float, str, str]]:
    process = folder.ranks[rank]
    faults = {event.get("key"): event for event in process.events("finding") if event["kind"] == KIND}
    for event in faults.values():
        yield event["time"], "hardware", re.sub(r"^GPU \d+ of \S+ (reported )?|\.$", "", event["message"])
    if with_xids and XID_METRIC in process.latest_metrics():
        last_heard = {one.values[XID_METRIC]: one.time for one in process.metrics() if XID_METRIC in one.values}
        for code, time in last_heard.items():
            blame, text = _xids.explain(int(code))
            if blame != "hardware":
                yield time, blame, text


def _when(seconds_before: float) -> str:
    return f"{format_seconds(abs(seconds_before))} {'before' if seconds_before >= 0 else 'after'}"
