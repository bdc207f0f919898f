"""Finds the line at which a plain loop turns from training to validating."""

from collections import Counter

from fkat_core import Frame
from fkat_doctor._evidence.spy import Stack
from fkat_doctor._evidence.user_code import is_own
from fkat_doctor._record.spans import PLACES_KEPT

_FOLLOWED = {"forward": "training", "backward": "training", "validation": "validation"}


class Callers:
    """Counts the stacks that are seen in training and in validation, to find where the two part."""

    def __init__(self) -> None:
        self._stacks: dict[str, Counter[Stack]] = {name: Counter() for name in _FOLLOWED.values()}

    def add(self, activity: str, stack: Stack) -> None:
        name = _FOLLOWED.get(activity)
        if name is None:
            return
        counts = self._stacks[name]
        counts[stack] += 1
        if len(counts) > 2 * PLACES_KEPT:
            self._stacks[name] = Counter(dict(counts.most_common(PLACES_KEPT)))

    def of_validation(self) -> Frame | None:
        """The outermost line of validation's stack that is not in training's, if it is the user's."""
        validation = self._commonest("validation")
        training = self._commonest("training")
        for frame, frame_in_training in zip(validation, training, strict=False):
            if frame != frame_in_training:
                return frame if is_own(frame.file) else None
        return None

    def _commonest(self, name: str) -> Stack:
        """Return the stack seen most often. The latest will not do, as a sample may be put in the wrong phase."""
        counts = self._stacks[name]
        return max(counts, key=lambda stack: counts[stack], default=())
