"""All that the checks have to go on, and when each part of it is read."""

import time
from collections import deque
from typing import NamedTuple

from fkat_core import Run, Stage, Step, StepTable
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.losses import Losses
from fkat_doctor._evidence.machine import Machine
from fkat_doctor._evidence.ranks import Ranks
from fkat_doctor._evidence.sampler import Sampler
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.spy import Spy
from fkat_doctor._evidence.statistics import mean, quantile
from fkat_doctor._evidence.steps import WARM_UP, Steps, TypicalSteps, with_input_from_samples
from fkat_doctor._evidence.time_use import Ledger, TimeUse
from fkat_doctor._evidence.trainer import TrainerSettings, settings_of
from fkat_doctor._evidence.user_code import UserCode
from fkat_doctor._evidence.workers import Workers

_RAREST_READING, _RAREST_TREND = 1.0, 5.0
_SHORTEST_TYPICAL_STEP = 0.004  # a shorter one has no room for a wait or a delay that any check would report
_VALIDATIONS_KEPT = 64
_ADVANCE = 1.0  # seconds of the budget
_YOUNG = 10.0  # seconds, for which steps are judged without waiting for their samples


class Validation(NamedTuple):
    step: int
    start: float
    end: float


class Evidence:
    """Made on the training thread."""

    new_steps: StepTable
    """The steps of all stages that have ended since the tick before."""

    def __init__(
        self, run: Run, spy: Spy, workers: Workers, device: Device, whole_run: Ledger, budget: float, min_pause: float
    ) -> None:
        self.run = run
        self.device = device
        self.workers = workers
        self.min_pause = min_pause
        self.budget = run.budget.account("doctor", share=budget, advance=_ADVANCE)
        self.time_use = TimeUse(whole_run)
        self.user_code = UserCode()
        self.machine = Machine(run)
        self.sampler = Sampler(run, self.budget, spy, workers, self.time_use, device, self.machine.cores)
        self.samples = self.sampler.samples
        self.contention = self.sampler.contention
        self.start_model()

    def start_model(self) -> None:
        """What is made here covers one model's training, as the next model's steps cannot be compared with it."""
        run = self.run
        self.began = time.monotonic()
        self.trial = run.trials.number
        self.losses = Losses(run)
        self.steps = Steps(run.step)
        self.new_long_steps: list[Step] = []
        """The training steps among `new_steps` that took `min_pause` or longer."""
        self.typical: TypicalSteps | None = None
        """None while the steps are too few or too short."""
        self.ranks = Ranks(run, self.workers, self.contention, self.device)
        self.device.steps = []
        self.trainer: TrainerSettings = settings_of(None)
        self.validations: deque[Validation] = deque(maxlen=_VALIDATIONS_KEPT)
        """The latest of those that came in the course of training."""
        self.epochs = 0
        self.usual_step = 0.0
        self.first_step = run.step
        self.time_use.start_model(run.step)
        self._model = self._current_model() if run.stage == "train" else None
        self._validating_since = 0.0
        self._feed = run.step_feed()
        self._feed.read(0)
        self._feed.time_outside_steps()
        self._knows_modules = False
        self._trend_due = self._sampled_until = 0.0
        self._warm_after = run.step + WARM_UP
        self._read_at = 0

    def model_has_changed(self) -> bool:
        return self._model != self._current_model() or self.trial != self.run.trials.number

    def stage_starts(self, stage: Stage) -> None:
        if stage == "train":
            self.device.look_for(self.run)
            self.user_code, self.trainer = UserCode(), settings_of(self.run.bridge.trainer)
        self._validating_since = time.monotonic()

    def stage_ends(self, stage: Stage) -> None:
        if stage == "validation" and self.run.step > self.first_step:
            self.validations.append(Validation(self.run.step, self._validating_since, time.monotonic()))

    def update(self, final: bool) -> bool:
        """At each tick. Returns whether `typical` was worked out anew, which costs too much to do every time."""
        self.new_steps, now = self._feed.table(), time.monotonic()
        self.new_long_steps = self.steps.add(self.new_steps, self.min_pause)
        self.time_use.add_recorded(self.new_steps.time_spent())
        self.time_use.add_recorded(self._feed.time_outside_steps())
        firsts = zip(self.new_steps.column("first_of_epoch"), self.new_steps.column("stage"), strict=True)
        self.epochs += sum(is_first and not stage for is_first, stage in firsts)
        self.time_use.whole_run.steps += self.new_steps.column("stage").count(0)
        seconds = self.steps.recent["seconds"]
        if seconds:
            self.usual_step = usual = quantile(seconds[-32:])
            self.sampler.overdue_after = 2 * usual + self.min_pause / 3
        if not (final or self._is_trend_due(now)):
            return False
        self._sampled_until = self.sampler.until
        self._trend_due = now + min((now - self.began) / 20, _RAREST_TREND)
        typical = self.steps.typical(self.samples) if mean(seconds) > _SHORTEST_TYPICAL_STEP else None
        self.typical = typical and with_input_from_samples(typical)
        return True

    def _is_trend_due(self, now: float) -> bool:
        is_time = len(self.new_steps) > 0 and now >= self._trend_due
        if self.sampler.is_approximate:
            return is_time
        return self.sampler.until > self._sampled_until or (is_time and now < self.began + _YOUNG)

    def between_steps(self, batch: object, loss: object) -> float:
        """On the training thread. Returns the time until the next."""
        now, activity = time.monotonic(), self.run.activity()
        if activity.stage != "train":
            return 0
        self.machine.read_switches(activity.step)
        if not self._knows_modules:
            self._knows_modules = True
            self.sampler.model_inputs.find_modules()
        if activity.profiled or activity.step <= max(self._warm_after, self._read_at):
            return 0
        if not self._read_at:
            self.device.look_for(self.run)
            self.device.say_if_unmeasured(self.run)
        self._read_at = activity.step
        return min((now - self.began) / 40, _RAREST_READING)

    def is_waiting(self, sample: Sample) -> bool:
        """For another rank, whose fault it then is."""
        return self.run.world_size > 1 and sample.waits_for_peers()

    def is_at_fault(self, sample: Sample) -> bool:
        """The job would have got on sooner without what this rank's host was doing."""
        return not (sample.is_hidden or self.is_waiting(sample))

    def _current_model(self) -> tuple[int, int]:
        return id(self.run.bridge.model), id(self.run.bridge.trainer)
