"""How far training has come: what the rest of the core may know of the driver."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fkat_core._bridge import Bridge
from fkat_core._events import STAGES, Phase, Stage

RING = 8192


class Activity(NamedTuple):
    """What the training thread is doing at this moment: its `stage`, if any, and its `phase`."""

    stage: Stage | None
    step: int
    """The step in progress or, between two steps, the one just completed."""
    phase: Phase
    seconds: float
    """Since the last step, epoch or stage ended."""
    thread: int
    """The training thread's key in `current_frames()`."""
    profiled: bool
    """A window is open."""


class Interrupted(NamedTuple):
    """Where a stage stood when another began inside it, as a plain loop may validate in the middle of a step."""

    in_batch: bool
    between_epochs: bool
    spent: list[float] | None
    """By phase, in a step that is unfinished."""
    flags: int


class Count:
    """One stage's counters. `nth_step` starts again when a run resumes, and `step` goes on."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.code = STAGES.index(stage)
        self.step = self.nth_step = self.batches = self.batches_in_step = 0
        self.interrupted: Interrupted | None = None
        self.epochs_ended = self.batches_before_epoch = 0

    def end_epoch(self) -> None:
        """Bridges may say so twice, or of a pass that had no batch."""
        self.epochs_ended += self.batches > self.batches_before_epoch
        self.batches_before_epoch = self.batches


class Progress:
    """Any thread reads it. The driver writes it, but for `profiled` (the scheduler) and `rss` (the heartbeat)."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.bridge: Bridge | None = None
        self.thread = threading.get_ident()
        self.open_stages: list[Stage] = []
        self.counts = {stage: Count(stage) for stage in STAGES}
        self.training = self.count = self.counts["train"]
        self.phase: Phase = "other"
        self.has_begun = self.in_batch = self.between_epochs = self.profiled = False
        self.step_began = clock()
        self.steps_done = self.rss = 0  # the steps of all stages
        self.ring = [b""] * RING  # their latest records
        self.outside_steps: Counter[str] = Counter()  # seconds by part. It is replaced, and never changed

    @property
    def stage(self) -> Stage | None:
        return next(reversed(self.open_stages), None)

    @property
    def training_step(self) -> int:
        """The one in progress, or else the last completed."""
        return self.training.step + (self.in_batch and self.stage == "train")

    def activity(self) -> Activity:
        seconds = self.clock() - self.step_began
        return Activity(self.stage, self.count.step + self.in_batch, self.phase, seconds, self.thread, self.profiled)

    def records(self, after: int, limit: int = RING) -> tuple[list[bytes], int]:
        """At most the newest `limit` records beyond the first `after`, and how many there have been."""
        end = self.steps_done
        start = max(after, end - min(limit, RING - 64))  # the oldest may be overwritten while we read
        return [self.ring[index % RING] for index in range(start, end)], end
