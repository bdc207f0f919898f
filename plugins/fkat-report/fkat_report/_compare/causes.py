"""What may explain a difference: a line or a rank that takes longer."""

import operator
import os
from itertools import compress
from typing import Any, NamedTuple

from fkat_core import Process, format_seconds
from fkat_report._compare.pairing import Pair
from fkat_report._compare.record import BETWEEN, STEP_PHASES, Record
from fkat_report._compare.results import Details

_MOST_LINES = 2
_LEAST_SHARE = 0.25  # of the difference, or the line does not explain it
_CLEAR_SHARE = 0.1  # of a step
_CLEAR_SECONDS = 0.5  # in all, as lines are sampled
# The row of the comparison for a sampled line's phase. Any other phase is part of the step.
_PARTS = {
    "startup": "start-up",
    "compile": "start-up",
    "epoch_start": BETWEEN,
    "checkpoint": "checkpoint",
    "validation": "validation",
    "test": "test",
    "predict": "predict",
}

Spot = dict[str, Any]
"""One of the summary's `hotspots`."""


class _Growth(NamedTuple):
    """The seconds that one of B's lines took in each run."""

    spot: Spot
    a: float
    b: float

    @property
    def seconds(self) -> float:
        return self.b - self.a


def hot_lines(pair: Pair, part: str, growth: float, phase: str | None = None) -> Details:
    """Describe B's lines that each explain a quarter or more of `growth`, the change in the table's row `part`.

    `growth` is in that row's unit. If some of those lines are in `phase`, only they are described.
    """
    grown = [line for line in _lines(pair, part) if line.seconds >= _LEAST_SHARE * growth]
    in_phase = [line for line in grown if line.spot["phase"] == phase]
    return _details(in_phase or grown, part)


def lines_that_grew(pair: Pair, step: float) -> Details:
    """Describe the lines that clearly take at least twice as long in B, even if the whole step is no slower.

    `step` is the seconds of A's mean step.
    """
    least = max(_CLEAR_SHARE * step, _CLEAR_SECONDS / len(pair.b.record.numbers))
    grown = [line for line in _lines(pair, "step") if line.seconds >= max(least, line.a)]
    if pair.a.record.summary["status"] != "finished":  # it may never have reached them
        grown = [line for line in grown if line.a]
    return _details(grown, "step")


def _lines(pair: Pair, part: str) -> list[_Growth]:
    if "hotspots" not in pair.a.record.summary:  # every line would look new
        return []
    before = _spots(pair.a.record, part)
    after = _spots(pair.b.record, part)
    lines: dict[tuple[str, ...], _Growth] = {}
    for spot in after:
        was = sum(old["seconds"] for old in _same_line(spot, before, after))
        now = sum(other["seconds"] for other in after if _text(other) == _text(spot))
        lines.setdefault(_text(spot), _Growth(spot, was, now))
    return list(lines.values())


def _same_line(spot: Spot, before: list[Spot], after: list[Spot]) -> list[Spot]:
    """A's entries for this line of B's, matched by its text or else by its number.

    An edit above a line changes its number, and an edit of the line changes its text.
    """
    same_text = [old for old in before if _text(old) == _text(spot)]
    if same_text:
        return same_text
    texts_in_b = {_text(other) for other in after}
    return [old for old in before if _place(old) == _place(spot) and _text(old) not in texts_in_b]


def _details(lines: list[_Growth], part: str) -> Details:
    details = []
    for line in sorted(lines, key=lambda line: -line.seconds)[:_MOST_LINES]:
        spot = line.spot
        amount = f"{format_seconds(line.seconds)} more"
        if part != "start-up":
            amount += " a step"
        details.append(("where", f"{spot['location']} in {spot['function']}(), {amount}"))
        if spot["source"]:
            details.append(("line", spot["source"]))
    return tuple(details)


def _spots(record: Record, part: str) -> list[Spot]:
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


def _text(spot: Spot) -> tuple[str, ...]:
    """Identify a line by its file's name, function and source. The folder is left out, as checkouts differ in it."""
    file, _, line = os.path.basename(spot["location"]).rpartition(":")
    return file, spot["function"], spot["source"] or line


def _place(spot: Spot) -> tuple[str, ...]:
    return os.path.basename(spot["location"]), spot["function"]


def slowest_rank(pair: Pair, growth: float) -> tuple[str, str] | None:
    """A labelled sentence on the rank that the others wait for, or None if no rank explains the step's `growth`.

    A rank explains it if one of its phases has grown by a quarter of `growth` more than on the first rank.
    """
    a = pair.a.record
    b = pair.b.record
    if len(b.run.ranks) < 2 or a.run.ranks.keys() != b.run.ranks.keys() or b.device:
        return None
    grown = {}
    for rank, process in b.run.ranks.items():
        before = _own_work(a.run.ranks[rank], a.stage)
        after = _own_work(process, b.stage)
        if before and after:
            grown[rank] = {phase: after[phase] - before[phase] for phase in after}
    first = grown.get(min(b.run.ranks))
    if not first:
        return None
    beyond_the_first = []
    for rank, by_phase in grown.items():
        beyond_the_first += [(by_phase[phase] - first[phase], rank, phase) for phase in by_phase]
    seconds, rank, phase = max(beyond_the_first)
    if seconds < _LEAST_SHARE * growth:
        return None
    more = format_seconds(grown[rank][phase])
    return "rank", f"The others wait for rank {rank}, whose {phase} takes {more} more."


def _own_work(process: Process, stage: str) -> dict[str, float]:
    """The mean of each phase but waiting, over the steps that were not profiled."""
    totals = {phase: 0.0 for phase in STEP_PHASES if phase != "wait"}
    count = 0
    for index, table in enumerate(process.steps(stage)):
        plain = list(map(operator.not_, table.column("profiled")))
        if index == 0:
            plain[0] = False  # the first step warms up
        count += sum(plain)
        for phase in totals:
            totals[phase] += sum(compress(table.column(phase), plain))
    return {phase: seconds / count for phase, seconds in totals.items()} if count else {}
