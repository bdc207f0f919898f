"""Finds `graph_break`: a line of the user's that cuts compiled work in two, or leaves a whole function uncompiled."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from fkat_compile._record import Break, Compiled, Line, breaks_in, compilations_in
from fkat_core import Finding, format_seconds

_MOST_FINDINGS = 3

_ON_PURPOSE_OR_UNAVOIDABLE = re.compile(
    r"graph_break\b|disable|backward|autograd\.grad|zero_grad|[Oo]ptimizer",
)
# Each entry has a pattern of Dynamo's reason, that reason in plain words, and the advice. The first match counts.
_REASONS = [
    (
        r"Tensor\.(item|tolist)|[Dd]ata.dependent operator",
        "reads a tensor's value into Python",
        "Keep the value in a tensor, and read it outside the compiled code.",
    ),
    (
        r"generic_jump|[Dd]ata.dependent (branch|jump)",
        "branches on a tensor's value",
        "Use torch.where or torch.cond, or make the check outside the compiled code.",
    ),
    (
        r"[Dd]ynamic shape operator",
        "makes a tensor whose shape depends on the data",
        "Keep the shape fixed with a mask, or set torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    ),
    (
        r"\bprint\b|\b[Ll]ogg(er|ing)\b",
        "prints or logs",
        "Do that outside the compiled code, or only if not torch.compiler.is_compiling().",
    ),
]
_OTHER_REASON = (
    "does something that Dynamo cannot trace",
    "Move it out of the compiled code. TORCH_LOGS=graph_breaks shows Dynamo's own hints.",
)


class Site(NamedTuple):
    """All the graph breaks at one line."""

    line: Line
    reason: str
    seconds: float
    """The time spent compiling the pieces that follow it, or on the attempt that it ended."""
    splits_work: bool
    """There are compiled operations on both sides of it."""
    eager_function: str | None
    """The function that the job asked to compile, if the break leaves it wholly uncompiled."""

    @property
    def is_a_fault(self) -> bool:
        is_costly = self.splits_work or self.eager_function is not None
        if not is_costly or not self.line.is_users:
            return False
        return not _ON_PURPOSE_OR_UNAVOIDABLE.search(self.reason)


def sites_of(evidence: Mapping[str, Any]) -> list[Site]:
    """The lines at which graphs break: first those that leave a function uncompiled, and then the costliest."""
    compilations = compilations_in(evidence)
    by_line: dict[str, list[Break]] = defaultdict(list)
    callees: list[Line] = []
    for graph_break in breaks_in(evidence):
        by_line[graph_break.stack[-1].location].append(graph_break)
        if not graph_break.skips_function:
            callees += graph_break.stack[1:]
    sites = [_site(breaks, compilations, callees) for breaks in by_line.values()]
    return sorted(sites, key=lambda site: (site.eager_function is None, -site.seconds))


def judge_breaks(evidence: Mapping[str, Any], rank: int) -> list[Finding]:
    faults = [site for site in sites_of(evidence) if site.is_a_fault]
    return [_finding(site, rank) for site in faults[:_MOST_FINDINGS]]


def _site(breaks: list[Break], compilations: list[Compiled], callees: list[Line]) -> Site:
    resumable = []
    cut_at: set[Line] = set()
    skipped: list[Line] = []
    for graph_break in breaks:
        if graph_break.skips_function:
            skipped.append(graph_break.stack[0])
        else:
            resumable.append(graph_break)
            cut_at.update(graph_break.stack)

    pieces = []
    for compiled in compilations:
        starts = cut_at if compiled.follows_break else skipped
        if compiled.start in starts:
            pieces.append(compiled)

    example = resumable[0] if resumable else breaks[0]
    return Site(
        example.stack[-1],
        example.reason,
        seconds=sum(compiled.seconds for compiled in pieces),
        splits_work=any(_has_work_on_both_sides(line, compilations) for line in cut_at),
        eager_function=_outermost_function(skipped, callees),
    )


def _outermost_function(skipped: list[Line], callees: list[Line]) -> str | None:
    """The first of the skipped functions that is not merely called by compiled code."""
    for line in skipped:
        if not any(line.is_in_function_of(callee) for callee in callees):
            return line.function
    return None


def _has_work_on_both_sides(line: Line, compilations: list[Compiled]) -> bool:
    """Whether the line's function has compiled operations both before and after it, unlike `return loss.item()`."""
    has_work_before = False
    has_work_after = False
    for piece in compilations:
        if not piece.operations or not piece.start.is_in_function_of(line):
            continue
        if piece.follows_break and piece.start.number >= line.number:
            has_work_after = True
        else:
            has_work_before = True
    return has_work_before and has_work_after


def _words_and_advice(reason: str) -> tuple[str, str]:
    for pattern, words, advice in _REASONS:
        if re.search(pattern, reason):
            return words, advice
    return _OTHER_REASON


def _finding(site: Site, rank: int) -> Finding:
    words, advice = _words_and_advice(site.reason)
    took = format_seconds(site.seconds)
    if site.eager_function:
        message = f"{site.eager_function}() is not compiled at all, because of a line that {words}."
        cost = f"Dynamo cannot resume inside a loop or some other blocks. Its attempts took {took}"
    else:
        message = f"The compiled graph breaks at a line that {words}. Compiling the pieces after it took {took}."
        cost = "Operations on its two sides cannot be fused"
    return Finding(
        "graph_break",
        message,
        rank,
        advice=advice,
        evidence=[
            f"Dynamo says: {site.reason}",
            cost,
            "What each step loses by it was not measured",
        ],
        cost=site.seconds,
        **site.line.finding_fields,
    )
