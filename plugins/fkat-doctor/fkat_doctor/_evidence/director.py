"""Decides which processes py-spy records, how densely and for how long."""

import math
import os
import time
from typing import NamedTuple

from fkat_core import Account
from fkat_doctor._evidence.spy import Recording, Spy
from fkat_doctor._evidence.workers import Workers
from fkat_doctor._limits import MOST_WORKERS
from fkat_doctor._pace import SLOWEST

LONGEST_RECORDING = 20.0
_SHORTEST_RECORDING = 0.5

# Samples a second. The usual rate falls with the run's age, as short pauses cease to matter.
CAPTURE_RATE = 200
FIRST_RATE = 100
_LAST_RATE = 5
_RATE_TIMES_AGE = 800

_CAPTURE_SECONDS = 1.5


class _Captures(NamedTuple):
    """The times of the captures on one topic."""

    first_began: float
    latest_ends: float


class Director:
    """Has py-spy record sparsely all the time, and densely during a capture or a late step, within the budget."""

    def __init__(self, spy: Spy, workers: Workers, budget: Account) -> None:
        self._spy = spy
        self._workers = workers
        self._budget = budget
        self._began = time.monotonic()
        self._captures: dict[str, _Captures] = {}  # by topic
        self._watch_ends = -math.inf
        self._workers_watch_ends = -math.inf
        self._recording_ends = -math.inf
        self._rates: dict[int, int] = {}
        self._close_rates: dict[int, int] = {}
        self._cpu_seconds = 0.0

    @property
    def is_capturing(self) -> bool:
        now = time.monotonic()
        return any(now < captures.latest_ends for captures in self._captures.values())

    def capture(self, topic: str) -> bool:
        """Start a moment of dense sampling on a topic, and return whether it started.

        A topic that has come up before needs time in the budget, and must wait longer after each capture.
        """
        now = time.monotonic()
        first_began = now
        if topic in self._captures:
            first_began, latest_ends = self._captures[topic]
            rest = 2 * (latest_ends - first_began)
            if now < latest_ends + rest or not self._budget.has_time:
                return False
        self._captures = self._captures | {topic: _Captures(first_began, now + _CAPTURE_SECONDS)}
        return True

    def watch_late_step(self, waits_for_input: bool) -> None:
        if self._budget.has_time:
            self._watch_ends = time.monotonic() + _SHORTEST_RECORDING
            if waits_for_input:
                self._workers_watch_ends = self._watch_ends

    def end_recording_soon(self) -> None:
        if self._budget.has_time:
            self._recording_ends = -math.inf

    def go_on(self) -> list[Recording]:
        """Begin the next recordings if they are due, and return those that have arrived."""
        now = time.monotonic()
        close_rates = self._rates_of_close_look(now)
        if close_rates != self._close_rates or now >= self._recording_ends:
            self._close_rates = close_rates
            self._rates = close_rates or self._usual_rates()
            age = now - self._began
            self._recording_ends = now + min(max(age / 2, _SHORTEST_RECORDING), LONGEST_RECORDING)
            self._spy.record(self._rates)
        return self._paid_for(self._spy.receive())

    def catch_up(self, is_last: bool) -> list[Recording]:
        """End the recordings now, and wait briefly for them."""
        self._spy.record({} if is_last else self._rates)
        return self._paid_for(self._spy.receive(SLOWEST))

    def _usual_rates(self) -> dict[int, int]:
        """Return the sparse rates by process id. After a capture on input, one worker is recorded to stand for all."""
        self._workers.receive()
        follows_a_worker = "input" in self._captures and self._budget.has_time
        workers = sorted(self._workers.pids)[:1] if follows_a_worker else []
        return dict.fromkeys([os.getpid(), *workers], self._usual_rate())

    def _usual_rate(self) -> int:
        age = time.monotonic() - self._began
        return round(min(max(_RATE_TIMES_AGE / (age + 1), _LAST_RATE), FIRST_RATE))

    def _rates_of_close_look(self, now: float) -> dict[int, int]:
        """The dense rates, by process. There are none unless a capture or a late step calls for them."""
        is_capturing = self.is_capturing
        if not is_capturing and now >= self._watch_ends:
            return {}
        rates = {os.getpid(): CAPTURE_RATE if is_capturing else FIRST_RATE}
        if is_capturing or now < self._workers_watch_ends:
            self._workers.receive()
            workers = sorted(self._workers.pids)[:MOST_WORKERS]
            rates |= dict.fromkeys(workers, CAPTURE_RATE // max(len(workers), 1))
        return rates

    def _paid_for(self, recordings: list[Recording]) -> list[Recording]:
        """Charge the budget for the samples beyond the usual ones, and return the recordings."""
        if recordings:
            of_the_job = [recording for recording in recordings if recording.pid == os.getpid()]
            usual_rate = self._usual_rate() * len(of_the_job)
            total_rate = sum(recording.rate for recording in recordings)
            extra_share = max(1 - usual_rate / total_rate, 0)
            self._budget.spend(extra_share * (self._spy.cpu_seconds - self._cpu_seconds))
            self._cpu_seconds = self._spy.cpu_seconds
        return recordings
