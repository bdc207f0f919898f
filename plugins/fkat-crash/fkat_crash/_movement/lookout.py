"""Looks at a rank whose step is overdue, and tells the core whenever something moves."""

import math
import time
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from fkat_core import Run, current_frames, stack_of, user_frame
from fkat_core.toolkit import own_threads
from fkat_crash._collectives import recorder
from fkat_crash._movement import pause
from fkat_crash._movement.callers import Callers
from fkat_crash._movement.peers import Peers
from fkat_crash._movement.prompts import is_at_a_prompt
from fkat_crash._movement.signs import ModelCalls, NewStacks, WeightsInUse
from fkat_crash._movement.waits import TrainingThreads

if TYPE_CHECKING:
    from fkat_crash._movement.answers import Answers

# These are shares of the time after which a silence may be taken for a hang.
_OVERDUE = 1 / 12
_BEFORE_ASKING = 1 / 6
_BETWEEN_LOOKS = 1 / 60
_BETWEEN_CLOSE_LOOKS = 1 / 240

_SHORTEST_INTERVAL = 0.05


class Search:
    """The search for movement in one long time without a step. Each look is compared with those before it."""

    def __init__(self, run: Run) -> None:
        self._threads = TrainingThreads()
        self.callers = Callers(self._threads)
        self._answers: Answers | None = None
        self._run = run
        self._model_calls = ModelCalls()
        self._weights = WeightsInUse()
        self._new_stacks = NewStacks()

    def look(self) -> str | None:
        """Look once. Returns what this rank is doing, in words, or None if nothing moves."""
        optimizers = self._run.bridge.optimizers
        model_has_run = self._model_calls.has_moved() or self._weights.has_moved(optimizers)
        frames = _frames_of_the_job()
        training_thread = self._run.activity().thread
        self._threads.look(frames, training_thread)
        if model_has_run and self.callers.include_training(frames, optimizers):
            return "running its model"
        if is_at_a_prompt(frames, training_thread):
            return "waiting at a prompt"
        if self._new_stacks.has_moved(frames):
            return "working"
        if self._answers_arrive(frames, model_has_run):
            return "receiving answers"
        return None

    def close(self) -> None:
        self.callers.close()
        if self._answers:
            self._answers.close()

    def _answers_arrive(self, frames: Mapping[int, FrameType], model_has_run: bool) -> bool:
        from fkat_crash._movement.answers import Answers

        self._answers = self._answers or Answers(self._threads)
        return self._answers.have_arrived(frames, model_has_run)


class Lookout:
    """Searches for movement while a step is overdue, so that the watcher takes no busy rank for a hung one.

    `timeout` is the shortest silence that the watcher may take for a hang.
    """

    def __init__(self, run: Run, timeout: float) -> None:
        self._run = run
        self._timeout = timeout
        self._peers = Peers(run)
        self._search: Search | None = None
        self._worked_at = 0.0
        self._shown: str | None = None
        self._shown_at = 0.0
        self._timer = run.every(self._interval(_BETWEEN_LOOKS), self._look, own_thread=False)

    def hear(self, key: str, value: Any) -> None:
        self._peers.hear(key, value)

    def close(self) -> None:
        self._end_search()
        self._show(None)

    def _look(self) -> None:
        run = self._run
        without_a_step = run.activity().seconds
        is_overdue = without_a_step > _OVERDUE * self._timeout
        if is_overdue:
            self._search = self._search or Search(run)
        else:
            self._end_search()
        doing = self._search.look() if self._search else None
        if doing:
            self._worked_at = time.monotonic()
            run.note_movement()
        if run.world_size > 1:
            self._consult_peers(without_a_step, is_overdue)
        if without_a_step < self._timeout or run.seconds_still > self._timeout or run.stage is None:
            self._show(None)
        elif doing:
            self._show(doing)
        if self._search and self._search.callers.are_in_doubt:
            self._timer.interval = _SHORTEST_INTERVAL
        elif is_overdue and not doing:
            self._timer.interval = self._interval(_BETWEEN_CLOSE_LOOKS)
        else:
            self._timer.interval = self._interval(_BETWEEN_LOOKS)

    def _end_search(self) -> None:
        if self._search:
            self._search.close()
            self._search = None

    def _consult_peers(self, without_a_step: float, is_overdue: bool) -> None:
        if is_overdue and self._peers.is_held_up():
            self._run.note_movement()
        timeout = self._timeout
        if is_overdue:  # a wait that is close to its process group's timeout is reported too
            timeout = min(timeout, recorder.shortest_timeout() or math.inf)
        moved_at = max(self._worked_at, time.monotonic() - without_a_step)
        patience = _BEFORE_ASKING * timeout
        self._peers.ask_or_answer(patience, moved_at, completes_steps=not is_overdue)

    def _interval(self, share: float) -> float:
        return max(share * self._timeout, _SHORTEST_INTERVAL)

    def _show(self, doing: str | None) -> None:
        now = time.monotonic()
        # The line at which the rank stands may have changed.
        is_outdated = doing is not None and now - self._shown_at > self._timeout
        if doing == self._shown and not is_outdated:
            return
        self._shown = doing
        self._shown_at = now
        if doing is None:
            pause.forget(self._run.process_folder)
        else:
            own = user_frame(stack_of(self._run.activity().thread))
            pause.keep(self._run.process_folder, doing, own.location if own else None)


def _frames_of_the_job() -> Mapping[int, FrameType]:
    ours = {thread.ident for thread in own_threads()}
    return {thread: frame for thread, frame in current_frames().items() if thread not in ours}
