"""One scheduled plugin: what its schedule says, what it has been asked for, and its open window."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from fkat_core._cluster.ranks import Place, is_sampled
from fkat_core._engine.progress import Progress
from fkat_core._engine.selection import Answer, Position, Verdict, judge, may_select, terms_of
from fkat_core._events import Stage
from fkat_core._plugins.guard import Plugin
from fkat_core._plugins.loading import WindowOptions
from fkat_core._window import Capture
from fkat_core.schedule import InStage


class Batch(NamedTuple):
    """The driver's counters for one batch."""

    stage: Stage
    step: int
    nth_step: int
    batch: int
    starts_step: bool
    serial: int
    """The number of batches before it, of all stages."""
    now: float


class Request(NamedTuple):
    """A request for a window. It is `urgent` if a person made it, and not if a plugin did."""

    steps: int
    hints: Mapping[str, Any]
    urgent: bool


class Slot:
    """What the scheduler knows about one plugin that has a schedule."""

    def __init__(self, plugin: Plugin, options: WindowOptions, place: Place, progress: Progress) -> None:
        self.plugin = plugin
        self.options = options
        self._place = place
        self._progress = progress

        # What its options say.
        self.is_default = plugin.is_profiler and "schedule" not in plugin.loaded.given and not options.continuous
        self.follows_schedule = self._is_for_this_rank() and may_select(options.schedule, place)
        self.continuous = options.continuous and self.follows_schedule
        self.needs = set(plugin.exclusive or ())
        if self.is_default:  # default windows never overlap, so that none disturbs another's measurements
            self.needs.add("default windows")
        self._named_stages = {term.stage for term in terms_of(options.schedule) if isinstance(term, InStage)}

        # What its schedule has said, and the batch or time at which to ask again.
        self.selected: dict[Stage, bool] = {}
        self.fires = False  # a window is to begin, or a continuous recording is to be cut
        self.capped = False  # its window was closed early, and stays so until the schedule begins another
        self.wake_serial = 0.0
        self.wake_time = 0.0
        self._fired_at = progress.clock()
        self._steps_when_fired = -math.inf

        # What it still has to record, whatever the schedule says.
        self.requests: deque[Request] = deque()
        self.request: Request | None = None  # the one that is being served
        self.owed = 0  # steps that were requested, or missed because of a rival
        self.owed_stage: Stage | None = None
        self.interrupted: set[Stage] = set()  # where its window was cut short, or could not open
        self.missing: tuple[Stage, int] | None = None  # the last batch for which a rival was in the way

        # Its open window.
        self.window: Capture | None = None
        self.context: AbstractContextManager[object] | None = None
        self.rss_at_open = 0
        self.opened_at = 0.0
        self.last_opened = -1  # a batch's serial
        self.was_warned = False

    def _is_for_this_rank(self) -> bool:
        if self.is_default and "ranks" not in self.plugin.loaded.given:
            return is_sampled(self._place)
        return self.options.ranks is None or self._place.rank in self.options.ranks

    def is_due(self, batch: Batch) -> bool:
        return batch.serial >= self.wake_serial or batch.now >= self.wake_time

    def ask(self, batch: Batch, tags: frozenset[str]) -> Answer:
        """What its schedule says of this batch."""
        has_trained = self._progress.training.nth_step > 0
        counts_steps = batch.stage == "train" or batch.stage in self._named_stages or not has_trained
        position = Position(
            stage=batch.stage,
            step=batch.step if counts_steps else None,
            nth_step=batch.nth_step,
            batch=batch.batch,
            starts_step=batch.starts_step,
            place=self._place,
            tags=tags,
            seconds_since_fire=batch.now - self._fired_at,
            steps_since_fire=self._progress.steps_done - self._steps_when_fired,
        )
        return judge(self.options.schedule, position)

    def judge(self, batch: Batch, tags: frozenset[str]) -> None:
        """Note what its schedule says of this batch, and when to ask again."""
        if not self.follows_schedule:
            self.wake_serial = math.inf
            self.wake_time = math.inf
            return
        answer = self.ask(batch, tags)
        is_selected = answer.verdict is not Verdict.OFF
        is_newly_selected = is_selected and not self.selected.get(batch.stage)
        self.selected[batch.stage] = is_selected

        begins = answer.verdict is Verdict.START or is_newly_selected
        if begins:
            self.capped = False
        if begins or (answer.verdict is Verdict.OPEN and batch.starts_step):
            self.fires = True
            self._fired_at = batch.now
            self._steps_when_fired = self._progress.steps_done
        elif not self.continuous:  # the cut of a continuous recording waits for the end of the step
            self.fires = False

        self.wake_serial = batch.serial + (1 if is_selected else answer.batches)
        self.wake_time = batch.now + answer.seconds

    def owe_if_missed(self, done: Batch) -> None:
        """If a rival kept this batch from being recorded, owe one more step to make up for it.

        Call it only once the batch is complete, as one that an evaluation interrupts may yet be recorded.
        """
        if self.missing == (done.stage, done.batch):
            self.owed = min(self.owed + 1, self.options.max_steps)
            self.owed_stage = done.stage

    def owe_nothing(self) -> None:
        self.owed = 0
        self.request = None
