"""Judges a run's record again, with the checks that are installed here. It writes nothing."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fkat_core._events import Finding
from fkat_core._plugins import discovery
from fkat_core._plugins.guard import Plugin, ShownComplaints, disable
from fkat_core._plugins.loading import import_plugins, import_selected
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.settings import ignore_rules, load_recorded
from fkat_core._store.events import from_event, in_its_trial, trial_offsets
from fkat_core._store.findings import fields_of
from fkat_core._store.process import Process
from fkat_core._store.process_record import ProcessRecord
from fkat_core._store.reader import RunFolder
from fkat_core._summary.findings import apart_from_ignored, merge_findings, trials_of
from fkat_core._summary.status import current_processes, settled
from fkat_core._text.messages import SettingsError, say


def diagnose(run: RunFolder | str | os.PathLike[str], **settings: Any) -> list[dict[str, Any]]:
    """The findings of a run, as in its summary, after the installed plugins have judged its record again.

    Findings that no `judge` hook made stand as recorded, as do those of a plugin that is missing or fails, which
    costs a message. `settings` are as `Run` takes them. Raises RunFolderError.
    """
    run = settled(run if isinstance(run, RunFolder) else RunFolder(run))
    if not run.processes:
        return []
    for_all_runs = {candidate.name for candidate in discovery.candidates(discovery.READERS)}
    try:
        judges = _load_judges(run, settings)
    except SettingsError as problem:  # such as a recorded option that this version does not have
        say(f"the findings stand as recorded: {problem}")
        judges = []
    rules = ignore_rules(settings)
    findings = {}
    for attempt in run.attempts:
        for process in attempt:
            names = _judges_of(process) | for_all_runs
            its_judges = [judge for judge in judges if judge.name in names]
            found = _judge_again(process, attempt, its_judges)
            findings[process], _ = apart_from_ignored(found, process.ignore_rules + rules)
    return merge_findings(findings, has_trials=bool(trials_of(current_processes(run)[0])))


def verdict_of(plugin: Plugin, record: ProcessRecord) -> list[Finding] | None:
    """What the plugin finds in a record. None if it has failed, or stands aside."""

    def judge() -> list[Finding]:
        findings = list(plugin.call("judge", record=record) or ())
        for finding in findings:
            if not isinstance(finding, Finding):
                kind = type(finding).__name__
                raise TypeError(f"judge has to return findings, and not a {kind}")
        return findings

    verdict: list[Finding] | None = plugin.guard("judge", judge)
    return verdict


def _judge_again(
    process: Process,
    attempt: Sequence[Process],
    judges: Sequence[Plugin],
) -> list[Finding]:
    events = process.events("finding")
    offsets = trial_offsets(process.events("trial"))
    for plugin in judges:
        record = ProcessRecord(process, plugin.name, not process.alive, lambda: attempt)
        verdict = verdict_of(plugin, record) if plugin.active else None
        if verdict is None:
            continue
        events = [event for event in events if event.get("judge") != plugin.name]
        for finding in verdict:
            placed = in_its_trial(finding, offsets, process.last_step or 0)
            events.append(fields_of(placed))
    return [from_event(Finding, event) for event in events]


def _judges_of(process: Process) -> set[str]:
    event = process.last_event("plugins") or {}
    names = event.get("judges")
    return set(map(str, names)) if isinstance(names, list) else set()


def _load_judges(run: RunFolder, arguments: Mapping[str, object]) -> list[Plugin]:
    """Load the installed readers, and the run's own plugins, that implement `judge`.

    The run folder only names its plugins. What is imported is what is installed or configured here.
    """
    names = {name for process in run.processes for name in _judges_of(process)}
    settings = load_recorded(current_processes(run)[0], arguments, names)
    for name in sorted(names - settings.known.keys()):
        say(f"{name} is not installed here, so its findings stand as recorded.")
    own = import_selected(settings)
    readers = import_plugins(discovery.candidates(discovery.READERS), {})
    complaints = ShownComplaints(" Its findings stand as recorded.")
    for name, error in (readers.broken | own.broken).items():
        disable(complaints, name, error, "while being imported")
    loaded = readers.loaded + own.loaded
    judges = {plugin.name: plugin for plugin in loaded if "judge" in plugin.hooks}
    return Plugins(judges.values(), complaints, {}).active()
