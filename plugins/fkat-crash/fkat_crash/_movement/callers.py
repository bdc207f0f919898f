"""Whether a model that has run did so for the training thread, or only for an evaluator or a server beside it."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from fkat_crash._movement.signs import is_in_a_new_call, works_on_weights
from fkat_crash._movement.waits import TrainingThreads

if TYPE_CHECKING:
    from fkat_crash._movement.listener import CallListener


class Callers:
    """Works out which threads have called a model.

    A thread whose CPU clock has stood still has made no call. Only if that leaves a doubt do we listen for calls.
    A call that is neither heard nor found on a stack is taken to be training's, unless another caller was awake.
    """

    def __init__(self, threads: TrainingThreads) -> None:
        self.are_in_doubt = False
        """Whether the callers are unclear. Looks should then be frequent, to catch calls that the listener misses."""
        self._threads = threads
        self._listener: CallListener | None = None
        self._known_callers: set[int] = set()

    def include_training(
        self,
        frames: Mapping[int, FrameType],
        optimizers: Sequence[Any] = (),
    ) -> bool:
        """Whether training is among the callers of a model that has run since the look before."""
        self.are_in_doubt = False
        training_thread = self._threads.training_thread
        awake = self._threads.awake(frames)
        if training_thread not in frames or awake == {training_thread}:
            return True
        ours = self._threads.members(frames)
        if not ours & awake:
            return False
        if awake <= ours:
            return True
        found = {
            thread
            for thread in awake
            if is_in_a_new_call(frames[thread]) or works_on_weights(frames[thread], optimizers)
        }
        is_first_doubt = self._listener is None
        callers = found | self._heard()
        have_ended = callers - frames.keys()  # as a thread does that was started for one call
        if callers & ours or have_ended:
            return True
        self._known_callers = (self._known_callers & frames.keys()) | callers
        self.are_in_doubt = True
        other_callers = self._known_callers - ours
        return not is_first_doubt and other_callers.isdisjoint(awake)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _heard(self) -> set[int]:
        from fkat_crash._movement.listener import CallListener

        self._listener = self._listener or CallListener()
        return self._listener.take_callers()
