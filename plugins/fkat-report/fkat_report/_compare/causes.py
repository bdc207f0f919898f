"""What may explain a difference: a line that takes longer, or another version."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from fkat_core import format_seconds
from fkat_report._compare.pairing import Pair
from fkat_report._compare.record import BETWEEN, Record

_MOST_LINES = 2
_LEAST_SHARE = 0.25  # of the difference, or the line does not explain it
_PARTS = {"startup": "start-up", "compile": "start-up", "epoch_start": BETWEEN} | {
    part: part for part in ("checkpoint", "validation", "test", "predict")
}


def hot_lines(pair: Pair, part: str, growth: float, phase: str | None = None) -> tuple[tuple[str, str], ...]:
    """B's lines that took most of the `growth` of this row, in the row's unit. Those of a `phase` come first."""
    before, after = (_spots(side.record, part) for side in (pair.a, pair.b))
    if "hotspots" not in pair.a.record.summary:  # every line would look new
        return ()
    grown: list[tuple[float, dict[str, Any]]] = []
    for spot in after:
        # An edit above a line changes its number, and an edit of the line its text.
        same = [old for old in before if _text(old) == _text(spot)] or [
            old
            for old in before
            if _place(old) == _place(spot) and not any(_text(old) == _text(other) for other in after)
        ]
        was = sum(old["seconds"] for old in same)
        now = sum(other["seconds"] for other in after if _text(other) == _text(spot))
        if now - was >= _LEAST_SHARE * growth and all(_text(spot) != _text(other) for _, other in grown):
            grown.append((now - was, spot))
    grown = [one for one in grown if one[1]["phase"] == phase] or grown
    details = []
    for seconds, spot in sorted(grown, key=lambda one: -one[0])[:_MOST_LINES]:
        amount = f"{format_seconds(seconds)} more{'' if part == 'start-up' else ' a step'}"
        details.append(("where", f"{spot['location']} in {spot['function']}(), {amount}"))
        details += [("line", spot["source"])] if spot["source"] else []
    return tuple(details)


def _spots(record: Record, part: str) -> list[dict[str, Any]]:
    steps = 1 if part == "start-up" else max(len(record.numbers), 1)
    wanted = {part}
    if part in ("step", "pauses", BETWEEN):  # the samples do not tell these apart
        wanted = {"step", BETWEEN, record.stage}
    elif part == "wall time":
        wanted = {"step", *_PARTS.values()} - {"start-up"}
    return [
        spot | {"seconds": float(spot["seconds"]) / steps}
        for spot in record.summary.get("hotspots") or ()
        if _PARTS.get(spot["phase"], "step") in wanted
    ]


def _text(spot: dict[str, Any]) -> tuple[str, ...]:
    """Two checkouts of a project are seldom in one folder."""
    file, _, line = os.path.basename(spot["location"]).rpartition(":")
    return file, spot["function"], spot["source"] or line


def _place(spot: dict[str, Any]) -> tuple[str, ...]:
    return os.path.basename(spot["location"]), spot["function"]


def differences(a: Record, b: Record) -> list[dict[str, str]]:
    """What is not the same about the code, the versions and the devices, as far as both runs recorded it."""
    before, after = dict(_setup(a)), dict(_setup(b))
    has_packages = all((record.summary.get("provenance") or {}).get("packages") for record in (a, b))
    return [
        {"name": name, "a": before.get(name, "none"), "b": after.get(name, "none")}
        for name in before | after
        if before.get(name) != after.get(name)
        if (name in before and name in after) or (has_packages and name not in ("commit", "devices"))
    ]


def _setup(record: Record) -> Iterator[tuple[str, str]]:
    known = record.summary.get("provenance") or {}
    if commit := known.get("git_commit"):
        yield "commit", str(commit)[:10] + (" with edits" if known.get("git_dirty") else "")
    yield "command", shlex.join(record.summary["command"])
    if python := known.get("python"):
        yield "python", str(python)
    if devices := known.get("devices") or (record.device and [record.device.get("name")]):
        yield "devices", ", ".join(sorted(set(map(str, devices))))
    yield from sorted((str(name), str(version)) for name, version in (known.get("packages") or {}).items())
