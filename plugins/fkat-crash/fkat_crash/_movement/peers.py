"""Lets a rank that stands still learn that another moves, through the store, as nodes may share no disk.

A rank that has stood still for a while asks. The question stays open until some rank moves and answers it, and
only then is another asked. So a healthy job sends nothing, and a hang costs one message.
"""

import time
from typing import Any

from fkat_core import Run
from fkat_crash._collectives.evidence import waits_for_other_ranks

_QUESTION = "crash/who_moves"
_ANSWER = "crash/i_move"


class Peers:
    """Asks the other ranks whether any of them moves, and answers when they ask. Questions are numbered."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._question = 0
        self._answered = 0
        self._asked_at = 0.0
        self._unread: dict[str, Any] | None = None

    def hear(self, key: str, value: Any) -> None:
        if key == _QUESTION and value > self._question:
            self._question = value
            self._asked_at = time.monotonic()
            self._unread = None
        elif key == _ANSWER and value["question"] > self._answered:
            self._answered = value["question"]
            self._unread = value

    def is_held_up(self) -> bool:
        """Whether a rank that this one may be waiting for has answered, since the last call.

        One that completes steps holds up only those that wait in a collective. It has left any other behind.
        """
        answer = self._unread
        self._unread = None
        if answer is None:
            return False
        return not answer["completes_steps"] or waits_for_other_ranks(self._run)

    def ask_or_answer(self, patience: float, moved_at: float, completes_steps: bool) -> None:
        """Answer the open question if this rank has moved, or ask one if it has stood still for `patience` seconds.

        `moved_at` is the time of this rank's own last movement.
        """
        run = self._run
        open_for = time.monotonic() - self._asked_at
        # Higher ranks hold back, so that of a thousand only a few speak.
        delay = patience * run.rank / run.world_size / 2
        if self._question > self._answered:
            if open_for > delay and moved_at > self._asked_at:
                self._answered = self._question
                answer = {"question": self._question, "completes_steps": completes_steps}
                run.broadcast(_ANSWER, answer)
        elif time.monotonic() - max(moved_at, self._asked_at) > patience + delay:
            self.hear(_QUESTION, self._question + 1)
            run.broadcast(_QUESTION, self._question)
