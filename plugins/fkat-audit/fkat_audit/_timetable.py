"""When the next audit is due. The gaps double, so a run of any length has a few dozen."""

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from fkat_torch.models import is_training

FIRST_AUDIT = 8
LATER_AUDITS = 3
"""Both are numbers of steps."""
_SECOND_AT = 16


class Timetable:
    """Schedules the regular audits, and extra ones after a doubt or an event that may have broken training."""

    def __init__(self) -> None:
        self._regular = _SECOND_AT  # the same on every rank, so that their weights can be compared
        self._last = 0
        self._is_asked = False
        self._events: Counter[Hashable] = Counter()
        self._evals: dict[Hashable, weakref.ref[Any]] = {}

    def note(self, event: Hashable) -> None:
        """Something has happened that may have broken training. Its 1st, 2nd, 4th... time is followed by an audit."""
        self._events[event] += 1
        is_a_power_of_two = self._events[event].bit_count() == 1
        if is_a_power_of_two:
            self._is_asked = True

    def note_eval(self, module: Any, line: Hashable) -> None:
        """Note a call of `eval()`. It counts only if the module is still in eval mode after the next training batch."""
        self._evals[line] = weakref.ref(module)

    def audited(self, batch: int) -> None:
        self._last = batch

    def next_batch(self, has_doubts: bool) -> int:
        if not has_doubts:
            return self._regular
        return min(self._regular, self._last + max(4, self._last // 8))

    def is_due(self, batch: int, has_doubts: bool) -> bool:
        """Whether an audit is due after this batch. It also advances the timetable, so the caller must act on True."""
        evals = self._evals
        self._evals = {}
        for line, reference in list(evals.items()):
            module = reference()
            if module is not None and not is_training(module):
                self.note(("eval", line))
        is_due = self._is_asked or batch >= self.next_batch(has_doubts)
        self._is_asked = False
        while self._regular <= batch:
            self._regular *= 2
        return is_due
