"""Samples the training thread's stack: sparsely always, and densely while there is something to find."""

import math
import threading
import time
from types import FrameType

from fkat_core import Account, Activity, Run, current_frames
from fkat_core.toolkit import own_threads
from fkat_doctor._evidence import worker_sampler
from fkat_doctor._evidence.contention import Contention
from fkat_doctor._evidence.device import Device, DeviceState
from fkat_doctor._evidence.garbage_collection import FullCollections
from fkat_doctor._evidence.rollouts import Rollouts, Snapshot
from fkat_doctor._evidence.samples import Sample, Samples
from fkat_doctor._evidence.stacks import ROUTINE, CallSite, StackReader
from fkat_doctor._evidence.suspensions import Suspensions
from fkat_doctor._evidence.switch_interval import switch_interval
from fkat_doctor._evidence.time_use import TimeUse
from fkat_doctor._evidence.workers import Workers
from fkat_torch.objects import attributes

_IDLEST, _SETTLED, _SPARSE, _WATCHFUL, _DENSE = 1.0, 0.12, 0.06, 0.012, 0.005
_SETTLES_AFTER, _STEADY_AFTER = 4.0, 30.0
_LATE = 0.03
_HANDOVER = 5e-5  # what it costs the training thread to give up the GIL and get it back
_CAPTURE_SECONDS = 1.5
_FIRST_REST = 5.0
_GOLDEN = (math.sqrt(5) - 1) / 2


class Sampler:
    def __init__(self, run: Run, budget: Account, workers: Workers, time_use: TimeUse, device: Device) -> None:
        self.samples = Samples()
        self.suspensions = Suspensions()
        self.has_seen_ddp = self.has_seen_no_sync = False
        """Noted as the job runs, since a script's model may be gone by the last check."""
        self._time_use = time_use
        self._rollouts = Rollouts()
        self.contention = Contention()
        self.overdue_after = 0.1
        """The seconds after which a step is watched more closely."""
        self.steady_interval = _SETTLED
        """The longest that still has a sample in every pause worth a finding."""
        self._run = run
        self._budget = budget
        self._workers = workers
        self._device = device
        self._reader = StackReader()
        self._collections = FullCollections()
        self._captures: dict[str, tuple[float, float]] = {}  # by topic: when it ends, and the rest after it
        self._baseline = 300 if run.world_size > 1 else 60  # samples still to be taken at a higher rate
        self._trains_in_train_mode = self._was_suspended = False
        self._before = self._asleep_since = self._contention_due = time.time()
        self._settled_at = self._before + _SETTLES_AFTER
        self._steady_at = self._before + _STEADY_AFTER
        self._jitter = 0.0
        self._caught: tuple[float, Activity, DeviceState | None, Snapshot] | None = None
        self._overdue_at = self._before + _SPARSE + _LATE
        self._timer = run.every(math.inf, self._tick)  # a tick needs the timer
        self._timer.trigger()
        run.watch_wakeups(self._catch_if_locked_out)

    def capture(self, topic: str) -> None:
        """Look closely for a moment. While a topic keeps coming up, the rests between its captures double."""
        now = time.time()
        end, rest = self._captures.get(topic, (-math.inf, _FIRST_REST / 2))
        if now > end + rest and self._budget.has_time:
            self._captures = self._captures | {topic: (now + _CAPTURE_SECONDS, min(2 * rest, 600.0))}
            self._timer.trigger()

    def close(self) -> None:
        self._timer.cancel()
        self.contention.close()
        self.suspensions.close()
        switch_interval.shorten(False)

    def _tick(self) -> None:
        now, activity = time.time(), self._run.activity()
        self._overdue_at = math.inf
        state, site = (
            self._device.state(),
            self._look(activity),
        )  # first, as the training thread may soon take the GIL back
        self._was_suspended = self.suspensions.note(now - self._asleep_since - self._timer.interval, self._run.step)
        if caught := self._caught:
            self._caught = None
            self._record(*caught[:3], self._reader.interpret(caught[3]))
        self._record(now, activity, state, site)
        self._before = now
        if now >= self._contention_due:
            self._contention_due = now + _SPARSE / 2
            self.contention.read(self.suspensions.seconds)
        interval = self._choose_interval(activity, now)
        self._jitter = (self._jitter + _GOLDEN) % 1  # so as not to fall in step with the loop
        self._timer.interval = interval * (0.7 + 0.6 * self._jitter)
        if activity.stage:
            self._overdue_at = now + self._timer.interval + _LATE
        if interval < _SPARSE:
            self._budget.spend(time.time() - now + _HANDOVER)
        self._asleep_since = time.time()  # a garbage collection that falls on this thread is no suspension

    def _catch_if_locked_out(self) -> None:
        """When a call that held the GIL returns, another of fkat's threads may be the only one to see its line."""
        if (now := time.time()) > self._overdue_at:
            self._overdue_at, activity = math.inf, self._run.activity()
            stack = self._reader.freeze(current_frames().get(activity.thread))
            self._caught = now, activity, self._device.state(), stack

    def _record(self, now: float, activity: Activity, state: DeviceState | None, site: CallSite) -> None:
        if now > self._before:
            site, precise = self._in_context(site, activity), switch_interval.is_short
            seconds, self._before = now - self._before, now
            is_late = seconds > self._timer.interval + _LATE / 2
            if self._collections.any_since_last_asked() and is_late and site.doing not in (*ROUTINE, "compile"):
                site = site._replace(doing="gc")
            if self._was_suspended:
                site, self._was_suspended = CallSite(None, "suspended", direct=False), False
            sample = Sample(now, seconds, site, activity.step, activity.phase, activity.profiled, precise, state)
            self._time_use.add(sample, activity.stage, self._run.step, self._run.driver.between_epochs)
            if activity.stage:
                self.samples.add(sample)

    def _choose_interval(self, activity: Activity, now: float) -> float:
        training = activity.stage == "train"
        topics = [topic for topic, (end, _) in self._captures.items() if now < end] if training else []
        late = activity.seconds - self.overdue_after if training else 0.0
        input_is_late = 0 < late < 60 and activity.phase == "input"
        self._workers.request_samples(worker_sampler.TIME if topics or input_is_late else None)
        switch_interval.shorten(bool(topics))
        if topics:
            return _DENSE
        if 0 < late < 1 and self._budget.has_time:  # a longer pause gets enough samples as it is
            return _WATCHFUL
        if self._baseline and training and not activity.profiled and activity.step > 1:
            self._baseline -= 1
            return _WATCHFUL
        if now < self._settled_at or late > 0:
            return _SPARSE
        interval = self.steady_interval if now > self._steady_at else self.overdue_after / 8  # four in a long step
        return min(max(interval, _SETTLED), _IDLEST)

    def _look(self, activity: Activity) -> CallSite:
        frames = current_frames()
        site = self._reader.read(frames.get(activity.thread))
        if site.doing == "backward" and self._device.is_in_use:
            return self._on_autograd_thread(frames) or site
        return site

    def _in_context(self, site: CallSite, activity: Activity) -> CallSite:
        if site.doing == "peers" and self._run.world_size == 1:
            site = site._replace(doing="work")
        flags = attributes(self._run.bridge.model)
        training = flags.get("training")
        self.has_seen_ddp |= "require_backward_grad_sync" in flags
        self.has_seen_no_sync |= flags.get("require_backward_grad_sync") is False
        if activity.phase == "backward":
            self._trains_in_train_mode = training is True
            if site.doing == "evaluation":
                self._reader.distrust_names()
        left_training = self._trains_in_train_mode and training is False
        if activity.phase == "checkpoint" and site.doing not in ("peers", "worker start"):
            return site._replace(doing="checkpoint")
        if activity.stage == "train" and self._rollouts.include(site.stack, site.rollout_lines, activity.phase):
            return site._replace(doing="rollout") if site.doing in ("work", "framework") else site
        is_evaluating = activity.stage not in ("train", None) or (left_training and activity.stage)
        if is_evaluating and site.doing == "workers" and self._run.driver.between_epochs:
            return site._replace(doing="worker start")
        if is_evaluating and site.doing == "compile" and activity.stage != "train":
            return site  # within a step it would pass for a pause, and compiling for eval mode is routine
        if is_evaluating and site.doing not in ("checkpoint", "worker start"):
            return site._replace(doing="evaluation")
        return site

    def _on_autograd_thread(self, frames: dict[int, FrameType]) -> CallSite | None:
        """A GPU's backward pass runs on a thread of torch's, which has a stack only while it is in Python code."""
        known = {
            thread.ident for thread in [*threading.enumerate(), *own_threads()] if not thread.name.startswith("Dummy")
        }
        sites = (self._reader.read(frame) for thread, frame in frames.items() if thread not in known)
        return next((site for site in sites if site.frame), None)
