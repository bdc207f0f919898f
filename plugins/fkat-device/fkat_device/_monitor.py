"""Samples the device's state on a timer, collects the timed steps, and leaves the figures in the run folder."""

import contextlib
import json
import math
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from time import monotonic

from fkat_core import Run
from fkat_core.toolkit import write_atomically
from fkat_device._accelerator import Accelerator
from fkat_device._clock import Clock
from fkat_device._summary import FILE
from fkat_device._totals import Look, Totals

_QUICKEST = 0.008  # mean seconds between looks, for the first _QUICK_LOOKS
_SLOWEST = 0.1
_QUICK_LOOKS = 1500
_FIRST_REPORT = 1.0
_MOST_HELD = 10_000
_GOLDEN = (math.sqrt(5) - 1) / 2


class Monitor:
    """Looks at the device at irregular moments, collects the steps that the clock has timed, and reports both."""

    def __init__(self, run: Run, accelerator: Accelerator, interval: float) -> None:
        self.accelerator = accelerator
        self.clock = Clock(run, accelerator)
        self._run = run
        self._interval = interval
        self._whole = Totals()
        self._lately = Totals()
        # A look counts only once its step has ended, as training may be over.
        self._held: deque[Look] = deque(maxlen=_MOST_HELD)
        self._step = run.step
        self._looks = 0
        self._jitter = 0.0
        self._began = monotonic()
        self._looked = self._began
        self._report_due = self._began + _FIRST_REPORT
        # `_poll` uses `self._timer`, so the timer must not fire before it has been stored.
        self._timer = run.every(math.inf, self._poll)
        self._timer.trigger()
        run.watch_phases(self.clock.phase_begins)

    def start_training(self) -> None:
        self.clock.start_training()
        self._held = deque(maxlen=_MOST_HELD)

    def close(self) -> None:
        try:
            self._timer.cancel()
            backlog = takewhile(lambda look: not look.is_idle, self._held)  # of the last steps
            self._count(list(backlog))
            self._read_clock()
            self._report()
        finally:
            self.accelerator.close()

    def _poll(self) -> None:
        self._look()
        self._read_clock()
        now = monotonic()
        if now >= self._report_due and self._report():
            self._report_due = now + min(now - self._began, self._interval)
        is_quick = self._looks < _QUICK_LOOKS and self._run.stage
        self._jitter = (self._jitter + _GOLDEN) % 1  # so as not to fall in step with the loop
        mean_interval = _QUICKEST if is_quick else _SLOWEST
        self._timer.interval = mean_interval * (0.5 + self._jitter)

    def _look(self) -> None:
        activity = self._run.activity()
        step = self._run.step
        now = monotonic()
        seconds = now - self._looked
        self._looked = now
        is_jobs_own_work = not activity.profiled and activity.phase != "fkat"
        is_wanted = is_jobs_own_work and step >= self.clock.warm_after
        state = self.accelerator.state() if is_wanted else None
        if step != self._step:
            held = self._held
            self._held = deque(maxlen=_MOST_HELD)
            self._step = step
            self._count(held)
        if state:
            self._looks += 1
            is_timed = self.clock.is_timing and activity.stage == "train"
            self._held.append(Look(activity.phase, seconds, state == "idle", is_timed))

    def _count(self, looks: Iterable[Look]) -> None:
        for look in looks:
            self._whole.add_look(look)
            self._lately.add_look(look)

    def _read_clock(self) -> None:
        for step in self.clock.read():
            self._whole.add_step(step)
            self._lately.add_step(step)
            idle = self._whole.idle_in(step.on_device, step.on_host)
            self._run.hook.on_device_step(step=step.number, phases=step.on_device, idle=idle)

    def _report(self) -> bool:
        """Log the latest figures, and save those of the whole run. Returns whether there were any to log."""
        lately = self._lately.figures()
        if lately:
            self._lately = Totals()
            metrics = {
                "device/busy_share": lately["busy_share"],
                "device/lead_s": lately["lead_seconds"],
            }
            for phase, seconds in lately["phases"].items():
                metrics[f"device/{phase}_s"] = seconds
            self._run.log_metrics(metrics, self._run.step)
        whole = self._whole.figures()
        if whole:
            with contextlib.suppress(OSError):  # the core says so if the disk is full
                content = json.dumps({"name": self.accelerator.name, **whole})
                write_atomically(self._run.process_folder / FILE, content.encode())
        return lately is not None
