"""Ranks the lines of the user's code by their share of the stack samples."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fkat_core import Frame, Phase
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.stacks import CallSite


def seconds_of(samples: Iterable[Sample]) -> float:
    return sum(sample.seconds for sample in samples)


def by_line(samples: Iterable[Sample], scale: float = 1.0) -> dict[Frame, float]:
    lines: dict[Frame, float] = {}
    for sample in samples:
        if frame := sample.site.frame:
            lines[frame] = lines.get(frame, 0.0) + sample.seconds * scale
    return lines


def hottest(lines: Mapping[Frame, float]) -> tuple[Frame | None, float]:
    """The costliest line, and what it costs together with its neighbours, which may be the rest of a loop."""

    def with_neighbours(line: Frame) -> float:
        return sum(cost for other, cost in lines.items() if are_neighbours(line, other) and cost > 0)

    if not lines:
        return None, 0.0
    centre = max(sorted(lines, key=lines.__getitem__)[-8:], key=with_neighbours)
    line = max((other for other in lines if are_neighbours(centre, other)), key=lines.__getitem__)
    return line, with_neighbours(centre)


def are_neighbours(one: Frame, other: Frame) -> bool:
    return (one.file, one.function) == (other.file, other.function) and abs(one.line - other.line) <= 2


def typical_of(samples: Iterable[Sample], line: Frame | None) -> Sample | None:
    """The first sample of the kind that accounts for most of a line's time."""
    seconds: Counter[tuple[CallSite, Phase]] = Counter()
    first: dict[tuple[CallSite, Phase], Sample] = {}
    for sample in samples:
        if sample.site.frame == line:
            seconds[sample.site, sample.phase] += sample.seconds  # type: ignore[assignment]
            first.setdefault((sample.site, sample.phase), sample)
    return first[seconds.most_common(1)[0][0]] if seconds else None


def location_fields(line: Frame | None) -> dict[str, Any]:
    """A Finding's fields for a line."""
    return {"location": line.location, "function": line.function, "source": line.source} if line else {}


def top_lines(lines: Mapping[Frame, float], what: str) -> list[str]:
    """The top lines, as evidence."""
    total = sum(cost for cost in lines.values() if cost > 0)
    top = sorted(lines.items(), key=lambda item: -item[1])[:3]
    return [
        f"{cost / total:.0%} of {what} is at {line.location} in {line.function}()"
        for line, cost in top
        if cost > 0.05 * total
    ]
