"""Stack samples: keeping them in bounded memory, and ranking their lines."""

import re
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fkat_core import Frame, Phase
from fkat_doctor._spots import Spot

_KEPT = 2048
_WAITS = re.compile(r"\.wait\(\)")
_SYNCHRONISES = re.compile(r"\.(item|cpu|tolist|numpy|synchronize|cuda)\(|\.to\(.*(device|cuda)|\bfloat\(|\bprint\(")


class Sample(NamedTuple):
    time: float
    seconds: float
    """Since the sample before. A call that holds the GIL is seen once, as it returns, and gets all of its time."""
    spot: Spot
    step: int = 0
    phase: Phase = "input"
    profiled: bool = False
    precise: bool = False
    """Taken with a short switch interval, so as likely to fall on Python code as on a call that releases the GIL."""

    def waits_for_peers(self, in_backward: bool = True) -> bool:
        """In a job of several ranks. `in_backward` gives the autograd engine the benefit of the doubt."""
        frame, doing = self.spot.frame, self.spot.doing
        if self.phase == "wait" or doing == "peers" or (doing == "backward" and in_backward):
            return True
        if frame is None or doing not in ("work", "framework"):
            return False
        # A GPU's collectives return at once, and the host waits wherever it next needs a result.
        if cuda_in_use() and (doing == "framework" or _SYNCHRONISES.search(frame.source)):
            return self.phase != "input"
        return bool(_WAITS.search(frame.source))


def cuda_in_use() -> Any:
    """`torch.cuda`, if the job has initialised it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and getattr(cuda, "_initialized", False) else None


class Samples:
    """All of the newest, and an evenly thinned choice of the rest."""

    def __init__(self) -> None:
        self._recent: deque[Sample] = deque()
        self._older: list[Sample] = []
        self._stride = 1
        self._passed = 0
        self._lock = threading.Lock()

    def add(self, sample: Sample) -> None:
        with self._lock:
            self._recent.append(sample)
            if len(self._recent) > _KEPT:
                oldest = self._recent.popleft()
                self._passed += 1
                if self._passed % self._stride == 0:
                    self._older.append(oldest)
                if len(self._older) > _KEPT:
                    self._older, self._stride = self._older[::2], self._stride * 2

    def between(self, start: float, end: float) -> list[Sample]:
        found = []
        with self._lock:
            for sample in reversed(self._recent):
                if sample.time <= start:
                    break
                if sample.time <= end:
                    found.append(sample)
            else:
                older = (sample for sample in reversed(self._older) if start < sample.time <= end)
                found += [sample._replace(seconds=sample.seconds * self._stride) for sample in older]
        return found[::-1]


def seconds_of(samples: Iterable[Sample]) -> float:
    return sum(sample.seconds for sample in samples)


def by_line(samples: Iterable[Sample], scale: float = 1.0) -> dict[Frame, float]:
    lines: dict[Frame, float] = {}
    for sample in samples:
        if frame := sample.spot.frame:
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


def are_neighbours(one: Frame, other: Frame | None) -> bool:
    same_function = other is not None and (one.file, one.function) == (other.file, other.function)
    return same_function and other is not None and abs(one.line - other.line) <= 2


def typical_of(samples: Iterable[Sample], line: Frame | None) -> Sample | None:
    """The first sample of the kind that accounts for most of a line's time."""
    seconds: Counter[tuple[Spot, Phase]] = Counter()
    first: dict[tuple[Spot, Phase], Sample] = {}
    for sample in samples:
        if sample.spot.frame == line:
            seconds[sample.spot, sample.phase] += sample.seconds  # type: ignore[assignment]
            first.setdefault((sample.spot, sample.phase), sample)
    return first[seconds.most_common(1)[0][0]] if seconds else None


def sharpest(samples: list[Sample]) -> list[Sample]:
    """The precise samples, if there are enough of them."""
    precise = [sample for sample in samples if sample.precise]
    return precise if len(precise) >= 15 else samples


def place(line: Frame | None) -> dict[str, Any]:
    """A Finding's fields for a line."""
    return {"location": line.location, "function": line.function, "source": line.source} if line else {}


def listing(lines: Mapping[Frame, float], what: str) -> list[str]:
    """The top lines, as evidence."""
    total = sum(cost for cost in lines.values() if cost > 0)
    top = sorted(lines.items(), key=lambda item: -item[1])[:3]
    return [
        f"{cost / total:.0%} of {what} is at {line.location} in {line.function}()"
        for line, cost in top
        if cost > 0.05 * total
    ]
