"""Takes the values that the training thread has read, and writes them as thinned curves."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from fkat_core._builtin.numbers import Numbers
from fkat_core._builtin.thinning import Point, Thinner

if TYPE_CHECKING:
    from fkat_core import Run

_BACKLOG = 100_000  # the most values that wait, in case the timer's thread gets no turn

Series = dict[str, list[Point]]


class CurveWriter:
    """Thins and records the curves. The training thread only adds to `waiting`, and a timer calls `write`."""

    def __init__(self, run: Run, numbers: Numbers) -> None:
        self.waiting: deque[tuple[str, Point]] = deque(maxlen=_BACKLOG)
        self._run = run
        self._numbers = numbers
        self._unfinished_loss: list[Point] = []  # of a step that may have further batches
        self._thinners: dict[str, Thinner] = defaultdict(Thinner)
        self._lock = threading.Lock()

    def write(self, is_last: bool = False) -> None:
        with self._lock:
            series = self._take_waiting()
            series["loss"] = self._losses_of_whole_steps(series["loss"], is_last)

            kept: Series = defaultdict(list)
            for name, points in series.items():
                kept[name] += self._thinners[name].add(points)
            if is_last:
                for name, thinner in self._thinners.items():
                    kept[name] += thinner.flush()
            self._write_by_step(kept)

    def _take_waiting(self) -> Series:
        series: Series = defaultdict(list)
        for _ in range(len(self.waiting)):
            name, point = self.waiting.popleft()
            series[name].append(point)
        return series

    def _losses_of_whole_steps(self, batches: list[Point], is_last: bool) -> list[Point]:
        """Return one loss for each step: the sum over its batches, as frameworks have already divided by their number.

        The newest step is held back while it may get more batches, unless `is_last` says that the run is ending.
        """
        steps = self._unfinished_loss
        self._unfinished_loss = []
        for batch in batches:
            if steps and steps[-1].step == batch.step:
                steps[-1] = batch._replace(value=steps[-1].value + batch.value)
            else:
                steps.append(batch)

        if steps and not is_last and self._may_get_more(steps[-1].step):
            self._unfinished_loss = [steps.pop()]
        return steps

    def _may_get_more(self, step: int) -> bool:
        return step > self._run.step or self._numbers.are_on_their_way or bool(self.waiting)

    def _write_by_step(self, series: Series) -> None:
        """Regroup the curves' points into one record for each step."""
        named = [(name, point) for name, points in series.items() for point in points]
        named.sort(key=lambda pair: pair[1].time)

        values: dict[int, dict[str, float]] = defaultdict(dict)
        times: dict[int, float] = {}
        for name, point in named:
            values[point.step][name] = float(f"{point.value:.7g}")
            # A record has its loss's time, by which the run drops the copy that `hold_loss` keeps for a crash.
            if name == "loss" or point.step not in times:
                times[point.step] = point.time

        for step in values:
            self._run.offer_metrics(values[step], step, times[step])
