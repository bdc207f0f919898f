"""Tells the rollouts of reinforcement learning from forward passes, although both may run the same model."""

from collections.abc import Sequence
from itertools import pairwise

from fkat_core import Frame
from fkat_doctor._evidence.source_text import Lines, block_around


def rollout_lines(stack: Sequence[Frame]) -> tuple[Lines, ...]:
    """Return the lines that may run a rollout: each call of an environment's `step`, and the loop around it."""
    found = []
    for caller, called in pairwise(stack):
        if _steps_an_environment(called):
            call = Lines(caller.file, caller.line, caller.line)
            found += [call, block_around(caller, "for", "while") or call]
    return tuple(found)


def _steps_an_environment(frame: Frame) -> bool:
    """Whether the frame is in the `step` of a class that also has `reset`, as Gymnasium's environments do."""
    owner = block_around(frame, "class") if frame.function == "step" else None
    return owner is not None and "def reset(" in owner.text


class Rollouts:
    """Learns which lines run rollouts. Lines that have been seen to train are no rollout, whatever else they do."""

    def __init__(self) -> None:
        self._seen: set[Lines] = set()
        self._rollouts: list[Lines] = []
        self._training: set[Frame] = set()

    def note(self, stack: Sequence[Frame], candidates: Sequence[Lines], trains: bool) -> None:
        has_new_training = trains and not self._training.issuperset(stack)
        if not has_new_training and self._seen.issuperset(candidates):
            return
        if trains:
            self._training.update(stack)
        self._seen.update(candidates)
        self._rollouts = [lines for lines in self._seen if not lines.hold_any(self._training)]

    def include(self, stack: Sequence[Frame]) -> bool:
        return any(lines.hold_any(stack) for lines in self._rollouts)
