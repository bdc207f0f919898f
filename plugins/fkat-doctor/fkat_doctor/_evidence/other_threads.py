"""What the job's other threads take from training: how long they run, where, and how long training stands still."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fkat_core import Frame, user_frame
from fkat_doctor._evidence.contention import Contention, QueueClock, cpu_seconds
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.source_text import sleeps
from fkat_doctor._evidence.spy import Stack, Stretch
from fkat_doctor._evidence.stacks import call_site_of
from fkat_doctor._record.places import line_of
from fkat_doctor._record.spans import PLACES_KEPT

_ALL_CORES = 0.85  # a process that uses this share of its cores is taken to use them all
_WAITING_MODULES = re.compile(
    r"/(threading|queue|selectors|socket|ssl|subprocess|connection|futures/thread)\.py$",
)
_WAITS = ("peers", "collective", "workers", "in worker", "handover", "suspended", "prompt")
_NUMBERS = re.compile(r"[-_]\d+")


class _Clocks(NamedTuple):
    """The seconds for which a thread has had a core, and has waited for one."""

    cpu: float
    queued: float


class OtherThreads:
    """Adds up, over training, the time that the job's other Python threads take from the training thread.

    Threads whose names differ only in a number, as in a pool, count as one.
    """

    def __init__(self, contention: Contention, cores: int) -> None:
        self._contention = contention
        self._cores = cores
        self._totals = {
            "seconds": 0.0,
            "stalled": 0.0,
            "queued_behind_own": 0.0,
            "queued_behind_others": 0.0,
        }
        self._glances: Counter[bool] = Counter()  # by whether they had to wait for the GIL
        self._at_work: dict[str, float] = defaultdict(float)
        self._lines: dict[str, dict[Frame, float]] = defaultdict(lambda: defaultdict(float))
        self._clocks: dict[int, _Clocks] = {}

    def note_glance(self, waited_for_gil: bool) -> None:
        self._glances[waited_for_gil] += 1

    def add(
        self,
        samples: Sequence[Sample],
        trainer: int,
        stretches: Mapping[int, list[Stretch]],
    ) -> None:
        """Add the time since the last call to the totals.

        `samples` are those of the training thread, whose `ident` is `trainer`. `stretches` are all threads' by `ident`.
        """
        threads = _python_threads_except(trainer)
        spent = self._spent_since_last_asked([thread.native_id or 0 for thread in threads])
        if not samples:
            return
        cpu = sum(clocks.cpu for clocks in spent)
        queued = sum(clocks.queued for clocks in spent)
        self._add_training(samples, share_on_a_core=cpu / (cpu + queued) if queued else 1.0)
        if threads:
            self._totals.setdefault("first_step", max(samples[0].step, 1))
        for thread, clocks in zip(threads, spent, strict=True):
            name = _NUMBERS.sub("", thread.name)
            if name in self._at_work or len(self._at_work) < PLACES_KEPT:
                self._at_work[name] += clocks.cpu + clocks.queued
                self._add_lines(name, stretches.get(thread.ident or 0, []))

    def as_data(self) -> dict[str, Any]:
        contested = self._glances[True] / (self._glances.total() or 1)
        threads = [
            {"name": name, "seconds": seconds, "line": line_of(self._busiest_line(name))}
            for name, seconds in list(self._at_work.items())
        ]
        contested_seconds = contested * self._totals["seconds"]
        return self._totals | {"gil_contested": contested_seconds, "threads": threads}

    def _spent_since_last_asked(self, native_ids: list[int]) -> list[_Clocks]:
        earlier = self._clocks
        self._clocks = {native_id: _read_clocks(native_id) for native_id in native_ids}
        spent = []
        for native_id in native_ids:
            now = self._clocks[native_id]
            before = earlier.get(native_id, now)
            cpu = max(now.cpu - before.cpu, 0)
            queued = max(now.queued - before.queued, 0)
            spent.append(_Clocks(cpu, queued))
        return spent

    def _add_training(self, samples: Sequence[Sample], share_on_a_core: float) -> None:
        """Add how long training stood still or waited for a core, split by whether this job or others were the cause.

        A thread that holds the GIL may be waiting for a core. If other jobs have them, that is not its fault.
        `share_on_a_core` is the part of the other threads' time at work in which they had one.
        """
        seconds = sum(sample.cost.seconds for sample in samples)
        lost = self._contention.between(samples[0].time, samples[-1].time)
        if not lost.within:
            return
        at_no_cost = sum(sample.cost.seconds for sample in samples if _costs_nothing(sample))
        at_work = (lost.cpu + lost.queued) / lost.within * seconds
        self._totals["seconds"] += seconds
        stalled = max(seconds - at_work - at_no_cost, 0)
        queued = lost.queued / lost.within
        if lost.process_cpu > _ALL_CORES * self._cores * lost.within:
            self._totals["stalled"] += stalled
            self._totals["queued_behind_own"] += queued * (seconds - at_no_cost)
        else:
            self._totals["stalled"] += stalled * share_on_a_core
            stalled_by_others = stalled * (1 - share_on_a_core)
            self._totals["queued_behind_others"] += queued * seconds + stalled_by_others

    def _add_lines(self, name: str, stretches: list[Stretch]) -> None:
        lines = self._lines[name]
        for start, end, stack in stretches:
            line = user_frame(stack)
            if line and not _is_waiting(stack):
                lines[line] += end - start
        for cheap in sorted(lines, key=lines.__getitem__)[:-PLACES_KEPT]:
            del lines[cheap]

    def _busiest_line(self, name: str) -> Frame | None:
        lines = dict(self._lines[name])
        return max(lines, key=lines.__getitem__, default=None)


def _python_threads_except(ident: int) -> list[threading.Thread]:
    found = []
    for thread in threading.enumerate():
        if thread.ident != ident and thread.native_id and not thread.name.startswith("Dummy"):
            found.append(thread)
    return found


def _read_clocks(native_id: int) -> _Clocks:
    queue = QueueClock(native_id)
    try:
        return _Clocks(cpu_seconds(native_id), queue.read())
    finally:
        queue.close()


def _costs_nothing(sample: Sample) -> bool:
    """Whether other threads cost training nothing here: the device had work, or the wait was not for the GIL."""
    if sample.device not in (None, "idle"):
        return True
    return sample.site.doing in _WAITS or _is_waiting(sample.site.stack)


def _is_waiting(stack: Stack) -> bool:
    """Whether the thread blocks or sleeps. A library's source is not read, as Python would keep megabytes of it."""
    if not stack:
        return False
    innermost = stack[-1]
    if _WAITING_MODULES.search(innermost.file):
        return True
    is_the_users = call_site_of(stack).frame == innermost
    return is_the_users and sleeps(innermost)
