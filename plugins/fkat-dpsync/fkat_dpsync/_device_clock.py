"""Times phases on a CUDA stream, where the host's clock shows only how long it took to queue the work."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fkat_core import Phase, Run

_EAGER_SAMPLES = 30
_REST = 0.5  # seconds between later samples, as FSDP2 changes phase hundreds of times in a step


class DeviceClock:
    """Records an event at each change of phase in one step, and reads them once the device has passed them."""

    def __init__(self, run: Run, stream: Any, first_step: int, keep: Callable[[dict[Phase, float]], object]) -> None:
        self._run = run
        self._stream = stream
        self._first_step = first_step
        self._keep = keep
        self._step = run.step
        self._open: list[tuple[Phase, Any]] = []
        self._unread: list[list[tuple[Phase, Any]]] = []
        self._samples = 0
        self._rest_until = 0.0

    def phase_began(self, phase: Phase) -> None:
        is_boundary, self._step = self._step != self._run.step, self._run.step
        if not (is_boundary or self._open):
            return
        now = self._run.activity()
        if now.stage != "train" or now.profiled or torch.cuda.is_current_stream_capturing():
            self._open = []
            return
        if self._open:
            self._record(phase)
        if is_boundary:
            if self._open:
                self._unread.append(self._open)
                self._open = []
            self.read()
            if self._step + 1 >= self._first_step and time.monotonic() >= self._rest_until and len(self._unread) < 8:
                self._samples += 1
                self._rest_until = time.monotonic() + _REST * (self._samples > _EAGER_SAMPLES)
                self._record(phase)

    def read(self) -> None:
        """On the training thread: a query from another would break a CUDA graph's capture."""
        while self._unread and self._unread[0][-1][1].query():
            spent: dict[Phase, float] = defaultdict(float)
            for (phase, start), (_, end) in itertools.pairwise(self._unread.pop(0)):
                spent[phase] += start.elapsed_time(end) / 1000
            self._keep(spent)

    def _record(self, phase: Phase) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._open.append((phase, event))
