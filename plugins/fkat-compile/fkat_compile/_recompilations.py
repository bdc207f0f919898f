"""Finds `recompilation`: code that is compiled again and again for one reason, or until Dynamo gives up."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from fkat_compile._guards import Cause, cause_of
from fkat_compile._record import Compiled, Line, compilations_in
from fkat_core import Finding, format_seconds

_FEWEST_STEPS = 4  # sizes that become dynamic, and a short last batch, take up to three
_GUARDS_LISTED = 8


class Repeats(NamedTuple):
    """The recompilations of one piece of code for one cause."""

    cause: Cause
    compilations: list[Compiled]

    @property
    def line(self) -> Line:
        """The line of the guard that failed, or else the first line of the function."""
        for compiled in self.compilations:
            if compiled.guard_line:
                return compiled.guard_line
        return self.compilations[0].start

    @property
    def seconds(self) -> float:
        return sum(compiled.seconds for compiled in self.compilations)

    @property
    def keeps_coming(self) -> bool:
        """Whether the cause strikes in several steps of one trial.

        Many compilations in one step are the layers of a model, and one in each trial is a sweep.
        """
        steps: dict[int, set[object]] = defaultdict(set)
        for compiled in self.compilations:
            steps[compiled.trial].add((compiled.stage, compiled.step))
        most_steps = max(len(in_trial) for in_trial in steps.values())
        return not self.cause.is_routine and most_steps >= _FEWEST_STEPS


def repeats_by_code(evidence: Mapping[str, Any]) -> list[list[Repeats]]:
    """A list for each piece of code that was compiled again, with its commonest cause first."""
    by_code: dict[int, dict[Cause, list[Compiled]]] = defaultdict(lambda: defaultdict(list))
    for compiled in compilations_in(evidence):
        if compiled.earlier:
            by_code[compiled.code][cause_of(compiled.guard)].append(compiled)
    found = []
    for by_cause in by_code.values():
        repeats = [Repeats(cause, compilations) for cause, compilations in by_cause.items()]
        repeats.sort(key=lambda of_cause: -len(of_cause.compilations))
        found.append(repeats)
    return found


def judge_recompilations(evidence: Mapping[str, Any], rank: int) -> list[Finding]:
    """One finding for each function and cause: the costliest, if several pieces between graph breaks have it."""
    findings = [_judge_code(repeats, rank) for repeats in repeats_by_code(evidence)]
    worst: dict[object, Finding] = {}
    for finding in sorted(filter(None, findings), key=lambda finding: -(finding.cost or 0)):
        worst.setdefault(finding.key, finding)
    return list(worst.values())


def _judge_code(repeats: list[Repeats], rank: int) -> Finding | None:
    everything: list[Compiled] = []
    for of_cause in repeats:
        everything += of_cause.compilations
    everything.sort(key=lambda compiled: compiled.earlier)
    refusal = next((compiled for compiled in everything if compiled.is_over_limit), None)
    chief = next((of_cause for of_cause in repeats if of_cause.keeps_coming), None)
    if chief is None:
        if refusal is None:
            return None
        chief = repeats[0]

    first = chief.compilations[0]
    name = f"{first.start.function}()"
    if first.follows_break:
        name = f"The part of {name} after line {first.start.number}"
    count = refusal.earlier - 1 if refusal else everything[-1].earlier
    seconds = sum(compiled.seconds for compiled in everything)
    mostly = "mostly " if len(repeats) > 1 else ""
    times = "time" if count == 1 else "times"
    message = f"{name} was recompiled {count:,} {times} in {format_seconds(seconds)}, "
    message += f"{mostly}because {chief.cause.words}."
    if refusal:
        outcome = "raised an error" if refusal.is_fatal else "now runs it eagerly for each new case"
        message += f" Dynamo reached its limit at {_when(refusal)}, and {outcome}."
    return Finding(
        "recompilation",
        message,
        rank,
        first.step if first.stage == "train" else None,
        advice=chief.cause.advice,
        evidence=[_describe(compiled) for compiled in everything[:_GUARDS_LISTED]],
        cost=seconds,
        key=f"{first.start.file} {first.start.function} {chief.cause.words}",
        **chief.line.finding_fields,
    )


def _when(compiled: Compiled) -> str:
    if compiled.stage is None:
        return "a time outside training"
    if compiled.stage == "train":
        return f"step {compiled.step:,}"
    return f"{compiled.stage} batch {compiled.step:,}"


def _describe(compiled: Compiled) -> str:
    return f"At {_when(compiled)} this guard failed: {compiled.guard or 'unknown'}"
