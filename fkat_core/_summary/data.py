"""A run folder boiled down to what `fkat summary --json` prints."""

import contextlib
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import attrs

from fkat_core._events import Crash, phases_of_every_step
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.settings import ignore_rules
from fkat_core._store import layout
from fkat_core._store.events import tags_in
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder, RunFolderError
from fkat_core._summary.action import with_action
from fkat_core._summary.attempts import account_for
from fkat_core._summary.blame import suspects
from fkat_core._summary.contributions import add_contributions, load_readers
from fkat_core._summary.findings import findings_of, trials_of
from fkat_core._summary.status import (
    crashes_of,
    current_processes,
    first_stop,
    newest_of,
    run_status,
    settled,
)
from fkat_core._summary.wall_time import unprofiled, wall_time_of
from fkat_core._text.messages import SettingsError
from fkat_core._window import Capture

_SOON_AFTER = 2.0  # seconds after a profiler's window in which a crash may still be its doing
_MAX_RANKS = 10**6


def summarize(run: RunFolder | str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """The summary of a run folder, as plain JSON values. Raises RunFolderError.

    `settings` are as `Run` takes them, for the plugins that add to it.
    """
    run = settled(run if isinstance(run, RunFolder) else RunFolder(run))
    summary: dict[str, Any] = {
        "plugin_errors": _by_message(run.processes, "plugin_error", "plugin"),
        "warnings": _by_message(run.processes, "warning"),
        "left_out": _by_message(run.processes, "left_out", "plugin"),
    }
    readers = load_readers(run, summary, settings)
    endings = _endings(run, readers)
    rules = _readers_rules(settings, summary["warnings"])
    summary |= _core_parts(run, endings, rules)

    # A plugin may give time to a phase that had none, or take all of one that was measured.
    never_marked = _phases_without_time(summary)
    summary["unmeasured"] = []
    add_contributions(readers, summary)
    still_empty = _phases_without_time(summary)
    summary["unmeasured"] = [phase for phase in still_empty if phase in never_marked]
    return summary


def _core_parts(run: RunFolder, endings: list[list[Crash]], rules: tuple[str, ...]) -> dict[str, Any]:
    newest = current_processes(run)
    first_rank = min(run.ranks, default=0)
    of_first_rank = [process for process in run.processes if process.rank == first_rank]
    all_ranks = range(min(run.world_size, _MAX_RANKS))
    missing_ranks = [rank for rank in all_ranks if rank not in run.ranks]
    trials = trials_of(newest[0]) if newest else []
    stop = first_stop(newest)
    crashes = endings[-1] if endings else []
    earlier_crashes = chain(*endings[:-1], _crashes_of_superseded(run))
    return {
        "format": run.format,
        "id": run.path.name,
        "folder": str(run.path),
        "status": run_status(run, crashes),
        "command": newest[0].command if newest else [],
        "started": of_first_rank[0].started if of_first_rank else None,
        "provenance": _provenance(of_first_rank[-1]) if of_first_rank else None,
        "world_size": run.world_size,
        "missing_ranks": missing_ranks,
        "steps": _completed_steps(run),
        "trials": trials,
        "subprocesses": _subprocesses(run),
        **wall_time_of(of_first_rank),
        **account_for(run.attempts, endings),
        "ranks": [_rank(process) for process in run.ranks.values()],
        "metrics": _metrics(run),
        "tags": _tags(run),
        "artifacts": _artifacts(run),
        "unmade_reports": _unmade_reports(run),
        "crash": _crash(run, crashes or _termination(stop), missing_ranks),
        "earlier_crashes": [attrs.asdict(crash) for crash in earlier_crashes],
        "stop": _stop(stop),
        **findings_of(run, bool(trials), rules),
        "plugins": _active_plugins(newest),
        "damaged": run.damaged,  # last, as it names what the reading above has met
        "sections": [],
    }


def _endings(run: RunFolder, readers: Plugins) -> list[list[Crash]]:
    """Each attempt's crashes. The culprit comes first, and says what to do about it."""
    endings = []
    earlier_culprits: list[Crash] = []
    for attempt in run.attempts:
        crashes = crashes_of(newest_of(attempt), readers)
        if crashes:
            crashes[0] = with_action(crashes[0], earlier_culprits)
            earlier_culprits.append(crashes[0])
        endings.append(crashes)
    return endings


def _phases_without_time(summary: dict[str, Any]) -> list[str]:
    """The phases that training must have had, and whose time lies in other parts."""
    expected = phases_of_every_step(summary["world_size"])
    if not summary["batches"]["train"]:
        return []
    return [phase for phase in expected if not summary["time"][phase]]


def _readers_rules(settings: dict[str, Any], warnings: list[dict[str, Any]]) -> tuple[str, ...]:
    """The reader's setting `ignore`. A mistake in the settings only adds a warning, so the run can still be read."""
    try:
        return ignore_rules(settings)
    except SettingsError as problem:
        message = f"only what the job itself ignored is left out: {problem}"
        warnings.append({"message": message, "ranks": []})
        return ()


def _subprocesses(run: RunFolder) -> list[dict[str, Any]]:
    children = []
    for folder in run.path.glob(f"{layout.SUBPROCESSES}/*"):
        with contextlib.suppress(RunFolderError):  # it is being made
            children.append(RunFolder(folder))
    recorded = [child for child in children if child.processes]
    recorded.sort(key=lambda child: child.processes[0].opened)
    return [
        {
            "folder": str(child.path),
            "command": child.processes[0].command,
            "status": run_status(child, crashes_of(current_processes(child))),
            "steps": _completed_steps(child),
        }
        for child in recorded
    ]


def _crash(run: RunFolder, crashes: list[Crash], missing_ranks: list[int]) -> dict[str, Any] | None:
    if not crashes:
        return None
    culprit, *others = crashes
    unseen_suspects = suspects(culprit, missing_ranks)
    lies_elsewhere = unseen_suspects or _came_from_outside(culprit)
    return {
        **attrs.asdict(culprit),
        "victims": _victims(culprit, others),
        "suspects": unseen_suspects,
        "profilers": [] if lies_elsewhere else _profilers_near(run, culprit),
    }


def _victims(culprit: Crash, others: list[Crash]) -> list[dict[str, Any]]:
    collective = culprit.collective or {}
    waiting_ranks = set(collective.get("waiting_ranks", ()))
    first_rank_with_stack = {culprit.stack: culprit.rank}
    victims = []
    for crash in others:
        is_waiting = crash.stuck or crash.lost_a_peer or crash.rank in waiting_ranks
        victim = {"role": "waiting" if is_waiting else "victim", **attrs.asdict(crash)}
        # A thousand ranks wait at one line, which is said once.
        first_rank = first_rank_with_stack.setdefault(crash.stack, crash.rank)
        if crash.stack and first_rank != crash.rank:
            victim.update(stack="", same_stack_as=first_rank)
        victims.append(victim)
    return victims


def _came_from_outside(crash: Crash) -> bool:
    was_told_to_end = crash.cause in ("terminated", "interrupted") and not crash.stuck
    return was_told_to_end or crash.action == "replace_node"


def _crashes_of_superseded(run: RunFolder) -> Iterator[Crash]:
    """The crashes of processes that ran beside a later one of their rank, as in a sweep."""
    for attempt in run.attempts:
        newest = set(newest_of(attempt))
        for process in attempt:
            if process not in newest and process.crash:
                yield process.crash


def _profilers_near(run: RunFolder, crash: Crash) -> list[str]:
    """The profilers that were recording at the time, or had only just stopped."""
    if crash.rank not in run.ranks:
        return []
    events = run.ranks[crash.rank].events("window")
    last_events = {event["plugin"]: event for event in events if event["time"] <= crash.time + 0.5}
    return sorted(
        plugin for plugin, event in last_events.items() if event["is_open"] or crash.time - event["time"] < _SOON_AFTER
    )


def _termination(stop: dict[str, Any] | None) -> list[Crash]:
    """A crash that stands for a clean stop after SIGTERM, as the job has not finished. Empty for any other stop."""
    if not stop or stop.get("signal") != "SIGTERM":
        return []
    heard_at = stop.get("heard_at")
    step = heard_at if isinstance(heard_at, int) else stop["step"]
    details: dict[str, Any] = {
        "signal": "SIGTERM",
        "exit_code": 143,
        "time": stop["time"],
        "stage": stop.get("heard_in") or stop.get("stage"),
    }
    crash = Crash("terminated", stop["rank"], step, "stopped cleanly after SIGTERM", **details)
    return [with_action(crash, [])]


def _stop(event: dict[str, Any] | None) -> dict[str, Any] | None:
    if not event:
        return None
    return {name: event.get(name) for name in ("reason", "rank", "step", "stage", "signal")}


def _provenance(process: Process) -> dict[str, Any] | None:
    known: dict[str, Any] = {}
    for event in process.events("provenance"):
        known.update(event)
    if not isinstance(known.get("packages"), dict):
        return None
    devices = known.get("devices") or [known.get("cpu")]
    facts = {name: value for name, value in known.items() if name not in ("event", "time", "cpu")}
    return dict.fromkeys(("git_commit", "git_dirty", "python")) | facts | {"devices": devices}


def _completed_steps(run: RunFolder) -> int:
    """The last step that every rank has completed."""
    last_steps = dict.fromkeys(run.ranks, 0)
    for process in run.processes:
        if process.rank not in last_steps:
            continue
        step = process.last_step
        if step is not None:
            last_steps[process.rank] = step
    return min(last_steps.values(), default=0)


def _rank(process: Process) -> dict[str, Any]:
    peaks = (max(unprofiled(table, "rss") or table.column("rss")) for table in process.steps())
    return {
        "rank": process.rank,
        "host": process.host,
        "pid": process.pid,
        "step": process.last_step or 0,
        "peak_rss": layout.json_number(max(peaks, default=0)),
    }


def _metrics(run: RunFolder) -> dict[str, float | str]:
    """Each metric's last value, from the lowest rank that has logged it."""
    metrics: dict[str, float] = {}
    for process in sorted(run.processes, key=lambda process: -process.rank):
        metrics.update(process.latest_metrics())
    return {name: layout.json_number(value) for name, value in sorted(metrics.items())}


def _tags(run: RunFolder) -> dict[str, str]:
    """Each tag's last value on any rank, unless that is empty."""
    events = [event for process in run.processes for event in process.events("tags")]
    events.sort(key=lambda event: event["time"])
    return {name: value for name, value in tags_in(events).items() if value}


def _artifacts(run: RunFolder) -> list[dict[str, Any]]:
    by_key = {artifact.key: artifact for process in run.processes for artifact in process.artifacts}
    order = operator.attrgetter("plugin", "stage", "step", "rank", "key")
    return [
        {
            "plugin": artifact.plugin,
            "stage": artifact.stage,
            "step": artifact.step,
            "rank": artifact.rank,
            "path": f"{layout.ARTIFACTS}/{artifact.key}",
        }
        for artifact in sorted(by_key.values(), key=order)
    ]


def _unmade_reports(run: RunFolder) -> list[str]:
    """The plugins whose recordings have not all been made into reports."""
    plugins: set[str] = set()
    for process in run.processes:
        captures = Capture.all_in(process.folder / layout.CAPTURES)
        plugins.update(capture.plugin for capture in captures if capture.stamp)
    return sorted(plugins)


def _active_plugins(processes: Iterable[Process]) -> list[str]:
    names: set[str] = set()
    for process in processes:
        for event in process.events("plugins"):
            names.update(map(str, event["active"]))
    return sorted(names)


def _by_message(processes: Iterable[Process], kind: str, *keys: str) -> list[dict[str, Any]]:
    """The events of a kind. Those that agree in `keys` and message are one entry, with the ranks that had it."""
    fields = (*keys, "message")
    ranks_by_values: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for process in processes:
        for event in process.events(kind):
            values = tuple(event[field] for field in fields)
            ranks_by_values[values].add(process.rank)
    return [
        {**dict(zip(fields, values, strict=True)), "ranks": sorted(ranks)} for values, ranks in ranks_by_values.items()
    ]
