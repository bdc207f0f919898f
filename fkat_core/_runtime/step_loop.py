"""Drives a run from `for batch in run.steps(loader)`."""

import math
import operator
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypeVar

from fkat_core._bridge import Bridge
from fkat_core._engine.driver import Driver
from fkat_core._engine.outcome import Outcome
from fkat_core._engine.progress import Progress
from fkat_core._events import Stage
from fkat_core._system.shared_state import IDLE, SharedState
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library

T = TypeVar("T")


class StepLoop:
    """The bridge for a script that says itself where its steps are."""

    def __init__(self, driver: Driver, progress: Progress, outcome: Outcome, shared: SharedState) -> None:
        self._driver = driver
        self._progress = progress
        self._outcome = outcome
        self._shared = shared
        self._left_at: tuple[FrameType, int] | None = None
        self._lengths: dict[Stage, float] = {}
        self._training_saw_stop = False

    def steps(self, iterable: Iterable[T], stage: Stage, accumulate: int) -> Iterator[T]:
        outcome = self._outcome
        driver = self._driver
        bridge = driver.bridge or Bridge()
        self.settle()
        # A stop may come after an epoch's last batch. The loop that saves then gets one batch of the next.
        is_owed_a_batch = stage == "train" and not self._training_saw_stop
        if outcome.stop and not is_owed_a_batch:
            return
        # Training stays open from one epoch to the next, so that a window can span them.
        if driver.stage != stage:
            driver.start_stage(stage)
        driver.start_epoch()
        driver.begin_batch(certain=False)
        batches = iter(iterable)
        known_length = _number_of(batches, may_ask=accumulate > 1)
        likely_length = known_length or self._guess_length(batches, stage)

        done = 0
        driver.begin_batch(certain=likely_length > 0)
        for done, batch in enumerate(batches, start=1):
            driver.batch_arrived(bridge.opening_phase)
            is_last = outcome.stop is not None  # the loop's body gets one step in which to see should_stop
            if stage == "train":
                self._training_saw_stop = is_last
            try:
                yield batch
            except GeneratorExit:
                self._shared.values[IDLE] = len(self._progress.open_stages) <= 1
                caller = sys._getframe().f_back
                self._left_at = (caller, caller.f_lineno) if caller else None
                raise
            if self._left_at:  # an inner loop was left by `break`
                self.settle()
            ends_step = done % accumulate == 0 or done == known_length
            driver.end_batch(ends_step, batch, bridge.loss)
            bridge.loss = None
            if is_last:
                break
            driver.begin_batch(certain=done < likely_length)

        self._lengths[stage] = done
        driver.cancel_batch()
        if stage != "train":
            driver.end_stage()

    def _guess_length(self, batches: Iterator[object], stage: Stage) -> float:
        """Guess the number of batches: as many as last time if the iterator has a length, and otherwise 0.

        The first time, an iterator with a length counts as endless.
        """
        if hasattr(type(batches), "__len__"):
            return self._lengths.get(stage, math.inf)
        return 0

    def settle(self, error: BaseException | None = None, ending: bool = False) -> None:
        """Complete the step whose loop was left by `break`, but not one that `error` has cut short.

        A generator cannot tell the two apart when it is closed, but the error's traceback can. If it shows the loop's
        frame at another line than where the loop was left, the error came later. `ending` means that the run is
        ending, so that a step is completed even if its loop is still open.
        """
        left_at = self._left_at
        self._left_at = None
        if not self._driver.in_batch or self._driver.bridge is None or self._driver.bridge.name != "plain":
            return
        if error is not None:
            if left_at is None or _was_left_by(error, *left_at):
                return
        elif left_at is None and not ending:
            return  # its loop is still going, with this one inside it
        self._driver.end_batch()
        if self._driver.stage != "train":
            self._driver.end_stage()


def _was_left_by(error: BaseException, loops_frame: FrameType, line: int) -> bool:
    lines = dict(traceback.walk_tb(error.__traceback__))
    return lines.get(loops_frame, line) == line


def _number_of(batches: Iterator[object], may_ask: bool) -> int:
    """Return the number of batches, or 0 if it is not known.

    The job's own `__len__` is run only if `may_ask`, as only an epoch's last, partial step needs it.
    """
    loaders = torch_library("loaders")
    known: int | None = loaders.number_of_batches(batches) if loaders else None
    if known is not None:
        return known
    if not (may_ask or type(batches).__module__ == "builtins"):
        return 0
    try:
        return operator.length_hint(batches)
    except Exception as error:
        reraise_if_from_handler(error)
        return 0
