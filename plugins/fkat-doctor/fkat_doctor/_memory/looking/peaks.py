"""The most host memory that the process has within a step or between two, and the lines at which it rose."""

import resource
import sys
from collections import Counter, deque

import psutil

from fkat_core import PHASES, Activity, Frame, Run, stack_of, user_frame
from fkat_doctor._limits import FEWEST_OCCASIONS
from fkat_doctor._memory.facts import A_CHANGE, Allocation, Line, Peak
from fkat_doctor._memory.looking.host import private_bytes
from fkat_doctor._memory.looking.inventory import (
    BETWEEN_INVENTORIES,
    Inventory,
    keepers_among,
    take_inventory,
)
from fkat_doctor._memory.looking.own_code import OwnCode
from fkat_doctor._memory.looking.unused_graphs import UnusedGraphs

_STANDS_OUT = 1.25  # times the usual. From there on a peak is looked at and recorded
_STEPS_KEPT = 32
_TRAINERS = ("trainer/trainer.py", "transformers/trainer.py")


class Peaks:
    """Finds the highest peak of one model's training.

    A timer samples the memory, and the kernel's high-water mark has what came and went between two samples.
    """

    def __init__(self, run: Run, code: OwnCode) -> None:
        self.unused_graphs = UnusedGraphs(run)
        self._run = run
        self._code = code
        # This is noted now, as the trainer may be gone at the peak's end.
        self._is_hugging_face = hasattr(type(run.bridge.trainer), "evaluation_loop")
        self._process = psutil.Process()
        self._high_water = _high_water()
        self._activity: Activity | None = None
        self._size = 0
        self._usual = 0
        self._highest: Peak | None = None
        self._step = run.step
        self._step_peak = 0
        self._step_peaks: deque[int] = deque(maxlen=_STEPS_KEPT)
        self._rises_during: Counter[str] = Counter()
        self._rises_at: Counter[Frame] = Counter()
        self._inventories: list[tuple[Inventory, int]] = []  # each with the size of the process
        self._batches = 0
        self._size_at_inventory = 0

    def warm_up_is_over(self) -> None:
        if not self._usual:
            self._usual = self._measure()

    def between_batches(self) -> None:
        """Once memory stands out, take two inventories a few batches apart, to see which variables gather it.

        This runs on the training thread, in stages other than training.
        """
        if not self._batches:
            if not self._usual:
                return
            if self._size < _STANDS_OUT * max(self._usual, self._size_at_inventory):
                return
            self._inventories = []
        if self._batches in (0, BETWEEN_INVENTORIES):
            self._size_at_inventory = private_bytes(self._process)
            inventory = take_inventory(self._run, self._batches)
            self._inventories = [*self._inventories, (inventory, self._size_at_inventory)]
        self._batches += 1

    def sample(self) -> Peak | None:
        """Measure the memory, note where it rose, and return the highest peak so far."""
        if not self._usual:
            return None
        earlier_activity = self._activity
        activity = self._run.activity()
        self._activity = activity
        before = self._size
        size = self._measure()
        self._note_unused_graphs()
        has_come_and_gone = size > max(before, self._size) + A_CHANGE
        if has_come_and_gone and earlier_activity and earlier_activity.stage not in ("train", None):
            # The peak was in an evaluation's last batch, and not in the training that has followed it.
            activity = earlier_activity
        elif self._run.step != self._step:
            self._end_step()
        during = self._during(activity)
        stack = stack_of(activity.thread) if size > before + A_CHANGE else []
        is_compiling = any("/torch/_dynamo/convert_frame" in frame.file for frame in stack)
        if activity.profiled or is_compiling:
            return self._highest
        if _is_part_of_a_step(during):
            self._step_peak = max(self._step_peak, size)
        if stack:
            self._rises_during[during] += size - before
            line = _own_line(stack)
            if line and self._size > before:
                self._rises_at[line] += self._size - before
        highest_ratio = self._highest.size / self._highest.usual if self._highest else _STANDS_OUT
        if size / self._usual > highest_ratio and self._rises_during:
            self._highest = self._describe(size)
        return self._highest

    def _measure(self) -> int:
        """Sets the present size, and returns the largest since the last call."""
        memory = self._process.memory_info()
        mapped = getattr(memory, "shared", 0)
        self._size = memory.rss - mapped
        earlier_high_water = self._high_water
        self._high_water = _high_water()
        if self._high_water > earlier_high_water:
            return int(max(self._size, self._high_water - mapped))
        return int(max(self._size, 0))

    def _note_unused_graphs(self) -> None:
        """Update the peak's `has_unused_graphs`, which is known only once its batch has ended."""
        highest = self._highest
        if highest and highest.step == self._step:
            has_unused_graphs = highest.during in self.unused_graphs.stages
            self._highest = highest._replace(has_unused_graphs=has_unused_graphs)

    def _end_step(self) -> None:
        self._step_peaks.append(self._step_peak)
        if len(self._step_peaks) > FEWEST_OCCASIONS:
            highest_first = sorted(self._step_peaks, reverse=True)
            self._usual = max(self._usual, highest_first[FEWEST_OCCASIONS])
        highest = self._highest
        if highest and _is_part_of_a_step(highest.during):
            # It may have been the first of many such steps.
            self._highest = highest._replace(usual=self._usual)
        self._step = self._run.step
        self._step_peak = 0
        self._batches = 0
        self._rises_during.clear()
        self._rises_at.clear()

    def _during(self, activity: Activity) -> str:
        if activity.phase == "checkpoint":
            return "checkpoint"
        if activity.stage != "train":
            return activity.stage or "outside"
        return "epoch_start" if self._run.driver.between_epochs else activity.phase

    def _describe(self, size: int) -> Peak:
        during, _ = self._rises_during.most_common(1)[0]
        rises = [Allocation(Line.of(line), rise) for line, rise in self._rises_at.most_common(3)]
        peak = Peak(
            step=self._step,
            size=size,
            usual=self._usual,
            during=during,
            rises=rises,
            keepers=[],
            per_batch=0.0,
            gathering_setting=self._gathering_setting(),
            has_unused_graphs=during in self.unused_graphs.stages,
        )
        inventories = self._inventories
        if len(inventories) != 2 or during in PHASES:
            return peak
        (first, size_before), (last, size_after) = inventories
        per_batch = max(size_after - size_before, 0) / BETWEEN_INVENTORIES
        return peak._replace(keepers=keepers_among([first, last], self._code), per_batch=per_batch)

    def _gathering_setting(self) -> Line | None:
        if not self._is_hugging_face:
            return None
        line = self._code.first_match(r"\bcompute_metrics=", r"\.predict\(")
        return Line.of(line) if line else None


def _is_part_of_a_step(during: str) -> bool:
    return during in PHASES and during != "checkpoint"


def _own_line(stack: list[Frame]) -> Frame | None:
    """The user's line in the stack. None if it only calls a trainer, which says nothing about what to change."""
    line = user_frame(stack)
    if line is None:
        return None
    from_there = stack[stack.index(line) :]
    if any(frame.file.endswith(_TRAINERS) for frame in from_there):
        return None
    return line


def _high_water() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
