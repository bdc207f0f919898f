"""Joins the steps' exact times with the stack samples on a timer, writes them down, and has them judged."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import attrs

from fkat_core import Finding, Phase, Run, Stage
from fkat_core.toolkit import before_teardown
from fkat_doctor._evidence import settings
from fkat_doctor._evidence.datasets import Datasets
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.director import LONGEST_RECORDING
from fkat_doctor._evidence.ledger import Ledger
from fkat_doctor._evidence.machine import Machine
from fkat_doctor._evidence.sampler import Sampler
from fkat_doctor._evidence.spy import Spy
from fkat_doctor._evidence.steps import StepTime
from fkat_doctor._evidence.trial import Trial
from fkat_doctor._evidence.user_code import UserCode
from fkat_doctor._evidence.workers import Workers
from fkat_doctor._limits import MUCH, NOTICEABLE, SHORTEST
from fkat_doctor._pace import PATIENCE, QUICKEST, SLOWEST, pause_at
from fkat_doctor._record import training, whole_run
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import line_of
from fkat_doctor._record.training import DeviceStep, Setup, Training, Usage, Validation
from fkat_torch.pipelines import Pipeline
from fkat_torch.ranks import has_peers


class Recorder:
    """Gathers and writes the evidence about time, from the first stage on. Make it on the training thread."""

    def __init__(
        self,
        run: Run,
        spy: Spy,
        workers: Workers,
        device: Device,
        ledger: Ledger,
        budget: float,
        min_pause: float,
    ) -> None:
        self._run = run
        self._evidence = run.evidence()
        self._workers = workers
        self._device = device
        self._ledger = ledger
        self._min_pause = min_pause
        self._code = UserCode(run.bridge.model)
        self._machine = Machine(run)
        self._datasets = Datasets()
        self._pipeline = Pipeline()
        account = run.budget.account("doctor", share=budget, advance=1.0)
        self._sampler = Sampler(run, account, spy, workers, device, self._machine.cores)
        self._feed = run.step_feed()
        self._trial = Trial(run, min_pause)
        self._model = self._current_model() if run.stage == "train" else None
        self._style = settings.style_of(None)
        self._teardown: contextlib.ExitStack | None = None
        self._stage_began = 0.0
        self._write_due = 0.0
        self._has_news = False
        self._lock = threading.Lock()
        with self._lock:  # `_update` uses `_timer`, so it must not run before that is set
            self._timer = run.every(QUICKEST, self._update, own_thread=False)
        self._sampler.on_recording = self._timer.trigger

    def has_another_model(self) -> bool:
        if self._model != self._current_model():
            return True
        return self._trial.number != self._run.trials.number

    def start_model(self, concluded: Sequence[Finding]) -> None:
        """Begin afresh for another model. `concluded` are the findings about the one before."""
        with self._lock:
            if concluded:
                fields = [attrs.asdict(finding) for finding in concluded]
                self._evidence.append(training.CONCLUDED, fields)
            self._evidence.put(training.KEY, None)
            self._trial = Trial(self._run, self._min_pause)
            self._model = self._current_model()
            self._sampler.model_inputs.forget_modules()

    def stage_starts(self, stage: Stage) -> None:
        if stage == "train":
            self._device.look_for(self._run)
            self._code = UserCode(self._run.bridge.model)
            self._style = settings.style_of(self._run.bridge.trainer)
            # A plain loop's training stage lasts until exit, when the other ranks are out of reach.
            if has_peers(self._run) and self._teardown is None:
                self._teardown = contextlib.ExitStack()
                self._teardown.enter_context(before_teardown(self._run, self._compare_ranks))
        self._stage_began = time.monotonic()

    def stage_ends(self, stage: Stage) -> None:
        if stage == "validation" and self._run.step >= self._trial.warm_after:
            now = time.monotonic()
            seconds = now - self._stage_began
            own_share = self._sampler.contention.between(self._stage_began, now).own_share
            own = seconds * own_share
            self._trial.add_validation(Validation(self._run.step, round(seconds, 4), round(own, 4)))
        if stage == "train":
            self._compare_ranks()

    def _compare_ranks(self) -> None:
        """Exchange evidence with the other ranks, as this may be the last moment at which they can be reached.

        A job may have many such moments, so it is skipped unless there are many more steps than the last time.
        """
        steps = self._run.step - self._trial.warm_after
        has_many_more_steps = steps > (1 + MUCH) * self._trial.steps_compared
        if has_peers(self._run) and has_many_more_steps and not sys.exception():
            self._trial.steps_compared = steps
            self._sampler.catch_up()
            self._update(waits_for_ranks=True)

    def add_device_step(
        self,
        number: int,
        phases: Mapping[Phase, float],
        idle: Mapping[Phase, float],
    ) -> None:
        work = {str(phase): round(seconds - idle[phase], 5) for phase, seconds in phases.items()}
        self._trial.add_device_step(DeviceStep(number, round(sum(phases.values()), 5), work))

    def between_steps(self, batch: object, loss: object) -> float:
        """Reads what only the training thread knows. Returns the time until it is to be called again."""
        if self._run.stage != "train":
            return 0
        self._machine.read_threads()
        self._sampler.model_inputs.find_modules()
        if self._run.step <= self._trial.warm_after:
            return 0
        self._device.look_for(self._run)
        self._device.say_if_unmeasured(self._run)
        return SLOWEST

    def conclude(self) -> None:
        """Write the final evidence about this model.

        It waits for the last samples only within a budget, as that would take longer than a very short trial.
        """
        account = self._run.budget.account("doctor between trials")
        if account.has_time:
            began = time.monotonic()
            self._sampler.catch_up()
            account.spend(time.monotonic() - began)
        self._update(is_last=True)

    def finish(self) -> None:
        if self._teardown:
            self._teardown.close()
        self._timer.cancel()
        self._datasets.close()
        self._pipeline.close()
        self._sampler.stop()
        self._update(is_last=True)

    def _update(self, is_last: bool = False, waits_for_ranks: bool = False) -> None:
        """Read the new steps and samples. Now and then, and after a pause at once, write them and have them judged."""
        if not self._lock.acquire(timeout=PATIENCE):
            return  # the timer is stuck on the network, which must not hold up the job
        try:
            now = time.monotonic()
            age = now - self._trial.began
            # The interval is bounded, as the core keeps only so many steps for us.
            self._timer.interval = min(4 * pause_at(age), SLOWEST)
            pauses_before = len(self._trial.pauses.kept)
            self._read(is_last)
            has_new_pause = len(self._trial.pauses.kept) > pauses_before
            is_due = has_new_pause or (self._has_news and now >= self._write_due)
            if is_due or is_last or waits_for_ranks:
                self._has_news = False
                self._write_due = now + min(age / 2, LONGEST_RECORDING)
                self._write(waits_for_ranks)
        except Exception:
            # Our timers stop with the plugin, perhaps in the middle of a capture.
            self._sampler.close()
            raise
        finally:
            self._lock.release()
        if is_due and not is_last:
            self._run.judge()

    def _read(self, is_last: bool) -> None:
        trial = self._trial
        seen = Costs()
        for sample in self._sampler.take_samples():
            place = sample.place(self._code)
            self._ledger.add(place, sample.cost, sample.mark.completed)
            trial.add_sample(sample, place)
            seen.add(place, sample.cost)
        if seen:
            self._has_news = True

        completed = self._run.step
        table = self._feed.table()
        outside_steps = self._feed.time_outside_steps()
        self._ledger.add_recorded(table.time_spent())
        self._ledger.add_recorded(outside_steps)
        steps = trial.add_steps(table, outside_steps)
        if trial.settle(completed, is_last):
            self._sampler.hurry()
        if steps:
            self._sampler.overdue_after = 2 * trial.usual_step() + self._min_pause / 3
        self._look_closer(steps, seen.where(lambda place: place.is_of_a_step))

    def _look_closer(self, steps: Sequence[StepTime], seen: Costs) -> None:
        """Ask for dense sampling if these steps waited much for workers, or the device was often idle or copying.

        Only such a capture shows the workers' lines, and the device's state from moment to moment.
        """
        waited = sum(step.input for step in steps if not step.first_of_epoch)
        seconds = sum(step.seconds for step in steps)
        batches = sum(step.batches for step in steps)
        least = max(NOTICEABLE * seconds, SHORTEST * batches)
        if self._workers.started and waited > least:
            self._sampler.capture("input")
        not_feeding = seen.where(lambda place: place.device == "idle" or place.doing == "copy")
        if not_feeding.seconds > NOTICEABLE * seen.seconds:
            self._sampler.capture("device")

    def _write(self, waits_for_ranks: bool) -> None:
        trial = self._trial
        sampler = self._sampler
        self._evidence.put(whole_run.KEY, self._ledger.as_data())
        self._evidence.put("threads", sampler.other_threads.as_data())
        self._evidence.put("suspensions", sampler.suspensions.as_data())
        self._evidence.put("throttling", self._machine.throttling())
        if trial.spans.all:
            latest = () if self._device.is_in_use else trial.latest
            trial.ranks.exchange(trial.spans.all, latest, self._pipeline.stages, waits_for_ranks)
            self._evidence.put(training.KEY, self._training().as_data())

    def _training(self) -> Training:
        trial = self._trial
        setup = self._setup()
        seen = Costs()
        for span in trial.spans.all:
            seen |= span.sampled
        lines = settings.lines_of_settings(self._code, setup, seen, self._run.world_size)
        caller = line_of(trial.callers.of_validation())
        if caller and not setup.trainer:
            lines["validation"] = caller
        return Training(
            trial=trial.number if self._run.trials.number > 1 else None,
            age=time.monotonic() - trial.began,
            setup=setup,
            usage=self._usage(),
            usual_step=trial.usual_step(),
            spans=trial.spans.all,
            pauses=trial.pauses.kept,
            validations=trial.validations,
            checkpoints=trial.pauses.steps_of("checkpoint"),
            lines=lines,
            device_steps=trial.device_steps,
            visits=trial.visits.costliest(),
            ranks=trial.ranks.profiles,
        )

    def _usage(self) -> Usage:
        spent = self._sampler.contention.between(self._trial.warm_since, math.inf)
        within = spent.within or 1
        return Usage(
            on_cpu=spent.cpu / within,
            queued=spent.queued / within,
            computing=spent.computing / within,
            workers_on_cpu=self._workers.on_cpu,
        )

    def _setup(self) -> Setup:
        self._workers.receive()
        return Setup(
            trainer=self._style,
            cores=self._machine.cores,
            ranks_on_node=self._machine.ranks,
            threads=self._machine.threads,
            workers=self._workers.most,
            workers_started=self._workers.started,
            device=self._device.measurement,
            variables=settings.debugging_variables(),
            has_ddp=bool(self._sampler.model_inputs.wrappers),
            has_no_sync=self._sampler.has_seen_no_sync,
            is_approximate=self._sampler.is_approximate,
            min_pause=self._min_pause,
            datasets=self._datasets.count,
        )

    def _current_model(self) -> tuple[int, int]:
        return id(self._run.bridge.model), id(self._run.bridge.trainer)
