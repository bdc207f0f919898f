"""The times of ordinary training steps: the newest one by one, and the whole run in a bounded number of buckets.

Steps are handled by column, so that a tiny step costs a fraction of a microsecond.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, takewhile
from typing import NamedTuple

import attrs

from fkat_core import Phase, Step, StepTable, format_seconds
from fkat_doctor._evidence.lines import seconds_of
from fkat_doctor._evidence.samples import Sample, Samples
from fkat_doctor._evidence.statistics import mean
from fkat_doctor._evidence.wall_clock import WallClock

WARM_UP = 3
OWN_PHASES: tuple[Phase, ...] = ("input", "forward", "backward", "optimizer", "other")

_COLUMNS = ("number", "time", "seconds", "batches", "wait", *OWN_PHASES)
_RECENT = 400
_BUCKETS = 256
NO_INPUT = 2e-4  # well above what marking an empty input phase takes, which is 20 µs with cold caches
_FEWEST_SAMPLES = 20


class Bucket(NamedTuple):
    first: int
    start: float
    end: float
    steps: int
    phases: tuple[float, ...]
    """Total seconds, in the order of OWN_PHASES."""

    @property
    def seconds(self) -> float:
        """Of one step."""
        return sum(self.phases) / self.steps

    @staticmethod
    def of(step: Step) -> "Bucket":
        phases = tuple(step.phases[phase] for phase in OWN_PHASES)
        return Bucket(step.number, step.time - step.seconds, step.time, 1, phases)

    def joined(self, later: "Bucket") -> "Bucket":
        phases = tuple(map(sum, zip(self.phases, later.phases, strict=True)))
        return Bucket(self.first, self.start, later.end, self.steps + later.steps, phases)


class TypicalSteps(NamedTuple):
    """The newest steps, without the few slowest, so that a pause does not pass for a habit."""

    steps: int
    start: float
    end: float
    means: dict[str, float]
    """Of each phase, and of `batches`."""
    samples: list[Sample]
    covers: Callable[[float], bool]
    """Whether a moment lies in one of the steps."""
    has_loader: bool = True

    @property
    def seconds(self) -> float:
        return sum(self.means[phase] for phase in (*OWN_PHASES, "wait"))

    def a_step(self, samples: Iterable[Sample]) -> float:
        """The seconds of a step that some of its samples stand for."""
        return seconds_of(samples) / (seconds_of(self.samples) or 1) * self.seconds

    def exposed(self) -> float:
        """The most that a quicker host could save a step."""
        return self.seconds - self.a_step(sample for sample in self.samples if sample.is_hidden)

    def described(self) -> str:
        return f"Over the last {self.steps} steps, a step took {format_seconds(self.seconds)}"


class Steps:
    def __init__(self, completed: int) -> None:
        self.count = 0
        self.recent: dict[str, list[float]] = {name: [] for name in _COLUMNS}
        self.buckets: list[Bucket] = []
        self.profiled_early: list[Bucket] = []
        """Those before the first ordinary step. They show at least that steps took no longer then."""
        self.epoch_starts: deque[tuple[float, float]] = deque(maxlen=16)
        """When an epoch's first step ended, and its seconds outside the model."""
        self._warm_after = completed + WARM_UP
        self._bucket_size = 1
        self._began_an_epoch = False
        self._clock = WallClock()

    def add(self, table: StepTable, long: float) -> list[Step]:
        """Returns the steps that took `long` or longer, an epoch's first among them."""
        columns: dict[str, Sequence[float]] = {name: table.column(name) for name in _COLUMNS}

        def step_at(index: int) -> Step:
            return attrs.evolve(table[index], time=columns["time"][index])

        columns["time"] = self._clock.steady(columns["time"])
        if not self.count and len(self.profiled_early) < _BUCKETS:
            self.profiled_early += map(Bucket.of, takewhile(self._is_early, map(step_at, range(len(table)))))
            self.profiled_early = [one for one in self.profiled_early if one.first >= self._warm_after]
        flags = zip(columns["number"], table.column("stage"), table.column("profiled"), strict=True)
        judged = [number > self._warm_after and not (stage or profiled) for number, stage, profiled in flags]
        ordinary, firsts = judged.copy(), table.column("first_of_epoch")
        for index, stage in enumerate(table.column("stage") if self._began_an_epoch or any(firsts) else ()):
            if not stage:  # where every step is an epoch, it is as ordinary as they get
                ordinary[index] &= not firsts[index] or self._began_an_epoch
                self._began_an_epoch = firsts[index]
                if firsts[index]:
                    self.epoch_starts.append(
                        (columns["time"][index], columns["input"][index] + columns["other"][index])
                    )
        kept = {name: list(compress(column, ordinary)) for name, column in columns.items()}
        self._fill_buckets(kept)
        self.count += len(kept["number"])
        for name, values in self.recent.items():
            values += kept[name][-_RECENT:]
            del values[:-_RECENT]
        if max(columns["seconds"], default=0) < long:
            return []
        return [step_at(index) for index, seconds in enumerate(columns["seconds"]) if seconds >= long and judged[index]]

    def around(self, time: float, before: int, after: int) -> tuple[range, range]:
        """The places in `recent` of the steps on either side of the one that ended at this time."""
        times = self.recent["time"]
        place = bisect_left(times, time)
        later = place + (place < len(times) and times[place] == time)
        return range(max(place - before, 0), place), range(later, min(later + after, len(times)))

    def own_seconds(self, place: int) -> float:
        return sum(self.recent[phase][place] for phase in OWN_PHASES)

    def typical(self, samples: Samples) -> TypicalSteps | None:
        times, seconds = self.recent["time"][:], self.recent["seconds"][:]
        if len(times) < 8:
            return None
        limit = sorted(seconds)[-3 - len(times) // 50]
        kept = [value <= limit for value in seconds]
        means = {name: mean(list(compress(self.recent[name], kept))) for name in ("batches", "wait", *OWN_PHASES)}
        start = times[0] - seconds[0]

        def covers(moment: float) -> bool:
            place = min(bisect_left(times, moment), len(times) - 1)
            return kept[place] and moment > times[place] - seconds[place]

        inside = [
            sample
            for sample in samples.between(start, times[-1])
            if covers(sample.time) and sample.seconds < limit + 0.1 and sample.phase not in ("fkat", "checkpoint")
        ]
        return TypicalSteps(sum(kept), start, times[-1], means, inside, covers)

    def _is_early(self, step: Step) -> bool:
        return step.stage == "train" and (step.profiled or step.number <= self._warm_after)

    def _fill_buckets(self, columns: dict[str, list[float]]) -> None:
        done, buckets, times = 0, self.buckets, columns["time"]
        while done < len(times):
            room = self._bucket_size - buckets[-1].steps if buckets else 0
            if room <= 0 and len(buckets) >= _BUCKETS:
                buckets[:] = map(Bucket.joined, buckets[::2], buckets[1::2])
                self._bucket_size *= 2
            end = min(done + (room if room > 0 else self._bucket_size), len(times))
            phases = tuple(sum(columns[phase][done:end]) for phase in OWN_PHASES)
            start = times[done] - columns["seconds"][done]
            bucket = Bucket(int(columns["number"][done]), start, times[end - 1], end - done, phases)
            buckets.append(buckets.pop().joined(bucket) if room > 0 else bucket)
            done = end


def with_input_from_samples(typical: TypicalSteps) -> TypicalSteps:
    """Without a DataLoader no time is recorded as input, so the stacks have to say how much of it is."""

    def is_input(sample: Sample) -> bool:
        return sample.site.loading and sample.site.doing == "work"

    if typical.means["input"] > NO_INPUT or len(typical.samples) < _FEWEST_SAMPLES:
        return typical
    share = seconds_of(filter(is_input, typical.samples)) / seconds_of(typical.samples)
    share -= (share * (1 - share) / len(typical.samples)) ** 0.5  # its standard error
    wait = min(max(share, 0) * typical.seconds, typical.means["forward"])
    return typical._replace(
        means=typical.means | {"input": typical.means["input"] + wait, "forward": typical.means["forward"] - wait},
        samples=[sample._replace(phase="input") if is_input(sample) else sample for sample in typical.samples],
        has_loader=False,
    )
