"""The checks of one run, and when each of them is made."""

import contextlib
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from fkat_core import Finding, Run
from fkat_doctor._budget import Budget
from fkat_doctor._case import Case
from fkat_doctor._cuda_leak import CudaLeak
from fkat_doctor._garbage import GarbageTimer
from fkat_doctor._host_leak import HostLeak
from fkat_doctor._loss import LossWatch
from fkat_doctor._sampler import Sampler
from fkat_doctor._steps import WARM_UP, Steps
from fkat_doctor._timing import Timing
from fkat_doctor._worker_leak import WorkerLeak
from fkat_doctor._workers import Workers

_QUICKEST, _SLOWEST = 0.1, 1.0
_FIRST_UPDATE = 2.0


class Examination:
    def __init__(self, run: Run, workers: Workers, budget: float, min_pause: float) -> None:
        self.loss = LossWatch(run)
        self.reading_due = 0.0
        """When the training thread should next call `between_steps`."""
        self._run = run
        self._workers = workers
        self._min_pause = min_pause
        self._budget = Budget(budget)
        self._garbage = GarbageTimer()
        self._sampler = Sampler(run, self._budget, workers)
        self._worker_leak = WorkerLeak(run, workers, self._sampler)
        self._cuda_leak = CudaLeak(run)
        self._said: dict[object, tuple[Finding, float, float]] = {}  # and when, and the wait before an update
        self._lock = threading.Lock()
        self._read_at, self._read_when, self._disturbed = 0, 0.0, False
        self._open_case()
        self._timer = run.every(_QUICKEST, self.check)

    def training_starts(self) -> None:
        if self._subject != self._current_subject():
            self.check(final=True)
            with self._lock:
                self._open_case()

    def between_steps(self) -> None:
        """On the training thread, a few times a second, where memory is free of a step's activations."""
        now, activity = time.time(), self._run.activity()
        if activity.stage != "train":
            return
        self.loss.collect()
        self._disturbed |= activity.profiled
        if activity.profiled or activity.step <= max(self._warm_after, self._read_at):
            return
        self._disturbed |= any(sample.profiled for sample in self._sampler.samples.between(self._read_when, now))
        lost = self._sampler.contention.between(self._read_when, now)  # a sink may be importing its client
        self._host_leak.read(activity.step, self._disturbed or lost.to_fkat > max(0.01, lost.within / 10))
        self._cuda_leak.read(activity.step)
        self._disturbed, self._read_at, self._read_when = False, activity.step, now
        self.reading_due = time.monotonic() + min((now - self._timing.case.began) / 100, _SLOWEST)

    def check(self, final: bool = False) -> None:
        with self._lock, contextlib.ExitStack() as on_error:
            on_error.callback(self._sampler.close)  # our timers stop with the plugin, perhaps in mid-capture
            self._timer.interval = min(max((time.time() - self._timing.case.began) / 20, _QUICKEST), _SLOWEST)
            self._say(self._timing.check(final), final)
            checks = (self.loss, self._host_leak, self._worker_leak, self._cuda_leak)
            self._say(filter(None, (one.check(final) for one in checks)), final)
            on_error.pop_all()

    def add_memray_report(self, path: Path, last_step: int) -> None:
        with self._lock:
            self._host_leak.add_report(path, last_step)
            if finding := self._host_leak.check(final=self._run.closing):
                self._say([finding], final=True)

    def finish(self) -> None:
        try:
            self._sampler.close()
            self.check(final=True)
        finally:
            self._garbage.close()
            self._cuda_leak.close()

    def _open_case(self) -> None:
        run, now = self._run, time.time()
        self._subject = self._current_subject()
        self._timing = Timing(
            Case(run, Steps(run.step), self._sampler, self._workers, self._garbage, now), self._min_pause
        )
        self._host_leak = HostLeak(run, self._budget)
        self._warm_after, self._read_at, self._read_when, self._disturbed = run.step + WARM_UP, 0, now, False

    def _current_subject(self) -> tuple[int, int]:
        return id(self._run.bridge.model), id(self._run.bridge.trainer)

    def _say(self, findings: Iterable[Finding], final: bool) -> None:
        """Updates come ever more rarely, as each is written down and sent to the sinks."""
        now = time.monotonic()
        for finding in findings:
            identity = finding.kind, finding.rank, finding.key or finding.location
            before, when, wait = self._said.get(identity, (None, 0.0, _FIRST_UPDATE / 2))
            is_news = before is None or before.location != finding.location or finding.kind == "slow_step"
            if finding != before and (final or now > when + wait or (is_news and wait < 60)):
                self._said[identity] = finding, now, min(2 * wait, 600.0)
                self._run.add_finding(finding)
