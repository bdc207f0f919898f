"""Gives every second of the run an activity and a line.

The run's record has exact seconds for a few parts: start-up, each phase of training, validation and so on. Stack
samples only divide a part among activities and lines. So the findings, the hotspots and the table of time agree.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from fkat_core import Frame, Mark
from fkat_doctor._evidence.device import DeviceState
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.source_text import block_around, sleeps
from fkat_doctor._evidence.statistics import quantile

_MOST_ENTRIES = 2000
_OCCASIONS_KEPT = 64
_STACKS_KEPT = 64
_PERIODIC_SHARE = 0.8
_RECURRING = ("validation", "checkpoint", "epoch_start")
_BY_STACK = {
    "compile": "compile",
    "checkpoint": "checkpoint",
    "worker start": "epoch_start",
    "evaluation": "validation",
    "rollout": "rollout",
    "peers": "wait",
}


class Entry(NamedTuple):
    part: str
    """Where the record has the time."""
    activity: str
    line: Frame | None
    in_trainer: bool = False
    for_workers: bool = False
    device: DeviceState | None = None
    library: Frame | None = None
    is_plain_work: bool = False

    @property
    def is_hidden(self) -> bool:
        """The device was working on something else meanwhile, or may have been, so this cost the job nothing."""
        is_its_own = self.activity == "validation" and self.device in ("level", "busy")
        return self.device not in (None, "idle") and not is_its_own


class StepsSeen(NamedTuple):
    first: int
    latest: int
    distinct: int


class Ledger:
    """Sampled seconds. Any thread may read it."""

    def __init__(self) -> None:
        self._seconds: dict[Entry, float] = defaultdict(float)
        self._lock = threading.Lock()
        self._steps_by_line: dict[Frame | None, StepsSeen] = {}
        self.recorded: dict[str, float] = {}
        """The exact seconds of each part."""
        self.steps = 0

    def add_recorded(self, parts: Mapping[str, float]) -> None:
        self.recorded = by_key([*self.recorded.items(), *parts.items()])

    def note_step(self, line: Frame | None, step: int) -> None:
        seen = self._steps_by_line.get(line) or StepsSeen(step, step, 1)
        self._steps_by_line[line] = StepsSeen(seen.first, step, seen.distinct + (step != seen.latest))

    def steps_with(self, line: Frame | None) -> StepsSeen:
        return self._steps_by_line.get(line) or StepsSeen(0, 0, 0)

    def add(self, entry: Entry, seconds: float) -> None:
        with self._lock:
            self._seconds[entry] += seconds
            if len(self._seconds) > _MOST_ENTRIES:
                for cheap in sorted(self._seconds, key=self._seconds.__getitem__)[: _MOST_ENTRIES // 2]:
                    lost = self._seconds.pop(cheap)
                    self._seconds[Entry(cheap.part, cheap.activity, None, device=cheap.device)] += lost

    def entries(self) -> dict[Entry, float]:
        with self._lock:
            return dict(self._seconds)


class TimeUse:
    """The sampler adds to it, and the checks read the part that is the current model's."""

    def __init__(self, whole_run: Ledger) -> None:
        self.whole_run = whole_run
        self._between_epochs = Ledger()
        self._held_since = 0
        self.start_model()

    def start_model(self, step: int = 0) -> None:
        self._first_step = step
        self._model = Ledger()
        self._occasions: dict[str, deque[int]] = {name: deque(maxlen=_OCCASIONS_KEPT) for name in _RECURRING}
        self._stacks: dict[str, Counter[tuple[Frame, ...]]] = defaultdict(Counter)

    def add(self, sample: Sample, mark: Mark) -> None:
        site = sample.site
        step = mark.completed
        part = _part(mark)
        activity = activity_of(sample, mark)
        line = None if activity == "fkat" else site.frame
        for_workers = site.doing in ("workers", "worker start")
        is_plain_work = _is_plain_work(sample)
        entry = Entry(part, activity, line, site.in_trainer, for_workers, sample.device, site.library, is_plain_work)
        self.whole_run.note_step(line, step + 1)
        if step != self._held_since:
            self.settle(has_gone_on=True)
        self._held_since = step
        if activity == "epoch_start" and part == "other":  # unless it turns out to follow the last epoch
            self._between_epochs.add(entry, sample.seconds)
        elif activity == "epoch_start" and step == self._first_step:  # the first has to start in any case
            self.whole_run.add(entry, sample.seconds)
            self._model.add(entry._replace(activity="startup"), sample.seconds)
        else:
            self._book(entry, sample.seconds)
        if activity in ("forward", "backward"):
            self._count_stack("training", site.stack)
        elif activity in _RECURRING and mark.stage:
            self._count_stack(activity, site.stack)
            if step not in (occasions := self._occasions[activity]):
                occasions.append(step)

    def settle(self, has_gone_on: bool) -> None:
        held, self._between_epochs = self._between_epochs, Ledger()
        for entry, seconds in held.entries().items():
            self._book(entry if has_gone_on else entry._replace(activity="other"), seconds)

    def add_recorded(self, parts: Mapping[str, float]) -> None:
        self._model.add_recorded(parts)
        self.whole_run.add_recorded(parts)

    def entries(self) -> dict[Entry, float]:
        """The model's seconds so far, each part's adding up to its record."""
        sampled, recorded = self._model.entries(), self._model.recorded
        totals = by_key((entry.part, seconds) for entry, seconds in sampled.items())
        unseen = {Entry(part, part, None): seconds for part, seconds in recorded.items() if part not in totals}
        return unseen | {
            entry: seconds / totals[entry.part] * recorded.get(entry.part, 0.0) for entry, seconds in sampled.items()
        }

    def cost_of(self, activity: str) -> dict[Entry, float]:
        """Its entries, without the time that a device's work has hidden."""
        return {
            one: seconds for one, seconds in self.entries().items() if one.activity == activity and not one.is_hidden
        }

    def by_activity(self) -> dict[str, float]:
        return defaultdict(float, by_key((entry.activity, seconds) for entry, seconds in self.entries().items()))

    def occasions(self, activity: str) -> int:
        """How often it has been seen lately."""
        return len(self._occasions[activity])

    def period(self, activity: str) -> int:
        """The steps from one occasion to the next. Samples miss short ones, so gaps may be multiples of it."""
        gaps = [later - one for one, later in pairwise(list(self._occasions[activity])) if later > one]
        dividing = (gap for gap in gaps if sum(other % gap == 0 for other in gaps) >= _PERIODIC_SHARE * len(gaps))
        return max(dividing, default=int(quantile(gaps)) or 1)

    def called_from(self, activity: str) -> Frame | None:
        """The line at which the training loop turns to this."""
        pairs = zip(self._usual_stack(activity), self._usual_stack("training"), strict=False)
        return next((frame for frame, in_training in pairs if frame != in_training), None)

    def _count_stack(self, activity: str, stack: tuple[Frame, ...]) -> None:
        counts = self._stacks[activity]
        counts[stack] += 1
        if len(counts) > _STACKS_KEPT:
            self._stacks[activity] = Counter(dict(counts.most_common(_STACKS_KEPT // 2)))

    def _usual_stack(self, activity: str) -> tuple[Frame, ...]:
        """And not the latest, as a sample at the edge of a phase may be put in the wrong one."""
        counts = dict.copy(self._stacks[activity])
        return max(counts, key=counts.__getitem__, default=())

    def _book(self, entry: Entry, seconds: float) -> None:
        self.whole_run.add(entry, seconds)
        self._model.add(entry, seconds)


def by_key(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for key, seconds in pairs:
        totals[key] = totals.get(key, 0.0) + seconds
    return totals


def _is_plain_work(sample: Sample) -> bool:
    """A sleep in a loop sets its pace on purpose, and one in a trainer's step is part of the model."""
    site = sample.site
    if site.doing != "work" or site.in_module or site.in_trainer or site.frame is None:
        return False
    if not sleeps(site.frame):
        return True
    in_trainers_step = sample.phase == "forward" and not site.is_outside_torch
    return not (in_trainers_step or block_around(site.frame, "for", "while"))


def _part(mark: Mark) -> str:
    is_by_phase = mark.stage == "train" or (mark.stage and mark.phase in ("checkpoint", "fkat"))
    return mark.phase if is_by_phase else mark.stage or "other"


def activity_of(sample: Sample, mark: Mark) -> str:
    site = sample.site
    stage = mark.stage
    part = _part(mark)
    if site.doing == "suspended":
        return "suspended"
    if part in ("fkat", "wait") or (site.doing == "evaluation" and stage != "train"):
        return part
    if site.doing in _BY_STACK:
        return part if site.doing == "worker start" and not stage else _BY_STACK[site.doing]
    if site.logging and part != "input":
        return "logging"
    if mark.between_epochs and stage == "train" and part in ("input", "other"):
        return "epoch_start"
    return "input" if site.loading and site.doing == "work" and part in ("forward", "other") and stage else part
