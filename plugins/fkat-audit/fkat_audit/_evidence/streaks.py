"""For how many updates in a row each gradient has grown in place."""

import attrs

from fkat_audit._evidence.gradients import BeforeBackward, Gradient
from fkat_audit._facts import GradientStreak
from fkat_audit._notebook import Notebook

_MAX_KEPT = 100


@attrs.define
class _Streak:
    last: Gradient
    first_step: int
    updates: int = 0


class Streaks:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._current: dict[str, _Streak] = {}
        self._longest: dict[str, GradientStreak] = {}

    def interrupt(self) -> None:
        """Some backward passes went unseen."""
        self._current = {}

    def see(self, moment: BeforeBackward) -> None:
        before = self._current
        self._current = {}
        for gradient in moment.gradients:
            if not any(gradient.values):
                continue
            streak = before.get(gradient.name)
            if streak and _has_grown(streak.last, gradient, moment.is_exact):
                streak.updates += gradient.weights != streak.last.weights and gradient.version > streak.last.version
                streak.last = gradient
                self._note_if_longest(streak, moment)
            else:
                streak = _Streak(gradient, moment.step)
            self._current[gradient.name] = streak

    def _note_if_longest(self, streak: _Streak, moment: BeforeBackward) -> None:
        name = streak.last.name
        longest = self._longest.get(name)
        if streak.updates > (longest.updates if longest else 0) and (longest or len(self._longest) < _MAX_KEPT):
            line = self._notebook.line(moment.frame)
            self._longest[name] = GradientStreak(name, streak.last.optimizer, streak.first_step, streak.updates, line)
            self._notebook.note(streaks=list(self._longest.values()))


def _has_grown(before: Gradient, now: Gradient, is_exact: bool) -> bool:
    changes = now.version - before.version
    # A phase that the script marks may begin before its zero_grad(), which then counts as a second change.
    return now.identity == before.identity and (changes >= 0 if is_exact else changes == 1)
