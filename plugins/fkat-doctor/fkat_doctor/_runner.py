"""Runs the checks on a timer, and reports what they find."""

import threading
import time
from collections.abc import Mapping

import attrs

from fkat_core import Finding, Run
from fkat_doctor._bookkeeper import Bookkeeper, with_users_line
from fkat_doctor._check import Check, Result, Trigger
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._throttle import FindingThrottle

_QUICKEST, _SLOWEST = 0.1, 5
_MOST_STEPS_BETWEEN = 100  # or a second's, as a pause is judged by the steps around it, and few are kept
_LOCK_TIMEOUT = 5.0


class CheckRunner:
    def __init__(self, run: Run, classes: Mapping[str, type[Check]], evidence: Evidence, books: Bookkeeper) -> None:
        self._run = run
        self._books = books
        self._evidence = evidence
        self._checks = {name: check(evidence) for name, check in classes.items()}
        self._results = dict.fromkeys(classes, Result())
        self._throttle = FindingThrottle(run)
        self._lock = threading.Lock()
        with self._lock:  # a check needs the timer
            self._timer = run.every(_QUICKEST, self.check, own_thread=False)
        evidence.sampler.on_recording = self._timer.trigger

    def training_starts(self) -> None:
        if self._evidence.model_has_changed():
            self._evidence.sampler.catch_up()
            self.check(final=True)
            with self._lock:
                self._evidence.start_model()
                for name, check in self._checks.items():
                    if check.per_model:
                        self._checks[name], self._results[name] = type(check)(self._evidence), Result()

    def check(self, final: bool = False) -> None:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return  # the timer is stuck on the network, which must not hold up the job
        try:
            by_age = (time.monotonic() - self._evidence.began) / 20
            by_steps = _MOST_STEPS_BETWEEN * self._evidence.usual_step
            self._timer.interval = max(by_age, _QUICKEST) if by_age < 1 else int(min(by_age, by_steps, _SLOWEST)) or 1
            has_new_trend = self._evidence.update(final)
            self._throttle.send(self._run_checks({"tick", "trend"} if has_new_trend else {"tick"}, final), final)
            if not final and self._books.write_if_due(self._evidence):
                self._run.judge()
        except Exception:
            self._evidence.sampler.close()  # our timers stop with the plugin, perhaps in the middle of a capture
            raise
        finally:
            self._lock.release()

    def finish(self) -> None:
        self._evidence.sampler.stop()
        self._evidence.time_use.settle(has_gone_on=False)
        self.check(final=True)

    def _run_checks(self, triggers: set[Trigger], final: bool) -> list[Finding]:
        findings: list[Finding] = []
        for name, check in self._checks.items():
            if triggers.intersection(check.runs_on):
                self._results[name] = check.check(final, {needed: self._results[needed] for needed in check.needs})
                findings += map(self._placed, self._results[name].findings)
        self._books.note_findings(findings)
        return findings

    def _placed(self, finding: Finding) -> Finding:
        trial = self._evidence.trial if self._run.trials.number > 1 else None
        return attrs.evolve(with_users_line(finding, self._evidence), trial=trial)
