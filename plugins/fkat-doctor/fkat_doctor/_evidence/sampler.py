"""Samples the job's stacks: sparsely always, and densely while there is something to find.

py-spy does the sampling. A thread of ours directs it, and glances at the training thread for what py-spy cannot see.
"""

import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from fkat_core import Account, Activity, Mark, Run, stack_of
from fkat_core.toolkit import collections_put_off
from fkat_doctor._evidence.autograd_thread import with_autograds_lines
from fkat_doctor._evidence.contention import Contention
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.director import CAPTURE_RATE, FIRST_RATE, LONGEST_RECORDING, Director
from fkat_doctor._evidence.garbage_collection import FullCollections
from fkat_doctor._evidence.model_inputs import SYNCS_GRADIENTS, ModelInputs
from fkat_doctor._evidence.other_threads import OtherThreads
from fkat_doctor._evidence.rollouts import Rollouts
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.spy import Recording, Spy, Stretch
from fkat_doctor._evidence.stacks import CallSite, call_site_of
from fkat_doctor._evidence.suspensions import Suspensions
from fkat_doctor._evidence.timeline import Sighting, Timeline
from fkat_doctor._evidence.workers import Workers
from fkat_doctor._pace import QUICKEST, pause_at
from fkat_doctor._record.costs import Cost
from fkat_doctor._record.places import Doing
from fkat_torch.objects import attributes

_WATCHFUL_UNTIL = 4.0  # the age up to which glances may be dense without a reason
_PROMPT = 0.001  # a thread that finds the GIL free is awake by then
_LATE = 0.015  # a garbage collection that delays a glance by less is not noted
_HANDOVER = 5e-5  # what it costs the training thread to give up the GIL and get it back
_MOST_UNREAD = 32768

_APPROXIMATE = "exact lines, as py-spy cannot read this process ({}). The lines shown are approximate"


class Sampler:
    """Turns py-spy's recordings and our own glances into samples. Make it on the training thread."""

    def __init__(
        self,
        run: Run,
        budget: Account,
        spy: Spy,
        workers: Workers,
        device: Device,
        cores: int,
    ) -> None:
        self.suspensions = Suspensions()
        self.contention = Contention()
        self.other_threads = OtherThreads(self.contention, cores)
        self.model_inputs = ModelInputs()
        self.has_seen_no_sync = False
        """Noted as the job runs, since a script's model may be gone by the last check."""
        self.overdue_after = 0.1
        """The seconds after which a step is watched more closely."""
        self.on_recording: Callable[[], object] = lambda: None
        self._run = run
        self._budget = budget
        self._spy = spy
        self._workers = workers
        self._unread: deque[Sample] = deque(maxlen=_MOST_UNREAD)
        self._device = device
        self._timeline = Timeline(run)
        self._rollouts = Rollouts()
        self._collections = FullCollections()
        self._lock = threading.Lock()
        self._director = Director(spy, workers, budget)
        self._trains_in_train_mode = False
        self._began = time.monotonic()
        self._last_glance = self._began
        self._asleep_since = self._began
        self._stalled = 0.0  # the seconds of the last look in which no thread of the process ran
        self._contention_due = self._began
        self._random = random.Random(0)
        self._timer = run.every(math.inf, self._look)
        self._timer.trigger()

    @property
    def is_approximate(self) -> bool:
        """Whether py-spy cannot read the job. Our glances then fall only where the GIL is free, and see no workers."""
        return self._spy.refusal is not None

    def take_samples(self) -> list[Sample]:
        """The samples that have come since the last call. They arrive when one of py-spy's recordings ends."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def capture(self, topic: str) -> None:
        """Look closely for a moment, in the DataLoader's workers too."""
        if self._director.capture(topic):
            self._timer.trigger()

    def hurry(self) -> None:
        """Have the samples up to now arrive soon."""
        self._director.end_recording_soon()
        self._timer.trigger()

    def catch_up(self, is_last: bool = False) -> None:
        """Wait briefly for all samples up to now."""
        with self._lock:
            self._take(self._director.catch_up(is_last))
            self._stand_in_until(self._last_glance)

    def close(self) -> None:
        self._timer.cancel()
        self._spy.close()
        self.contention.close()
        self.suspensions.close()

    def stop(self) -> None:
        self._timer.cancel()
        self.contention.read(self.suspensions.seconds)
        self.catch_up(is_last=True)
        self.close()

    def _look(self) -> None:
        now = time.monotonic()
        cpu_before = time.process_time()
        activity = self._run.activity()
        glance = self._glance(now, activity)
        overdue = activity.seconds - self.overdue_after
        is_late = activity.stage == "train" and 0 < overdue < LONGEST_RECORDING
        asked_for_lock = time.monotonic()
        with self._lock:
            lock_wait = time.monotonic() - asked_for_lock
            due = self._asleep_since + self._timer.interval - self._stalled
            self._timeline.add_glance(glance, due)
            if is_late:
                self._director.watch_late_step(waits_for_input=activity.phase == "input")
            self._take(self._director.go_on())
            covered_until = max(self._timeline.until, self._began)
            spy_is_silent = now > covered_until + 3 * LONGEST_RECORDING
            if self.is_approximate or spy_is_silent:
                self._stand_in_until(now)
        if now >= self._contention_due:
            self._contention_due = now + QUICKEST / 2
            self.contention.read(self.suspensions.seconds)
        interval = self._choose_interval(activity, is_late, now - self._began)
        # The interval varies, so as not to fall in step with the loop.
        self._timer.interval = interval * self._random.uniform(0.7, 1.3)
        if interval < QUICKEST:
            self._budget.spend(time.monotonic() - now + _HANDOVER)
        # This is read last, as a garbage collection that falls on this thread is no suspension.
        self._asleep_since = time.monotonic()
        explained = lock_wait + time.process_time() - cpu_before
        self._stalled = max(self._asleep_since - now - explained, 0)

    def _glance(self, now: float, activity: Activity) -> Sighting:
        driver = self._run.driver
        device = self._device.state()  # first, as the training thread may soon take the GIL back
        mark = Mark(
            now,
            activity.stage,
            activity.phase,
            activity.step,
            self._run.step,
            activity.profiled,
            driver.between_epochs,
        )
        stack = tuple(stack_of(activity.thread))
        stack = call_site_of(stack).stack  # one copy for all glances at this place
        in_eval_mode = self._read_model(activity)
        seconds = now - self._last_glance
        self._last_glance = now
        held_up_by = self._what_held_us_up(now)
        return Sighting(now, seconds, stack, mark, device, in_eval_mode, held_up_by)

    def _what_held_us_up(self, now: float) -> Doing | None:
        late = now - self._asleep_since - self._timer.interval
        has_collected = self._collections.any_since_last_asked()
        if self.suspensions.note(late, self._stalled, self._run.step):
            return "suspended"
        self.other_threads.note_glance(waited_for_gil=self.suspensions.late > _PROMPT)
        return "gc" if has_collected and late > _LATE else None

    def _read_model(self, activity: Activity) -> bool:
        """Note any use of DDP's no_sync. Return whether the model is in eval mode although it trains in train mode."""
        flags = attributes(self._run.bridge.model)
        for wrapper in self.model_inputs.wrappers:
            if attributes(wrapper()).get(SYNCS_GRADIENTS) is False:
                self.has_seen_no_sync = True
        if activity.phase == "backward":
            self._trains_in_train_mode = flags.get("training") is True
        return self._trains_in_train_mode and flags.get("training") is False

    def _stand_in_until(self, moment: float) -> None:
        """Book our glances in place of the recordings that py-spy has not made."""
        self._book(self._timeline.glances_until(moment), {})
        if self._spy.refusal:
            self._run.budget.leave_out(_APPROXIMATE.format(self._spy.refusal), "doctor")

    def _take(self, recordings: list[Recording]) -> None:
        self._workers.take(recording for recording in recordings if recording.pid != os.getpid())
        for recording in recordings:
            if recording.pid == os.getpid():
                self._take_own(recording)

    @collections_put_off()
    def _take_own(self, recording: Recording) -> None:
        thread = self._run.activity().thread
        stretches = self._stretches_of_training(recording.threads, thread)
        sightings = []
        if stretches:
            sightings = self._timeline.sightings_in(stretches, recording.rate)
        self._book(sightings, recording.threads)
        self.on_recording()

    def _book(self, sightings: list[Sighting], threads: dict[int, list[Stretch]]) -> None:
        for sighting in sightings:
            site = call_site_of(sighting.stack)
            # The phase alone will not do, as a sample may be put in the next one.
            is_in_torch = not (site.direct or site.in_module)
            trains = is_in_torch and sighting.mark.phase in ("backward", "optimizer")
            self._rollouts.note(site.stack, site.rollout_lines, trains)
        samples: list[Sample] = []
        for sighting in sightings:
            samples += self._samples_of(sighting)
        self._unread += samples
        if samples:
            in_training = [sample for sample in samples if sample.mark.stage == "train"]
            self.other_threads.add(in_training, self._run.activity().thread, threads)

    def _samples_of(self, sighting: Sighting) -> Iterator[Sample]:
        """Yield one sample or, for a wait for workers, one for each worker that was making a batch at that moment."""
        site = self._site_of(sighting)
        time = sighting.time
        seconds = sighting.seconds
        workers = self._workers.at(time) if site.doing == "workers" else []
        busy = [worker for worker in workers if worker.is_busy]
        for worker in busy:
            cost = Cost(seconds / len(busy), seconds * worker.own_share / len(busy), 1 / len(busy))
            if worker.line:
                in_worker = CallSite(worker.line, "in worker", direct=True)
            else:
                in_worker = site._replace(doing="in worker")
            yield Sample(time, cost, in_worker, sighting.mark, sighting.device)
        if not busy:
            cost = Cost(seconds, seconds * self.contention.between(time, time).own_share, 1)
            if workers:
                site = site._replace(doing="handover")
            yield Sample(time, cost, site, sighting.mark, sighting.device)

    def _site_of(self, sighting: Sighting) -> CallSite:
        if sighting.held_up_by == "suspended":
            return CallSite(None, "suspended", direct=False)
        site = call_site_of(sighting.stack)
        if site.doing == "prompt":
            return site
        doing = self._doing(site, sighting)
        if doing in ("work", "framework", "backward", "peers", "collective", "workers"):
            doing = self._cause_of_delay(site._replace(doing=doing), sighting)
        loading = site.loading or self.model_inputs.are_made_at(site)
        return site._replace(doing=doing, loading=loading)

    def _cause_of_delay(self, site: CallSite, sighting: Sighting) -> Doing:
        """What the job was really waiting for at an ordinary line of a step."""
        if sighting.held_up_by == "gc":
            return "gc"
        may_be_peers = self._run.world_size > 1 and site.doing != "collective"
        if may_be_peers and (sighting.mark.phase == "wait" or site.awaits_work()):
            return "peers"
        if sighting.device and site.doing in ("work", "framework") and site.is_copying():
            return "copy"
        return site.doing

    def _doing(self, site: CallSite, sighting: Sighting) -> Doing:
        """Return what the job was doing: what the stack says, corrected by the stage, phase and the model's mode."""
        mark = sighting.mark
        is_collective = site.doing in ("peers", "collective")
        doing = "work" if is_collective and self._run.world_size == 1 else site.doing
        if mark.phase == "checkpoint" and doing not in ("peers", "collective", "worker start"):
            return "checkpoint"
        if mark.phase == "input" and doing == "checkpoint":
            doing = "work"  # a dataset that saves what it has made
        in_plain_validation = mark.stage == "validation" and self._run.bridge.trainer is None
        may_roll_out = mark.stage == "train" or in_plain_validation
        if may_roll_out and self._rollouts.include(site.stack):
            return "rollout" if doing in ("work", "framework") else doing
        if mark.stage is None or (mark.stage == "train" and not sighting.in_eval_mode):
            return doing
        if doing == "workers" and mark.between_epochs:
            return "worker start"
        if doing == "compile" and mark.stage != "train":
            # Within a step it would pass for a pause, and compiling for eval mode is routine.
            return doing
        return doing if doing in ("checkpoint", "worker start") else "evaluation"

    def _choose_interval(self, activity: Activity, is_late: bool, age: float) -> float:
        """Return the seconds until the next glance.

        Glances are as dense as py-spy's samples only where they stand in for it, or tell what a device does.
        """
        is_capturing = self._director.is_capturing
        if activity.stage == "train" and (self.is_approximate or self._device.is_in_use):
            if is_capturing:
                return 1 / CAPTURE_RATE
            if (age < _WATCHFUL_UNTIL or is_late) and self._budget.has_time:
                return 1 / FIRST_RATE
        return QUICKEST if is_late or is_capturing else pause_at(age)

    def _stretches_of_training(
        self,
        threads: dict[int, list[Stretch]],
        thread: int,
    ) -> list[Stretch]:
        stretches = threads.get(thread, [])
        return with_autograds_lines(stretches, threads) if self._device.is_in_use else stretches
