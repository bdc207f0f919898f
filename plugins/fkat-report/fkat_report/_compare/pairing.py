"""Lines two runs up on the steps that both have made, and sets their pauses apart."""

import math
import statistics
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from fkat_core import phases_of_every_step
from fkat_report._compare.noise import blocks
from fkat_report._compare.record import STEP_PHASES, Record

FEWEST_STEPS = 5
_PAUSE_TIMES = 3
_LEAST_PAUSE = 0.02
_SAMPLE = 2001
_MOST_STEPS = 1_000_000  # of a longer run, stretches that are spread evenly over it stand for the whole
_STRETCH = 10_000


class Side:
    """One run's part of the pair. What a step takes beyond three times its neighbours' is a pause."""

    def __init__(self, record: Record, indices: Sequence[int]) -> None:
        self.record = record
        self.numbers = array("I", map(record.numbers.__getitem__, indices))
        self.phases = {phase: array("f") for phase in STEP_PHASES}
        batches = 0
        for _, columns in record.steps.columns(["batches", *STEP_PHASES], indices):
            batches += sum(columns["batches"])
            for phase in STEP_PHASES:
                self.phases[phase].extend(columns[phase])
        self.batches = batches / max(len(self.numbers), 1)
        self.whole = array("f", map(sum, zip(*self.phases.values(), strict=True)))
        self.steady = self.whole[:]
        """Each step's seconds without its pause."""
        self.pauses: dict[int, float] = {}
        """The seconds of each pause, by the number of its step."""
        self.paused_in = dict.fromkeys(STEP_PHASES, 0.0)
        if self.numbers:
            self._cut_pauses()
        self.unmeasured: set[str] = set()
        """The phases that every training step has, and that this run has no time for."""
        if record.stage == "train":
            for move in record.summary["time_moved"]:
                if move["from"] in STEP_PHASES and move["to"] in STEP_PHASES:
                    self._move(move["from"], move["to"], move["share"])
            expected = phases_of_every_step(record.summary["world_size"])
            self.unmeasured = {phase for phase in expected if not any(self.phases[phase])}

    def _cut_pauses(self) -> None:
        overall = _median(self.whole)
        for block in blocks(len(self.whole)):
            values = self.whole[block]
            usual = max(overall, _median(values) if len(values) >= FEWEST_STEPS else 0.0)
            longest = max(_PAUSE_TIMES * usual, usual + _LEAST_PAUSE)
            for index, seconds in enumerate(values, block.start):
                if seconds > longest:
                    self._cut_pause(index, longest)

    def _cut_pause(self, index: int, longest: float) -> None:
        """Count what this step took beyond `longest` as a pause, and take that from the step's longest phase."""
        _, phase = max((column[index], phase) for phase, column in self.phases.items())
        pause = self.whole[index] - longest
        self.pauses[self.numbers[index]] = pause
        self.steady[index] = longest
        self.phases[phase][index] = max(self.phases[phase][index] - pause, 0)
        self.paused_in[phase] += pause

    def _move(self, source: str, target: str, share: float) -> None:
        pairs = zip(self.phases[source], self.phases[target], strict=True)
        self.phases[target] = array("f", (there + share * here for here, there in pairs))
        self.phases[source] = array("f", ((1 - share) * here for here in self.phases[source]))


class Pair:
    """Two runs, each cut down to the steps that both can time. `first` and `last` are in A's numbers."""

    def __init__(self, a: Record, b: Record) -> None:
        self.offset = 0
        """What B's step numbers are ahead by, where the runs have none in common."""
        in_a, in_b = _common_steps(a, b, self.offset)
        if not in_a and a.numbers and b.numbers:
            self.offset = b.numbers[0] - a.numbers[0]
            in_a, in_b = _common_steps(a, b, self.offset)
        self.a = Side(a, in_a)
        self.b = Side(b, in_b)
        self.count = len(in_a)
        self.first = max(a.numbers[0], b.numbers[0] - self.offset) if in_a else 0
        self.last = min(a.last_step, b.last_step - self.offset)
        self.end_together = a.last_step == b.last_step - self.offset

    @property
    def span(self) -> int:
        """The number of steps that both runs made, including those that cannot be timed."""
        return self.last - self.first + 1

    @property
    def is_split_alike(self) -> bool:
        """Whether both runs measured the same phases.

        If not, one run's phases hold time that the other has put elsewhere, and no phase can be blamed.
        """
        return self.a.unmeasured == self.b.unmeasured

    def events(self, key: tuple[str, str]) -> tuple[list[float], list[float]]:
        """The seconds of A's and of B's events of this kind, within the common steps.

        What the shorter run does at its end, the longer one does later, so that is left out.
        """
        stop = self.last + 1 if self.end_together else self.last
        steps = range(self.first - 1, stop)
        of_a = self.a.record.events.get(key, ())
        of_b = self.b.record.events.get(key, ())
        return (
            [seconds for step, seconds in of_a if step in steps],
            [seconds for step, seconds in of_b if step - self.offset in steps],
        )


def _common_steps(a: Record, b: Record, offset: int) -> tuple["array[int]", "array[int]"]:
    """The indices, in each run's `numbers`, of the steps that both can time."""
    in_a = array("I")
    in_b = array("I")
    if not b.numbers or a.garbled or b.garbled:
        return in_a, in_b
    first = bisect_left(a.numbers, b.numbers[0] - offset)
    end = bisect_right(a.numbers, b.last_step - offset)
    stride = _STRETCH * max(math.ceil((end - first) / _MOST_STEPS), 1)
    for start in range(first, end, stride):
        stop = min(start + _STRETCH, end)
        start_in_b = bisect_left(b.numbers, a.numbers[start] + offset)
        stop_in_b = bisect_right(b.numbers, a.numbers[stop - 1] + offset)
        usable_in_b = b.usable_steps(slice(start_in_b, stop_in_b))
        for number, index in a.usable_steps(slice(start, stop)).items():
            if number + offset in usable_in_b:
                in_a.append(index)
                in_b.append(usable_in_b[number + offset])
    return in_a, in_b


def _median(values: "array[float]") -> float:
    # An odd stride, so as not to meet only the same one of two or four kinds of step.
    stride = (len(values) // _SAMPLE) | 1
    return statistics.median(values[::stride])
