"""The page's cards for a crash and for findings, and the marks in the charts that lead to them."""

import re
from collections import defaultdict
from typing import Any

from fkat_core.toolkit import name_ranks, name_samples, what_to_do
from fkat_report._html import stack
from fkat_report._html.verdict import Summary, is_preempted, main_stage, name_phase

_MAX_STACKS = 8
_MAX_MARKED_ATTEMPTS = 20
_FIGURE = re.compile(r"\d[\d.,]*( [µm]?s\b| [kMGT]?B\b)?")


def crash_card(crash: Summary) -> dict[str, Any]:
    """The data for the crash's card: the rank at fault, and the other ranks with one entry for each stack."""
    groups = [] if is_preempted(crash) else _victims_by_stack(crash)
    others = [_other_ranks(group, crash) for group in groups[:_MAX_STACKS]]
    return _with_stack(crash) | {
        "others": others,
        "unlisted": len(groups) - len(others),
        "batch": _batch(crash),
        "to_do": what_to_do(crash),
    }


def _victims_by_stack(crash: Summary) -> list[dict[str, Any]]:
    """The first victim with each stack and role, with the `ranks` of all that are like it."""
    stacks = {failure["rank"]: failure["stack"] for failure in (crash, *crash["victims"])}
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for victim in crash["victims"]:
        text = stacks[victim.get("same_stack_as", victim["rank"])]
        group = groups.setdefault((text, victim["role"]), {**victim, "stack": text, "ranks": []})
        group["ranks"].append(victim["rank"])
    return list(groups.values())


def _other_ranks(group: Summary, crash: Summary) -> dict[str, Any]:
    location = group["location"] or stack.own_location(group["stack"])
    if group["role"] == "waiting":
        fate = "waited too" if crash["suspects"] else "waited for it"
        location = location or (crash["collective"] or {}).get("location")
    else:
        fate = "ended afterwards"
    who = name_ranks(sorted(group["ranks"]))
    return _with_stack({**group, "location": location}) | {"who": who, "fate": fate}


def _batch(event: Summary) -> str | None:
    return name_samples(event["samples"], most=64) if event.get("samples") else None


def _with_stack(crash: Summary) -> dict[str, Any]:
    function, source = stack.line_at(crash["stack"], crash["location"])
    blocks = stack.blocks(crash["stack"], crash["location"])
    return {**crash, "function": function, "source": source, "blocks": blocks}


def finding_cards(summary: Summary) -> list[dict[str, Any]]:
    """The data for the findings' cards. Findings that differ only in their rank and their figures share a card."""
    groups = defaultdict(list)
    for finding in summary["findings"]:
        identity = (
            finding["kind"],
            finding.get("key"),
            finding["location"],
            finding.get("trial"),
            finding["step"],
            _FIGURE.sub("", finding["message"]),
        )
        groups[identity].append(finding)
    return [_finding_card(alike, summary["world_size"]) for alike in groups.values()]


def _finding_card(alike: list[dict[str, Any]], world_size: int) -> dict[str, Any]:
    first = alike[0]
    ranks = sorted({rank for finding in alike for rank in finding["ranks"]})
    return first | {
        "who": name_ranks(ranks) if ranks and world_size > 1 else None,
        "during": name_phase(first["phase"]) if first["phase"] not in (None, "other") else None,
        "chart": _chart_for(first["kind"]),
        "batch": _batch(first),
    }


def _chart_for(kind: str) -> str:
    if re.search("memory|leak", kind):
        return "memory"
    if re.search("finite|^loss_", kind):
        return "loss"
    return "times"


def marks(summary: Summary, cards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What the charts point out: a `label` at a `step` or a `phase`, and the `target` that explains it."""
    found = [_mark_of_finding(card, number) for number, card in enumerate(cards, 1)]
    restarts = list(enumerate(summary["attempts"], 1))[1:]
    for number, attempt in restarts[-_MAX_MARKED_ATTEMPTS:]:
        step = attempt["first_step"]
        if step is not None:
            found.append(_mark(step, f"attempt {number}", "attempts", "faint"))
    return found + _marks_of_end(summary)


def _mark_of_finding(card: dict[str, Any], number: int) -> dict[str, Any]:
    mark = {"label": str(number), "target": f"finding-{number}", "tone": "notice"}
    if card["step"] is not None:
        return {"step": card["step"], **mark}
    return {"phase": card["phase"], "rank": card["rank"], **mark}


def _marks_of_end(summary: Summary) -> list[dict[str, Any]]:
    """A mark for the crash or the stop, if that came in the stage that the charts show."""
    crash = summary["crash"]
    if crash and not is_preempted(crash):
        end = crash
        label = "hang" if crash["cause"] == "hang" else "crash"
        tone = "alarm"
    else:
        end = summary["stop"] or crash
        label = "stop"
        tone = "faint"
    if end and (end["stage"] or "train") == main_stage(summary):
        return [_mark(end["step"], label, "verdict", tone)]
    return []


def _mark(step: int, label: str, target: str, tone: str) -> dict[str, Any]:
    return {"step": step, "label": label, "target": target, "tone": tone}
