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

_ASKING = "crash/roll_call"
_ANSWER = "crash/answer"
_VERDICT = "crash/verdict"

# In seconds.
_INTERVAL = 0.5
_FIRST_CALL = 10.0
_PATIENCE = 3.0  # for answers


class RollCalls:
    """This rank's part in roll calls: it asks when it has waited long in a collective, and answers others."""

    def __init__(self, run: Run, hang_timeout: float) -> None:
        self._run = run
        self._hang_timeout = hang_timeout
        self._group_timeout = math.inf
        self._evidence = Evidence(run)
        self._where: object = None
        self._status: object = None
        self._still_since = time.monotonic()
        self._next_look = 0.0  # how long the silence has to be before this rank considers asking
        # Roll calls are numbered. These are the last that this rank has heard, asked and answered.
        self._heard = 0
        self._asked = 0
        self._answered = 0
        self._answered_at = -math.inf
        self._asked_at: float | None = None
        self._verdict: dict[str, Any] | None = None
        self._interval = max(min(_INTERVAL, hang_timeout / 10), 0.02)
        self._timer = run.every(self._interval, self._look, own_thread=False)

    def hear(self, key: str, value: Any) -> None:
        if key == _ASKING:
            self._heard = max(self._heard, value)
        elif key == _VERDICT:
            self._verdict = value
        if key in (_ASKING, _VERDICT):
            self._timer.trigger()

    def keep_final_snapshot(self, crash: Crash | None) -> None:
        """Write this rank's last snapshot. It is called on the training thread, as the rank fails or ends."""
        self._evidence.keep_final_snapshot(crash)

    def recover(self) -> None:
        self._evidence.is_final = False

    def _look(self) -> None:
        if self._evidence.is_final:
            return
        silence = self._silence()
        self._evidence.review()
        if self._heard > self._answered:
            self._answer()
        if self._asked_at:
            self._collect_answers(time.monotonic() - self._asked_at)
        verdict = self._verdict
        if verdict:
            self._verdict = None
            self._evidence.keep_verdict(verdict)
        if silence:
            self._consider_asking(silence)

    def _silence(self) -> float:
        """The seconds in which neither training nor any collective has moved. In a moving job, torch is not asked."""
        where = self._run.activity()[:3]
        status = recorder.status() if where == self._where else None
        if where != self._where or self._status not in (None, status):
            self._still_since = time.monotonic()
            self._next_look = 0.0
        self._where = where
        self._status = status
        return time.monotonic() - self._still_since if status else 0.0

    def _consider_asking(self, silence: float) -> None:
        if not self._next_look:
            self._group_timeout = recorder.shortest_timeout() or math.inf
            first = min(_FIRST_CALL, self._hang_timeout / 3, self._group_timeout / 5)
            # Higher ranks hold back, so that of a thousand only one or two ask.
            self._next_look = first + min(first / 4, 1.0) * math.log2(self._run.rank + 1)
        if silence < self._next_look:
            return
        self._next_look = 2 * silence
        if time.monotonic() - self._answered_at > silence / 2:
            snapshot, _ = take_snapshot(self._run)
            if snapshot.pending:
                self._ask()

    def _ask(self) -> None:
        self._heard += 1
        self._asked = self._heard
        self._asked_at = time.monotonic()
        self._run.share(_ASKING, self._heard)
        self._answer()
        self._timer.interval = self._interval / 5 + self._run.world_size / 2000

    def _answer(self) -> None:
        self._answered = self._heard
        self._answered_at = time.monotonic()
        self._run.post(_ANSWER, [self._answered, self._evidence.keep_snapshot(self._still_since)])

    def _collect_answers(self, waited: float) -> None:
        world_size = self._run.world_size
        posted = self._run.collect(_ANSWER).values()
        answers = [text for roll_call, text in posted if roll_call >= self._asked]
        patience = min(_PATIENCE + world_size / 200, self._group_timeout / 4)
        if len(answers) != world_size and waited <= patience:
            return
        self._asked_at = None
        self._timer.interval = self._interval
        snapshots = {snapshot.rank: snapshot for snapshot in map(Snapshot.from_json, answers)}
        verdict = judge(snapshots, world_size)
        if verdict:
            self._verdict = as_crash(verdict)
            self._run.share(_VERDICT, self._verdict)
