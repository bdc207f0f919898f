"""Times a sample of steps on the device, where the host's clock shows only how long it took to queue their work."""

from collections import defaultdict, deque
from itertools import pairwise
from threading import get_ident
from time import monotonic
from typing import Any, NamedTuple

from fkat_core import Phase, Run
from fkat_device._accelerator import Accelerator
from fkat_torch.device import has_passed, seconds_between

WARM_UP = 3
_EAGER_SAMPLES = 100
_REST = 0.5  # seconds between later samples, as FSDP changes phase hundreds of times in a step
_MOST_UNREAD = 32
_MOST_MARKS = 20_000


class _Mark(NamedTuple):
    """A change of phase: its `time` on the host, and the `event` that gives its time on the device."""

    phase: Phase | None
    """The phase that begins here. None outside training."""
    time: float
    event: Any


class TimedStep(NamedTuple):
    """The seconds that each phase of one step took on the device, and on the host."""

    number: int
    on_device: dict[Phase, float]
    on_host: dict[Phase, float]
    lead: float
    """The device began the step at least this long after the host."""


class Clock:
    """Times steps on the device.

    The job's threads record an event at each change of phase. A thread of ours reads those that have passed.
    """

    def __init__(self, run: Run, accelerator: Accelerator) -> None:
        self._run = run
        self._accelerator = accelerator
        self._marks: list[_Mark] = []
        self._unread: deque[tuple[int, list[_Mark]]] = deque()
        # When the device was last seen not to have finished the oldest unread step.
        self._unfinished_at = 0.0
        self._stream_of_backward: Any = None
        self._step: int | None = None
        self.start_training()

    @property
    def is_timing(self) -> bool:
        return bool(self._marks)

    def start_training(self) -> None:
        self.warm_after = self._run.step + WARM_UP
        self._samples = 0
        self._due = 0.0
        self._marks = []
        self._accelerator.phase_began = None

    def phase_begins(self, phase: Phase) -> None:
        if monotonic() < self._due:
            return
        step = self._run.step
        is_boundary = self._step not in (None, step)
        self._step = step
        if not (is_boundary or self._marks):
            return
        now = self._run.activity()
        may_record = not now.profiled and len(self._marks) <= _MOST_MARKS
        event = self._accelerator.record() if may_record else None
        if not event:
            self._marks = []
            self._accelerator.phase_began = None
            return
        mark = _Mark(phase if now.stage == "train" else None, monotonic(), event)
        if self._marks:
            self._marks.append(mark)
        if phase == "backward" and get_ident() == now.thread and self._stream_of_backward is None:
            self._stream_of_backward = self._accelerator.current_stream()
        if is_boundary:
            self._next_step(step, mark)
        self._accelerator.phase_began = event if self._marks and mark.phase else None

    def read(self) -> list[TimedStep]:
        return self._accelerator.ask(self._read) or []

    def _next_step(self, step: int, mark: _Mark) -> None:
        """Queue the step that has ended for reading, and begin timing the next unless a pause is due."""
        accelerator = self._accelerator
        marks = self._marks
        self._marks = []
        stream = self._stream_of_backward or accelerator.current_stream()
        self._stream_of_backward = None
        if marks and stream != accelerator.stream:  # as after the warm-up for a graph
            accelerator.stream = stream
            return
        if marks:
            self._unread.append((step, marks))
            self._samples += 1
            if self._samples >= _EAGER_SAMPLES or len(self._unread) >= _MOST_UNREAD:
                self._due = monotonic() + _REST
                self._step = None
                return
        if step >= self.warm_after and len(self._unread) < _MOST_UNREAD:
            self._marks = [mark]

    def _read(self) -> list[TimedStep]:
        timed = []
        while self._unread:
            number, marks = self._unread[0]
            now = monotonic()
            if not has_passed(marks[-1].event):
                self._unfinished_at = now
                break
            timed.append(_timed(number, marks, self._unfinished_at))
            self._unread.popleft()
        return timed


def _timed(number: int, marks: list[_Mark], unfinished_at: float) -> TimedStep:
    on_device: dict[Phase, float] = defaultdict(float)
    on_host: dict[Phase, float] = defaultdict(float)
    began = marks[0].time  # the earliest time at which the device can have begun the step
    elapsed = 0.0
    for start, end in pairwise(marks):
        seconds = seconds_between(start.event, end.event)
        elapsed += seconds
        began = max(began, end.time - elapsed)  # no event passes before it is recorded
        if start.phase:
            on_device[start.phase] += seconds
            on_host[start.phase] += end.time - start.time
    began = max(began, unfinished_at - elapsed)
    return TimedStep(number, dict(on_device), dict(on_host), lead=began - marks[0].time)
