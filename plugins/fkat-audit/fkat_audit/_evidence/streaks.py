"""For how many updates in a row each gradient has grown in place."""

import attrs

from fkat_audit._evidence.gradients import BeforeBackward, Gradient
from fkat_audit._facts import GradientStreak
from fkat_audit._notebook import Notebook

_MAX_KEPT = 100


@attrs.define
class _Streak:
    """A gradient that has not been cleared since `first_step`, and the updates that it has been through."""

    last: Gradient
    first_step: int
    updates: int = 0


class Streaks:
    """Follows the watched gradients from one backward pass to the next, and records each one's longest streak."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._current: dict[str, _Streak] = {}
        self._longest: dict[str, GradientStreak] = {}

    def interrupt(self) -> None:
        """End all current streaks, as some backward passes went unseen."""
        self._current = {}

    def see(self, moment: BeforeBackward) -> None:
        before = self._current
        self._current = {}
        for gradient in moment.gradients:
            if not any(gradient.values):
                continue
            streak = before.get(gradient.name)
            if streak and _has_grown(streak.last, gradient, moment.is_exact):
                was_updated = gradient.weights != streak.last.weights
                if was_updated and gradient.version > streak.last.version:
                    streak.updates += 1
                streak.last = gradient
                self._note_if_longest(streak, moment)
            else:
                streak = _Streak(gradient, moment.step)
            self._current[gradient.name] = streak

    def _note_if_longest(self, streak: _Streak, moment: BeforeBackward) -> None:
        name = streak.last.name
        longest = self._longest.get(name)
        is_longest = streak.updates > (longest.updates if longest else 0)
        has_room = longest is not None or len(self._longest) < _MAX_KEPT
        if is_longest and has_room:
            self._longest[name] = GradientStreak(
                name=name,
                optimizer=streak.last.optimizer,
                first_step=streak.first_step,
                updates=streak.updates,
                line=self._notebook.line(moment.frame),
            )
            self._notebook.note(streaks=list(self._longest.values()))


def _has_grown(before: Gradient, now: Gradient, is_exact: bool) -> bool:
    changes = now.version - before.version
    # A phase that the script marks may begin before its zero_grad(), which then counts as a second change.
    return now.identity == before.identity and (changes >= 0 if is_exact else changes == 1)
