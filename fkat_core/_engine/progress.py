"""How far training has come: what the rest of the core may know of the driver."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fkat_core._bridge import Bridge
from fkat_core._events import STAGES, Phase, Stage

RING = 8192  # the latest steps whose records are kept in memory
_BEING_OVERWRITTEN = 64  # the oldest of them, which a reader on another thread leaves alone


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
    """The unfinished step's seconds in each phase, or None if no step was under way."""
    flags: int


class Count:
    """Counts one stage's steps, batches and epochs.

    When a run resumes, `step` goes on from the checkpoint, and `nth_step` starts again from 0.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.code = STAGES.index(stage)
        self.is_training = stage == "train"
        self.step = 0
        self.nth_step = 0
        self.batches = 0
        self.batches_in_step = 0
        self.epochs_ended = 0
        self.batches_before_epoch = 0
        self.interrupted: Interrupted | None = None

    def resume_at(self, step: int, batches: int) -> None:
        self.step = step
        self.nth_step = 0
        self.batches = batches
        self.batches_in_step = 0
        self.batches_before_epoch = batches

    def complete_batch(self) -> None:
        self.batches += 1
        self.batches_in_step += 1

    def complete_step(self) -> None:
        self.step += 1
        self.nth_step += 1
        self.batches_in_step = 0

    def end_epoch(self) -> None:
        """Count an epoch if it had any batch. Bridges may report one end twice, or the end of an empty pass."""
        if self.batches > self.batches_before_epoch:
            self.epochs_ended += 1
        self.batches_before_epoch = self.batches


class Progress:
    """Where training stands, for any thread to read.

    The driver writes it, except that the scheduler writes `profiled` and the heartbeat writes `rss`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.bridge: Bridge | None = None
        self.thread = threading.get_ident()
        self.open_stages: list[Stage] = []
        self.counts = {stage: Count(stage) for stage in STAGES}
        self.training = self.counts["train"]
        self.count = self.training  # the innermost stage's
        self.phase: Phase = "other"
        self.has_begun = False
        self.in_batch = False
        self.between_epochs = False
        self.profiled = False
        self.step_began = clock()
        self.rss = 0
        self.batches_done = 0  # of all stages
        self.steps_done = 0  # of all stages
        self.outside_steps: Counter[str] = Counter()  # seconds by phase or stage. Replaced, never changed in place
        self._ring = [b""] * RING

    @property
    def stage(self) -> Stage | None:
        return next(reversed(self.open_stages), None)

    @property
    def training_step(self) -> int:
        """The step in progress, or else the last completed."""
        if self.in_batch and self.stage == "train":
            return self.training.step + 1
        return self.training.step

    def activity(self) -> Activity:
        step = self.count.step + 1 if self.in_batch else self.count.step
        seconds = self.clock() - self.step_began
        return Activity(self.stage, step, self.phase, seconds, self.thread, self.profiled)

    def add_record(self, record: bytes) -> None:
        self._ring[self.steps_done % RING] = record
        self.steps_done += 1

    def records(self, after: int, limit: int = RING) -> tuple[list[bytes], int]:
        """Return the step records after the first `after`, at most the newest `limit`, and the count of all steps."""
        end = self.steps_done
        start = max(after, end - min(limit, RING - _BEING_OVERWRITTEN))
        return [self._ring[index % RING] for index in range(start, end)], end
