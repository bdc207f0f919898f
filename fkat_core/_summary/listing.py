"""A row for each of many runs. It reads only what a row needs, as thousands have to take under a second."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from fkat_core._events import Finding
from fkat_core._store import layout, steps
from fkat_core._store.events import from_event, latest_of, seconds_jumped, standing_crash, without_withdrawn
from fkat_core._store.reader import RunFolder, RunFolderError
from fkat_core._summary.findings import costliest_first
from fkat_core._summary.status import crashes_of, current_processes, run_status
from fkat_core._text.ignoring import is_ignored

_RANKS_READ = 16
_WANTED = re.compile(
    rb'^\{"event":"(?:finding|withdrawn|clock_jump|crash|recovered|closing|end|dead)".*\n',
    re.MULTILINE,
)

Journal = list[dict[str, Any]]


class _Outcome(NamedTuple):
    """What has become of a run. A `crash` has at least a cause and a message."""

    status: str
    ended: float
    crash: dict[str, Any] | None


def list_runs(folder: str, rules: Sequence[str]) -> Iterator[dict[str, Any]]:
    for name in _names(folder):
        path = f"{folder}/{name}"
        folders_by_rank = _folders_by_rank(path)
        if not folders_by_rank:
            continue
        try:
            row = _row(path, folders_by_rank, rules)
        except (OSError, ValueError, LookupError, TypeError, RunFolderError):
            unknown = dict.fromkeys(["started", "seconds", "world_size", "finding", "crash"])
            row = {"status": "damaged", "steps": 0, "command": [], **unknown}
        yield {"id": name, "folder": path, **row}


def _folders_by_rank(path: str) -> list[list[str]]:
    """For each of the first ranks that has any, the folders of its processes, oldest first."""
    ranks_folder = f"{path}/{layout.RANKS}"
    ranks = sorted(int(name) for name in _names(ranks_folder) if name.isdecimal())
    by_rank = [_process_folders(f"{ranks_folder}/{rank}") for rank in ranks[:_RANKS_READ]]
    return [folders for folders in by_rank if folders]


def _row(path: str, folders_by_rank: list[list[str]], rules: Sequence[str]) -> dict[str, Any]:
    of_first_rank = folders_by_rank[0]
    oldest = _description(of_first_rank[0])
    newest = _description(of_first_rank[-1]) if len(of_first_rank) > 1 else oldest

    current_ranks = folders_by_rank[: newest["world_size"]]
    journals = [_events(folders[-1]) for folders in current_ranks]
    last_steps = [_last_step_of_rank(folders) for folders in current_ranks]
    outcome = _outcome_from_journals(journals) or _outcome_from_whole_record(path)
    seconds = outcome.ended - oldest["started"] - seconds_jumped(journals[0])
    earlier_journals = [_events(folder) for folders in folders_by_rank for folder in folders[:-1]]
    crash = outcome.crash
    return {
        "status": outcome.status,
        "steps": min(last_steps),
        "command": [str(word) for word in newest["command"]],
        "started": float(oldest["started"]),
        "seconds": max(float(seconds), 0.0),
        "world_size": newest["world_size"],
        "finding": _worst_finding(earlier_journals + journals, rules),
        "crash": {"cause": crash["cause"], "message": crash["message"]} if crash else None,
    }


def _outcome_from_journals(journals: list[Journal]) -> _Outcome | None:
    """The outcome from the journals alone, which is quick.

    None if a rank has not closed its record, or if a culprit has to be found among several.
    """
    ends = []
    for journal in journals:
        end = _first_event(journal, "end")
        if end is None:
            return None
        ends.append(end)
    if len(journals) > 1 and any(_first_event(journal, "crash") for journal in journals):
        return None

    crash = standing_crash(journals[0])
    statuses = {end["status"] for end in ends}
    if crash or "failed" in statuses:
        status = "failed"
    elif "stopped" in statuses:
        status = "stopped"
    else:
        status = "finished"
    return _Outcome(status, max(end["time"] for end in ends), crash)


def _outcome_from_whole_record(path: str) -> _Outcome:
    run = RunFolder(path)
    processes = current_processes(run)
    crashes = crashes_of(processes)
    status = run_status(run, crashes)
    ended = max(process.ended for process in processes)
    crash = {"cause": crashes[0].cause, "message": crashes[0].message} if crashes else None
    return _Outcome(status, ended, crash)


def _first_event(journal: Journal, kind: str) -> dict[str, Any] | None:
    return next((event for event in journal if event["event"] == kind), None)


def _worst_finding(journals: list[Journal], rules: Sequence[str]) -> dict[str, Any] | None:
    events = chain.from_iterable(journals)
    findings = [from_event(Finding, event) for event in events if event["event"] == "finding"]
    counted = [
        finding
        for finding in latest_of(findings).values()
        if not is_ignored(rules, finding.kind, finding.location, source=None)
    ]
    if not counted:
        return None
    worst = min(counted, key=lambda finding: costliest_first({"cost": finding.cost}))
    return {"kind": worst.kind, "message": worst.message, "location": worst.location}


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _process_folders(rank_folder: str) -> list[str]:
    folders = [f"{rank_folder}/{name}" for name in _names(rank_folder) if not name.startswith(".")]
    if len(folders) > 1:  # their names tell the time only to the second
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.sort(key=lambda folder: _description(folder)["opened"])
    return folders


def _description(folder: str) -> dict[str, Any]:
    with open(f"{folder}/{layout.PROCESS_FILE}", "rb", buffering=0) as file:
        return layout.decode(file.read())


def _events(folder: str) -> Journal:
    with open(f"{folder}/{layout.EVENTS_FILE}", "rb", buffering=0) as file:
        lines = _WANTED.findall(file.read())
    events = []
    for line in lines:
        with contextlib.suppress(ValueError):
            events.append(json.loads(line))
    return without_withdrawn(events)


def _last_step_of_rank(folders: list[str]) -> int:
    for folder in reversed(folders):
        step = _last_step(folder)
        if step:
            return step
    return 0


def _last_step(folder: str) -> int | None:
    segments = [name for name in _names(folder) if name.startswith("train-")]
    for name in sorted(segments, reverse=True):
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(steps.tail_offset(size))
            records = steps.intact(file.read())
        if records:
            number, *_ = steps.RECORD.unpack(records[-steps.RECORD.size :])
            return int(number)
    return None
