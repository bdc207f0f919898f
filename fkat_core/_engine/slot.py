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
    """The driver's counters for the batch that comes next."""

    stage: Stage
    step: int
    nth_step: int
    batch: int
    starts_step: bool
    tick: int  # batches of all stages so far
    now: float


class Request(NamedTuple):
    steps: int
    hints: Mapping[str, Any]
    urgent: bool


class Slot:
    """One scheduled plugin's state."""

    def __init__(self, plugin: Plugin, options: WindowOptions, place: Place, progress: Progress) -> None:
        self._place = place
        self._progress = progress
        self.plugin = plugin
        self.options = options
        given = plugin.loaded.given
        self.is_default = plugin.exclusive is not None and "schedule" not in given and not options.continuous
        is_chosen = options.ranks is None or place.rank in options.ranks
        if self.is_default and "ranks" not in given:
            is_chosen = is_sampled(place)
        # Windows that nobody placed by hand keep out of each other's measurements as well.
        self.needs = {*(plugin.exclusive or ()), *["default windows"] * self.is_default}
        self.follows_schedule = is_chosen and may_select(options.schedule, place)
        self.continuous = options.continuous and self.follows_schedule
        self.named_stages = {term.stage for term in terms_of(options.schedule) if isinstance(term, InStage)}
        self.wake_tick = self.wake_time = 0.0
        self.selected: dict[Stage, bool] = {}
        self.fires = False
        self.fired_at, self.fired_after = progress.clock(), -math.inf
        self.capped = self.was_warned = False
        self.interrupted: set[Stage] = set()  # where its window was cut short, or could not open
        self.owed = 0  # steps that it still has to record, whatever the schedule says
        self.owed_stage: Stage | None = None
        self.missing: tuple[Stage, int] | None = None  # the last batch for which a rival was in the way
        self.requests: deque[Request] = deque()
        self.request: Request | None = None
        self.window: Capture | None = None
        self.context: AbstractContextManager[object] | None = None
        self.rss_at_open, self.opened_at = 0, 0.0
        self.last_opened = -1

    def ask(self, batch: Batch, tags: frozenset[str]) -> Answer:
        counts_steps = (
            batch.stage == "train" or batch.stage in self.named_stages or not self._progress.training.nth_step
        )
        position = Position(
            batch.stage,
            batch.step if counts_steps else None,
            batch.nth_step,
            batch.batch,
            batch.starts_step,
            self._place,
            tags,
            batch.now - self.fired_at,
            self._progress.steps_done - self.fired_after,
        )
        return judge(self.options.schedule, position)

    def owe_if_missed(self, done: Batch) -> None:
        """Only once the batch is complete, as one that an evaluation interrupts may yet be recorded."""
        if self.missing == (done.stage, done.batch):
            self.owed = min(self.owed + 1, self.options.max_steps)
            self.owed_stage = done.stage

    def judge(self, batch: Batch, tags: frozenset[str]) -> None:
        """Note what its schedule says of this batch, and when to ask again."""
        if not self.follows_schedule:
            self.wake_tick = self.wake_time = math.inf
            return
        verdict, steady_batches, steady_seconds = self.ask(batch, tags)
        selected, was_selected = verdict is not Verdict.OFF, self.selected.get(batch.stage)
        begins = verdict is Verdict.START or (selected and not was_selected)
        fires = begins or (verdict is Verdict.OPEN and batch.starts_step)
        if fires:
            self.fired_at, self.fired_after = batch.now, self._progress.steps_done
        self.fires = fires or (self.continuous and self.fires)  # a cut waits for the end of the step
        self.capped &= not begins
        self.selected[batch.stage] = selected
        self.wake_tick = batch.tick + (1 if selected else steady_batches)
        self.wake_time = batch.now + steady_seconds
