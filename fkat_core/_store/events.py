"""What the events of a journal stand for."""

from collections.abc import Iterable
from typing import Any, TypeVar

import attrs

from fkat_core._events import Finding

T = TypeVar("T")


def from_event(cls: type[T], event: dict[str, Any]) -> T:
    """An instance of an attrs class, from those of its fields that the event has."""
    names = attrs.fields_dict(cls)  # type: ignore[arg-type]
    return cls(**{name: event[name] for name in names if name in event})


def standing_crash(events: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first crash that the process did not recover from. What follows a crash is only a consequence."""
    crashes: list[dict[str, Any]] = []
    for event in events:
        if event["event"] == "crash":
            if event.get("corrects"):
                crashes.clear()
            crashes.append(event)
        elif event["event"] == "recovered":
            crashes = [crash for crash in crashes if not _recovers_from(event, crash)]
    if any(_is_orderly_closing(event) for event in events):
        crashes = [crash for crash in crashes if crash["cause"] != "hang"]
    return crashes[0] if crashes else None


def _recovers_from(recovery: dict[str, Any], crash: dict[str, Any]) -> bool:
    """A recovery that names no cause is from every crash."""
    return "cause" not in recovery or recovery["cause"] == crash["cause"]


def _is_orderly_closing(event: dict[str, Any]) -> bool:
    return event["event"] == "closing" and event.get("status") in ("finished", "stopped")


def seconds_jumped(events: Iterable[dict[str, Any]]) -> float:
    """By how much the wall clock was put forward, in all."""
    return sum(float(event["seconds"]) for event in events if event["event"] == "clock_jump")


def tags_in(tag_events: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Each tag's last value."""
    tags = {}
    for event in tag_events:
        for name, value in event["tags"].items():
            tags[name] = str(value)
    return tags


def latest_of(findings: Iterable[Finding]) -> dict[tuple[object, ...], Finding]:
    """The findings by their identity, as a later one replaces an earlier one."""
    return {finding.identity: finding for finding in findings}


def without_withdrawn(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The events, less each finding that a later one has withdrawn."""
    withdrawn = set()
    kept = []
    for event in reversed(events):
        if event["event"] == "withdrawn":
            withdrawn.add(_subject(event))
        is_finding = event["event"] in ("finding", "ignored")
        if is_finding and withdrawn and _subject(event) in withdrawn:
            continue
        kept.append(event)
    return kept[::-1]


def _subject(event: dict[str, Any]) -> str:
    """The identity of the event's finding. It is text, because a damaged event may hold an unhashable list."""
    return repr(from_event(Finding, event).identity)


def trial_offsets(trial_events: list[dict[str, Any]]) -> list[int]:
    """For each trial, the number to subtract from the run's step to get the trial's own step."""
    offsets = [0]
    for event in trial_events:
        earlier_trials = max(event["number"] - 1, 0)
        del offsets[earlier_trials:]
        offsets.append(event["offset"])
    return offsets


def in_its_trial(finding: Finding, offsets: list[int], current_step: int) -> Finding:
    """The finding with `trial` and `trial_step` filled in, if it belongs to a trial after the first.

    The finding's step decides, as a plugin may report it when the next trial has begun.
    """
    step = finding.step or current_step
    begun = (number for number, offset in enumerate(offsets, 1) if offset < step)
    trial = finding.trial or max(begun, default=1)
    if not 1 < trial <= len(offsets):
        return finding
    trial_step = finding.step
    if trial_step:
        trial_step -= offsets[trial - 1]
    return attrs.evolve(finding, trial=trial, trial_step=trial_step)
