"""The timer that reads the gauges, writes the record, and takes a closer look where the record shows a growth."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fkat_core import Cgroup, Run
from fkat_core.toolkit import reraise_if_from_handler
from fkat_doctor._memory import facts
from fkat_doctor._memory.facts import (
    CUDA,
    FILES,
    HOST,
    MB,
    WORKERS,
    Allocation,
    Case,
    Line,
    Peak,
    Reading,
    Room,
)
from fkat_doctor._memory.judging.growth import LEAST_BYTES, Growth, steady_growth
from fkat_doctor._memory.judging.keepers import keeper_of
from fkat_doctor._memory.judging.verdict import KINDS
from fkat_doctor._memory.looking.gauge_log import GaugeLog, worth_a_look
from fkat_doctor._memory.looking.host import host_room
from fkat_doctor._memory.looking.inventory import Inventory, keepers_among
from fkat_doctor._memory.looking.leftovers import MOST_TRIALS, Leftovers
from fkat_doctor._memory.looking.resources import Resources
from fkat_doctor._memory.looking.trial import TrialWatch
from fkat_doctor._memory.looking.workers import WorkerGauge

if TYPE_CHECKING:
    from fkat_doctor._memory.looking.openers import Openers

# All work becomes rarer as the run gets older. These are the shortest and the longest pause, in seconds.
_SAMPLING_PAUSES = (0.05, 0.5)
_READING_PAUSES = (0.1, 5.0)
_REVIEW_PAUSES = (0.1, 30.0)
_WORKER_PAUSES = (4, 500)  # as multiples of the time that a reading took

_WINDOW_GROWTH = 6 * MB  # enough for Python's small objects to need a few more arenas
_WINDOW_STEPS = (6, 40)
_MOST_WINDOWS = 3
_SAVES = (
    r"\b(save_top_k|save_total_limit)=",
    r"\bsave_steps=|\bModelCheckpoint\(|\bsave_strategy=",
    r"\bsave\w*\(",
)


class Recorder:
    """Gathers and writes the evidence about memory, from the first stage on."""

    def __init__(self, run: Run, workers: WorkerGauge, budget: float) -> None:
        self.trial = TrialWatch(run)
        self._run = run
        self._workers = workers
        self._budget = budget
        self._evidence = run.evidence()
        self._gauge_log = GaugeLog(self._evidence)
        self._resources = Resources()
        self._leftovers = Leftovers(run)
        self._measured_trial = 0
        self._openers: Openers | None = None
        self._cgroup = Cgroup()
        self._feed = run.step_feed()
        self._steps_of_all_stages = 0
        self._unconfirmed: list[tuple[str, Reading, Room | None]] = []
        self._began = time.monotonic()
        self._reading_due = 0.0
        self._review_due = 0.0
        self._workers_due = 0.0
        self._written_inventory: Inventory | None = None
        self._written_peak: Peak | None = None
        # Set by a new peak, or by findings that may have to be withdrawn.
        self._wants_verdict = False
        self._windows_asked_at: list[int] = []  # steps
        self._evidence.put(facts.PROFILER, run.hook.allocation_profiler())
        self._lock = threading.Lock()
        with self._lock:  # `_update` uses `_timer`, so it must not run before that is set
            self._timer = run.every(_SAMPLING_PAUSES[0], self._update, own_thread=False)

    def between_batches(self, batch: object, loss: object) -> float:
        try:
            return self.trial.between_batches()
        except OSError as error:  # the job has no descriptor left
            reraise_if_from_handler(error)
            return 0.0

    def training_starts(self) -> None:
        if self.trial.trial != self._run.trials.number:
            with self._lock:
                self._write_trial()
                self.trial.close()
                self.trial = TrialWatch(self._run)
        if self._measured_trial != self._run.trials.number:
            self._measured_trial = self._run.trials.number
            with contextlib.suppress(OSError):
                start = self._leftovers.trial_starts()
                self._evidence.append(facts.TRIAL_STARTS, start, MOST_TRIALS)
                if start.leftover or start.keepers:
                    self._wants_verdict = True

    def add_window(self, last_step: int, steps: int, leaked: list[dict[str, Any]]) -> None:
        """Record the bytes that each line left allocated in a profiler's window, and judge the run again.

        A window from before the growth was seen is ignored, as it is too short or too early to say anything about it.
        """
        if not self._windows_asked_at or last_step <= self._windows_asked_at[0] or not steps:
            return
        allocations = []
        for entry in leaked:
            if entry["bytes"]:
                line = Line(entry["location"], entry["function"], entry["source"])
                allocations.append(Allocation(line, entry["bytes"] / steps))
        self._gauge_log.add_allocations(HOST, allocations)
        self._run.judge()

    def finish(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.trial.close()
            crash = self._run.crash
            if crash and crash.ran_out_of:
                step = crash.step if crash.stage == "train" else self._run.step
                self._evidence.put(facts.DEATH, facts.Death(crash.ran_out_of, step))
            if self._openers:
                self._openers.close()
                self._look_at_open_files()
            self._write_trial()
            self._sample_peak()
            self._read_gauges()

    def _update(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the job may have no descriptor left
            now = time.monotonic()
            age = now - self._began
            has_new_peak = self._sample_peak()
            self._timer.interval = _within(0 if has_new_peak else age / 60, _SAMPLING_PAUSES)
            if now < self._reading_due:
                return
            self._reading_due = now + _within(age / 30, _READING_PAUSES)
            self._write_trial()
            self._read_gauges()
            if now < self._review_due:
                return
            if self._gauge_log.has_any_risen() or self._wants_verdict:
                self._review_due = now + _within(age / 10, _REVIEW_PAUSES)
                self._review()

    def _sample_peak(self) -> bool:
        """Record any new peak, and return whether there was one. It is written at once, as the job may be killed."""
        peak = self.trial.peaks.sample()
        written = self._written_peak
        if peak is None or peak == written:
            return False
        if written and peak.step != written.step:
            is_lower = peak.size / peak.usual < written.size / written.usual
            if is_lower:
                return False  # an earlier model's was higher
        self._written_peak = peak
        self._wants_verdict = True
        self._evidence.put(facts.PEAK, peak)
        return True

    def _write_trial(self) -> None:
        trial = self.trial
        while trial.unwritten:
            self._gauge_log.add(*trial.unwritten.popleft())
        inventories = trial.inventories
        if inventories and inventories[-1] is not self._written_inventory:
            self._written_inventory = inventories[-1]
            self._evidence.put(facts.KEEPERS, keepers_among(inventories, trial.code))
        if trial.cuda_room:
            self._gauge_log.add_rooms({CUDA: trial.cuda_room})
        if trial.cuda_allocations is not None:
            self._gauge_log.add_allocations(CUDA, trial.cuda_allocations)

    def _read_gauges(self) -> None:
        """Read the gauges of files, disks and workers, and record the previous readings.

        A reading is recorded only once another step has followed it, as a job that tidies up at its end has still
        leaked.
        """
        allocations = self._workers.receive()
        if allocations:
            self._gauge_log.add_allocations(WORKERS, allocations)
        if self._gauge_log.needs_room(HOST) or self._gauge_log.has_risen(WORKERS):
            self._gauge_log.add_rooms(dict.fromkeys([HOST, WORKERS], host_room(self._cgroup)))
        new_steps = len(self._feed.table())
        if not new_steps:
            return
        self._steps_of_all_stages += new_steps
        for gauge, reading, room in self._unconfirmed:
            self._gauge_log.add(gauge, reading)
            if room and self._gauge_log.needs_room(gauge):
                self._gauge_log.add_rooms({gauge: room})
        self._unconfirmed = [*self._read_resources(), *self._read_workers()]

    def _read_resources(self) -> Iterator[tuple[str, Reading, Room | None]]:
        gauges = self._resources.read(has_workers=bool(self._workers.pids))
        for gauge, (used, room) in gauges.items():
            reading = Reading(self._run.step, self._steps_of_all_stages, time.monotonic(), used)
            yield gauge, reading._replace(asked=self._resources.written), room

    def _read_workers(self) -> Iterator[tuple[str, Reading, Room | None]]:
        """Yield a reading of the workers' memory, if one is due.

        The kernel walks every page for this, so it is allowed a fifth of a core at first, and soon far less.
        """
        if not self._workers.pids or self._run.stage != "train":
            return
        if time.monotonic() < self._workers_due:
            return
        began = time.thread_time()
        used = self._workers.read()
        now = time.monotonic()
        cost = time.thread_time() - began
        age = now - self._began
        self._workers_due = now + cost * _within(3 * age, _WORKER_PAUSES)
        if used is not None:
            step = self._run.step
            yield WORKERS, Reading(step, step, now, used, self._workers.life), None

    def _review(self) -> None:
        is_growing = False
        for case in facts.open_cases(self._evidence.read()):
            if not self._gauge_log.has_risen(case.gauge):
                continue
            growth = steady_growth(case.readings)
            if growth and growth.size > worth_a_look(case.gauge):
                is_growing = True
                self._look_closer(case, growth)
        if is_growing or self._wants_verdict:
            self._wants_verdict = any(finding.kind in KINDS for finding in self._run.judge())

    def _look_closer(self, case: Case, growth: Growth) -> None:
        trial = self.trial
        if case.gauge == WORKERS:
            if case.allocations is None:
                self._workers.ask_for_lines()
        elif case.gauge in (HOST, CUDA, FILES, facts.SHARED_MEMORY):
            trial.want_inventory(growing_since=growth.first.step)
        if case.gauge == FILES:
            self._look_at_open_files()
        elif case.gauge == HOST:
            self._ask_for_window(case, growth)
        elif case.gauge == CUDA and trial.cuda and trial.cuda_allocations is None:
            trial.cuda.is_history_wanted = True
        elif case.gauge.startswith("/"):
            line = trial.code.first_match(*_SAVES)
            self._evidence.put(facts.SAVING_LINE, Line.of(line) if line else None)

    def _look_at_open_files(self) -> None:
        from fkat_doctor._memory.looking.openers import Openers

        if self._openers is None and not self._run.closing:
            self._openers = Openers()
        found = self._openers.look(self.trial.code) if self._openers else None
        if found:
            self._evidence.put(facts.OPEN_FILES, found)

    def _ask_for_window(self, case: Case, growth: Growth) -> None:
        """Ask a profiler to find the line behind a growth, unless the inventory has found it.

        It asks again only when the run is twice as long.
        """
        keeper = keeper_of(case.keepers, growth.per_step)
        has_a_line = keeper is not None and keeper.line is not None
        if growth.size < LEAST_BYTES or len(self.trial.inventories) < 2 or has_a_line:
            return
        account = self._run.budget.account("doctor", share=self._budget)
        is_repeat = bool(self._windows_asked_at)
        if is_repeat and (self._run.step < 2 * self._windows_asked_at[-1] or not account.has_time):
            return
        steps = math.ceil(_within(_WINDOW_GROWTH / growth.per_step, _WINDOW_STEPS))
        profiler = self._run.hook.allocation_profiler()
        if not profiler or len(self._windows_asked_at) >= _MOST_WINDOWS:
            return
        if self._run.request_window(profiler, steps, {"leaks": True}):
            self._windows_asked_at.append(self._run.step)
            if is_repeat:
                # Tracking may double a step, so a repeat pays for the whole window.
                account.spend(growth.seconds_to_take(steps * growth.per_step))


def _within(value: float, bounds: tuple[float, float]) -> float:
    least, most = bounds
    return min(max(value, least), most)
