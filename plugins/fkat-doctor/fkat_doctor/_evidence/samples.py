"""Stack samples, kept in bounded memory."""

from bisect import bisect_right
from collections import deque
from operator import attrgetter
from typing import NamedTuple

from fkat_core import Phase
from fkat_doctor._evidence.device import DeviceState
from fkat_doctor._evidence.stacks import CallSite

_KEPT = 2048
_TIME = attrgetter("time")


class Sample(NamedTuple):
    time: float
    seconds: float
    """The time that it stands for."""
    site: CallSite
    step: int = 0
    phase: Phase = "input"
    profiled: bool = False
    device: DeviceState | None = None
    """What the accelerator was doing, if the job has one."""

    @property
    def is_hidden(self) -> bool:
        """The device had work meanwhile, or may have had, so this moment cost the job nothing."""
        return self.device not in (None, "idle")

    def waits_for_peers(self, in_backward: bool = True) -> bool:
        """In a job of several ranks. `in_backward` gives the autograd engine the benefit of the doubt."""
        doing = self.site.doing
        if self.phase == "wait" or doing == "peers" or (doing == "backward" and in_backward):
            return True
        return doing in ("work", "framework") and self.site.awaits_work


class Samples:
    """All of the newest, and an evenly thinned choice of the rest.

    One thread adds. Readers work on copies and take no lock, as the training thread is one of them.
    """

    def __init__(self) -> None:
        self._recent: deque[Sample] = deque(maxlen=_KEPT)
        self._older: tuple[list[Sample], int] = [], 1
        self._passed = 0

    def add(self, sample: Sample) -> None:
        if len(self._recent) == _KEPT:
            older, stride = self._older
            self._passed += 1
            if self._passed % stride == 0:
                older.append(self._recent[0])
            if len(older) > _KEPT:
                self._older = older[::2], stride * 2
        self._recent.append(sample)

    def between(self, start: float, end: float) -> list[Sample]:
        recent, (older, stride) = list(self._recent), self._older
        found = recent[bisect_right(recent, start, key=_TIME) : bisect_right(recent, end, key=_TIME)]
        if not recent or recent[0].time <= start:
            return found
        older = [sample for sample in older if start < sample.time <= end and sample.time < recent[0].time]
        return [sample._replace(seconds=sample.seconds * stride) for sample in older] + found
