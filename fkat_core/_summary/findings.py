"""The summary's findings, and the trials that they belong to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from fkat_core._events import Finding
from fkat_core._store.events import latest_of
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder
from fkat_core._text.ignoring import is_ignored

Entry = dict[str, Any]
"""A finding as the summary has it."""


def findings_of(run: RunFolder, has_trials: bool, rules: Sequence[str]) -> dict[str, list[Entry]]:
    """The summary's `findings` and `ignored_findings`. The reader's `rules` may ignore more than the job did."""
    counted = {}
    ignored = {}
    for process in run.processes:
        counted[process], newly_ignored = apart_from_ignored(process.findings, rules)
        ignored[process] = process.ignored_findings + newly_ignored
    return {
        "findings": merge_findings(counted, has_trials),
        "ignored_findings": merge_findings(ignored, has_trials),
    }


def apart_from_ignored(
    findings: Iterable[Finding],
    rules: Sequence[str],
) -> tuple[list[Finding], list[Finding]]:
    """The latest version of each finding, in two lists: those that count, and those that are ignored."""
    counted = []
    ignored = []
    for finding in latest_of(findings).values():
        if is_ignored(rules, finding.kind, finding.location, finding.source):
            ignored.append(finding)
        else:
            counted.append(finding)
    return counted, ignored


def merge_findings(by_process: dict[Process, list[Finding]], has_trials: bool) -> list[Entry]:
    """The latest version of each finding, with the ranks that it is about, and the costliest first."""
    entries: dict[object, Entry] = {}
    reporters: dict[object, set[int]] = defaultdict(set)
    for process, findings in by_process.items():
        for finding in findings:
            # While the first trial ran, nobody knew that others would follow.
            if has_trials and (finding.trial or 1) == 1:
                finding = attrs.evolve(finding, trial=1, trial_step=finding.step)
            reporters[finding.identity].add(process.rank)
            entries[finding.identity] = attrs.asdict(finding)

    for identity, entry in entries.items():
        if entry["rank"] is not None:
            entry["ranks"] = [entry["rank"]]
        elif len(reporters[identity]) > 1:
            entry["ranks"] = sorted(reporters[identity])
        else:
            entry["ranks"] = []  # what names no rank and comes from one is about the whole job
    return sorted(entries.values(), key=costliest_first)


def costliest_first(finding: Entry) -> tuple[bool, float]:
    """A key to sort by. A finding with no cost in seconds, like a leak, is worse than any that has one."""
    cost = finding.get("cost")
    return cost is not None, -(cost or 0)


def trials_of(process: Process) -> list[dict[str, int]]:
    """The steps of each trial, if the process trained several models one after another. Otherwise empty."""
    spans = [_Span(offset=0)]
    for event in process.events("trial"):
        if event["number"] > len(spans):
            spans[-1].last_step = event["offset"]
        earlier_trials = max(event["number"] - 1, 0)
        del spans[earlier_trials:]
        spans.append(_Span(event["offset"]))
    spans[-1].last_step = process.last_step or 0
    if len(spans) == 1:
        return []
    return [
        {
            "trial": number,
            "steps": max(span.last_step - span.offset, 0),
            "first_step": span.offset + 1,
            "last_step": span.last_step,
        }
        for number, span in enumerate(spans, 1)
    ]


@attrs.define
class _Span:
    """The run's steps that belong to a trial: those after `offset`, up to `last_step`."""

    offset: int
    last_step: int = 0
