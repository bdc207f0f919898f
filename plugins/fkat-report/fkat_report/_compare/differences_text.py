"""Puts into words how two runs were set up differently, and at which step they diverge."""

import textwrap
from collections.abc import Iterator
from typing import Any

from fkat_core import printable
from fkat_report._compare.lines import WIDTH, Line, cut, wrapped

_MOST_ARGUMENTS = 20
_MOST_DIFFERENCES = 8
_MOST_FILES = 8
_MOST_LINES = 40  # shared among the files
_LONGEST_NAME = 40
_LONGEST_VALUE = 70
_LONGEST_SOURCE = 140
_CONTEXT = 20  # characters before the first that differs
_MARKS = {"a": ("-", "red"), "b": ("+", "green")}

_SUBJECTS = {
    "batch": "the batch",
    "random": "the random state",
    "weights": "the weights",
    "loss": "the loss",
}
_ADVICE = {
    "batch": "Look at the order of the data, and at the seeds of the sampler, the workers and the augmentation.",
    "random": "Look for a seed that is not set, or for a draw that only one run makes.",
    "weights": "Look at the initial weights, the optimizer and its schedule, and kernels that are not deterministic.",
    "loss": "Look at the loss function, and at kernels that are not deterministic.",
}


def what_differs(result: dict[str, Any]) -> Iterator[Line]:
    others = [difference for difference in result["differences"] if difference["name"] != "command"]
    lines = [
        *_differences(result["arguments"], _MOST_ARGUMENTS),
        *_differences(others, _MOST_DIFFERENCES),
        *_edits(result["edits"] or []),
    ]
    if result["edits"] is None and any(difference["name"] == "commit" for difference in others):
        lines += wrapped("The changed lines are not known, as not both runs kept their source.", "  ", "dim")
    if lines:
        yield "What differs from A to B:", "bold"
        yield from lines
    elif result["edits"] is not None:
        yield "The arguments, settings, versions and code are the same, as far as recorded.", ""


def _differences(differences: list[dict[str, str]], most: int) -> Iterator[Line]:
    for difference in differences[:most]:
        before, after = _where_they_differ(difference["a"], difference["b"], _LONGEST_VALUE)
        name = cut(difference["name"], _LONGEST_NAME)
        yield from wrapped(f"{before} -> {after}", f"  {name:<8} ", most=6)
    yield from _and_others([difference["name"] for difference in differences[most:]])


def _and_others(names: list[str]) -> Iterator[Line]:
    if names:
        yield from wrapped(f"and {', '.join(names)}", "  ", most=2)


def _where_they_differ(a: str, b: str, width: int) -> tuple[str, str]:
    """Cut both texts to `width`. Long ones lose their common start, so that the difference stays in view."""
    start = _common_length(a, b) - _CONTEXT
    if max(len(a), len(b)) > width and start > 0:
        a = f"...{a[start:]}"
        b = f"...{b[start:]}"
    return cut(a, width), cut(b, width)


def _common_length(a: str, b: str) -> int:
    """How many characters they begin with in common."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(a), len(b)))


def _edits(edits: list[dict[str, Any]]) -> Iterator[Line]:
    shown = edits[:_MOST_FILES]
    with_lines = [edit for edit in shown if edit["lines"]]
    most = _MOST_LINES // max(len(with_lines), 1)
    for edit in shown:
        note = f": {edit['note']}" if edit["note"] else ""
        yield from wrapped(edit["path"] + note, "  ")
        yield from _source_lines(edit["lines"][:most])
        unshown = len(edit["lines"]) - most
        if unshown > 0:
            yield f"    and {unshown:,} more, which --json has", "dim"
    yield from _and_others([edit["path"] for edit in edits[_MOST_FILES:]])


def _source_lines(lines: list[dict[str, Any]]) -> Iterator[Line]:
    texts = [line["text"].expandtabs(4) for line in lines]
    indent = min((len(text) - len(text.lstrip()) for text in texts), default=0)
    for line, text in zip(lines, texts, strict=True):
        mark, style = _MARKS[line["run"]]
        others = [other["text"].expandtabs(4) for other in lines if other["run"] != line["run"]]
        most_alike = max(others, key=lambda other: _common_length(text, other), default="")
        shown, _ = _where_they_differ(text[indent:], most_alike[indent:], _LONGEST_SOURCE)
        margin = f"    {mark} {line['number']:>4}  "
        for part in textwrap.wrap(printable(shown), WIDTH - len(margin), break_on_hyphens=False):
            yield margin + part, style
            margin = " " * len(margin)


def divergence_lines(result: dict[str, Any]) -> Iterator[Line]:
    diverged = result["diverged"]
    if diverged is None:
        count = result["fingerprinted_steps"]
        if count:
            yield from wrapped(f"The runs computed the same, by the fingerprints of {count:,} steps.")
        return
    step = diverged["step"]
    earliest = diverged["earliest_step"]
    when = f"at step {step:,}" if earliest == step else f"between steps {earliest:,} and {step:,}"
    where = f" on rank {diverged['rank']}" if result["b"]["world_size"] > 1 else ""
    first = diverged["first"]
    generators = " and ".join(diverged["generators"])
    subject = _SUBJECTS[first]
    if generators and first == "random":
        subject += f" of {generators}"
    yield from wrapped(f"The runs part {when}{where}, first in {subject}.")
    if generators and first != "random":
        yield from wrapped(f"in the random state of {generators}", "  also   ")
    if earliest < step and first in ("weights", "loss"):
        yield from wrapped("A batch between those steps may have differed.", "  but    ")
    if not (result["arguments"] or result["edits"]):  # a change in those is the likelier cause
        yield from wrapped(_ADVICE[first], "  next   ")
