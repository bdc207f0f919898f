"""This rank's recent steps, as timed on its device or, without one, on its host."""

import time
from collections import deque
from typing import Any

from fkat_core import Run
from fkat_dpsync._verdict import Figures, Times, figures_of

_RECENT_STEPS = 100
_READING_DELAY = 0.3  # seconds within which a step's times arrive, once the device has finished it


class Steps:
    """The latest steps of one training stage, from the device's clock if there is a device and else from the host's."""

    def __init__(self, run: Run, warmup: int) -> None:
        self.device: Any = None
        """The accelerator, once one is found. The host's times are then ignored."""
        self.first = run.step + warmup + 1
        """The first step after warm-up."""
        self._feed = run.step_feed()
        self._feed.read(0)
        self._on_host: deque[Times] = deque(maxlen=_RECENT_STEPS)
        self._on_device: deque[tuple[int, Times, Times]] = deque(maxlen=_RECENT_STEPS)

    def add_from_device(self, number: int, phases: Times, idle: Times) -> None:
        if number >= self.first:
            self._on_device.append((number, phases, idle))

    def await_device(self, last: int) -> None:
        """Wait briefly for the device's times up to step `last`, if so few steps are in that the last ones matter."""
        deadline = time.monotonic() + _READING_DELAY
        timed = self._on_device
        while len(timed) < _RECENT_STEPS and time.monotonic() < deadline:
            latest = timed[-1][0] if timed else 0
            if latest >= last:
                return
            time.sleep(0.01)

    def figures(self) -> Figures | None:
        if self.device is not None or self._on_device:
            timed = list(self._on_device)
            phase_times = [phases for _, phases, _ in timed]
            idle_times = [idle for _, _, idle in timed]
            return figures_of(phase_times, idle_times)
        for step in self._feed.read(2 * _RECENT_STEPS):
            if step.stage == "train" and step.number >= self.first and not step.profiled:
                self._on_host.append(step.phases)
        return figures_of(list(self._on_host))
