"""Gathers the ranks' snapshots while they live, so that the evidence is on disk before a timeout ends them.

A rank that has waited for a while in a collective asks all others, through the store. Each answers from a background
thread and keeps its answer. The one that asked judges them, and tells all, as nodes may not share a disk.
"""

import math
import time
from typing import Any

from fkat_core import Crash, Run
from fkat_crash._collectives import recorder
from fkat_crash._collectives.blame import as_crash
from fkat_crash._collectives.evidence import Evidence, take_snapshot
from fkat_crash._collectives.snapshot import Snapshot
from fkat_crash._collectives.verdict import judge

_ASKING, _ANSWER, _VERDICT = "crash/roll_call", "crash/answer", "crash/verdict"
_TICK = 0.5
_FIRST_CALL = 10.0
_PATIENCE = 3.0  # for answers


class RollCalls:
    def __init__(self, run: Run, hang_timeout: float) -> None:
        self._run = run
        self._hang_timeout, self._timeout = hang_timeout, math.inf
        self._evidence = Evidence(run)
        self._where: object = None
        self._status: object = None
        self._since, self._next_look = time.monotonic(), 0.0
        self._heard = self._asked = self._answered = 0  # roll calls are numbered
        self._answered_at = -math.inf
        self._asked_at: float | None = None
        self._verdict: dict[str, Any] | None = None
        self._interval = max(min(_TICK, hang_timeout / 10), 0.02)
        self._timer = run.every(self._interval, self._tick, own_thread=False)

    def hear(self, key: str, value: Any) -> None:
        if key == _ASKING:
            self._heard = max(self._heard, value)
        elif key == _VERDICT:
            self._verdict = value
        if key in (_ASKING, _VERDICT):
            self._timer.trigger()

    def last_word(self, crash: Crash | None) -> None:
        """On the training thread, as this rank fails or ends."""
        self._evidence.keep_last_word(crash)

    def recover(self) -> None:
        self._evidence.is_final = False

    def _tick(self) -> None:
        if self._evidence.is_final:
            return
        silence = self._silence()
        self._evidence.review()
        if self._heard > self._answered:
            self._answer()
        if self._asked_at:
            self._count(time.monotonic() - self._asked_at)
        if verdict := self._verdict:
            self._verdict = None
            self._evidence.keep_verdict(verdict)
        if silence:
            self._consider_asking(silence)

    def _silence(self) -> float:
        """The seconds in which neither training nor any collective has moved. In a moving job, torch is not asked."""
        where = self._run.activity()[:3]
        status = recorder.status() if where == self._where else None
        if where != self._where or self._status not in (None, status):
            self._since, self._next_look = time.monotonic(), 0.0
        self._where, self._status = where, status
        return time.monotonic() - self._since if status else 0.0

    def _consider_asking(self, silence: float) -> None:
        if not self._next_look:
            self._timeout = recorder.shortest_timeout() or math.inf
            first = min(_FIRST_CALL, self._hang_timeout / 3, self._timeout / 5)
            # Higher ranks hold back, so that of a thousand only one or two ask.
            self._next_look = first + min(first / 4, 1.0) * math.log2(self._run.rank + 1)
        if silence < self._next_look:
            return
        self._next_look = 2 * silence
        if time.monotonic() - self._answered_at > silence / 2 and take_snapshot(self._run)[0].pending:
            self._heard += 1
            self._asked = self._heard
            self._asked_at = time.monotonic()
            self._run.share(_ASKING, self._heard)
            self._answer()
            self._timer.interval = self._interval / 5 + self._run.world_size / 2000

    def _answer(self) -> None:
        self._answered = self._heard
        self._answered_at = time.monotonic()
        self._run.post(_ANSWER, [self._answered, self._evidence.keep_snapshot(self._since)])

    def _count(self, waited: float) -> None:
        answers = [text for roll_call, text in self._run.collect(_ANSWER).values() if roll_call >= self._asked]
        patience = min(_PATIENCE + self._run.world_size / 200, self._timeout / 4)
        if len(answers) == self._run.world_size or waited > patience:
            self._asked_at, self._timer.interval = None, self._interval
            snapshots = {one.rank: one for one in map(Snapshot.from_json, answers)}
            if verdict := judge(snapshots, self._run.world_size):
                self._verdict = as_crash(verdict)
                self._run.share(_VERDICT, self._verdict)
