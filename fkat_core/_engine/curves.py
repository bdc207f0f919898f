"""The loss, the learning rate and what the framework logs, as metrics that no script has to ask for."""

import itertools
import math
import operator
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from fkat_core._engine.progress import Progress
from fkat_core._engine.thinning import WHOLE, Point, Thinner
from fkat_core._events import Stage
from fkat_core._plugins.guard import Plugins
from fkat_core._store.record import Record
from fkat_core._store.writer import Writer
from fkat_core._system.last_losses import LastLosses, unwritten_losses
from fkat_core._system.numbers import Numbers
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library

_BACKLOG = 100_000  # values, should the background thread get no turn
_STEADY_RATE = 0.02  # seconds between readings of a learning rate that has long been the same
_ON_A_DEVICE = 0.2  # seconds between copies of what is logged, as each costs a launch


def write_last_losses(writer: Writer, descriptor: int, last_step: int) -> None:
    """Complete a dead process's curve from its `LastLosses`, up to the last step that it completed."""
    for step, points in itertools.groupby(unwritten_losses(descriptor), key=lambda point: point[0]):
        _, times, losses = zip(*points, strict=True)
        if step <= last_step:
            writer.metrics({"loss": float(f"{sum(losses):.7g}")}, step, time=round(times[-1], 3), auto=1)


class Curves:
    """The training thread reads the numbers, and the heartbeat's thins and writes them."""

    def __init__(self, progress: Progress, record: Record, plugins: Plugins, last: LastLosses, is_on: bool) -> None:
        self._progress = progress
        self._record = record
        self._plugins = plugins
        self._scalars = Numbers(self._arrived)
        self._last = last
        if not is_on:
            last.note_written(math.inf)
        self._values: deque[tuple[str, Point]] = deque(maxlen=_BACKLOG * is_on)
        self._optimizer: weakref.ref[Any] | None = None
        self._groups_of: Callable[[Any], Any] = operator.attrgetter("param_groups")
        self._rate: object = None
        self._last_rate: object = None
        self._same_rates = 0
        self.rate_due = 0.0
        self._last_finite: dict[str, float | None] = {"loss": None}  # of each training loss
        self._open_loss: list[Point] = []  # of a step that may have further batches
        self._collect_at = self._copy_at = 0.0
        self._thinners: dict[str, Thinner] = defaultdict(Thinner)
        self._lock = threading.Lock()

    def stage_started(self, stage: Stage) -> None:
        self._optimizer = None
        if stage == "train":
            self._last_finite = dict.fromkeys(self._last_finite)

    def note_rate(self, now: float) -> None:
        """As an update begins, and so before a scheduler has moved on."""
        try:
            if (optimizer := self._optimizer() if self._optimizer else None) is None:
                optimizer = self._progress.bridge.optimizers[0]  # type: ignore[union-attr]
                self._optimizer = weakref.ref(optimizer)
                self._groups_of = getattr(torch_library("models"), "param_groups", self._groups_of)
            self._rate = rate = self._groups_of(optimizer)[0]["lr"]
            self._same_rates = self._same_rates + 1 if rate is self._last_rate else 0
            self._last_rate, self.rate_due = rate, now + _STEADY_RATE * (self._same_rates > WHOLE)
        except Exception as error:  # there is no optimizer, or it is not torch's
            reraise_if_from_handler(error)

    def end_batch(self, step: int, loss: Any, ends_step: bool) -> None:
        """Of training."""
        rate, self._rate, now = self._rate, None, time.time()
        bridge = self._progress.bridge
        losses = bridge.step_losses(step, ends_step) if bridge and bridge.step_losses else None
        if losses is None:
            losses = [] if loss is None else [(step, "loss", loss)]
        for its_step, name, value in losses:
            self._last_finite.setdefault(name)
            number = value if type(value) is float else self._scalars.read(value, its_step, name)
            if number is not None:
                self._arrived(its_step, name, number)
        if type(rate) is float:
            self._values.append(("lr", (step, now, rate)))
        elif rate is not None:
            self._read(rate, step, "lr")
        if self._scalars.are_on_their_way and abs(now - self._collect_at) > _ON_A_DEVICE:
            self._collect_at = now
            self._scalars.collect()

    def add_logged(self, values: Mapping[str, Any], is_routine: bool) -> None:
        step, now = self._progress.training.step, time.monotonic()
        if may_copy := not is_routine or now > self._copy_at:
            self._copy_at = now + _ON_A_DEVICE
        for name, value in values.items():
            if name != "lr" and name not in self._last_finite and (may_copy or getattr(value, "is_cpu", True)):
                self._read(value, step, name)
        if not is_routine:
            self._scalars.collect()

    def collect(self) -> None:
        """On the training thread, as a stage or the run ends."""
        self._scalars.collect()

    def write(self, is_last: bool = False) -> None:
        with self._lock:
            series: dict[str, list[Point]] = defaultdict(list)
            for _ in range(len(self._values)):
                name, point = self._values.popleft()
                series[name].append(point)
            series["loss"] = self._add_up(series["loss"], is_last)
            kept = [(name, one) for name, points in series.items() for one in self._thinners[name].add(points)]
            if is_last:
                kept += [(name, one) for name, thinner in self._thinners.items() for one in thinner.flush()]
            lines: dict[int, tuple[float, dict[str, float]]] = {}
            for name, (step, at, value) in sorted(kept, key=lambda pair: pair[1][1]):
                lines.setdefault(step, (at, {}))[1][name] = float(f"{value:.7g}")
            for step, (at, values) in lines.items():
                self._record.add_automatic_metrics(values, step, at)
            if self._record.is_logged_by_hand("loss"):
                self._last.note_written(math.inf)
            elif written := [at for name, (_, at, _) in kept if name == "loss"]:
                self._last.note_written(max(written))

    def _add_up(self, batches: list[Point], is_last: bool) -> list[Point]:
        """Frameworks divide each accumulated batch's loss by their number. Returns the steps that are complete."""
        steps, self._open_loss = self._open_loss, []
        for batch in batches:
            if steps and steps[-1][0] == batch[0]:
                steps[-1] = *batch[:2], steps[-1][2] + batch[2]
            else:
                steps.append(batch)
        is_whole = bool(steps) and steps[-1][0] <= self._progress.training.step
        if steps and not is_last and (not is_whole or self._scalars.are_on_their_way or self._values):
            self._open_loss = [steps.pop()]
        return steps

    def _read(self, value: Any, step: int, name: str) -> None:
        if (number := self._scalars.read(value, step, name)) is not None:
            self._arrived(step, name, number)

    def _arrived(self, step: int, name: str, value: float) -> None:
        now = time.time()
        self._values.append((name, (step, now, value)))
        if name == "loss":
            self._last.put(next(self._last.places), step, now, value)
        if name not in self._last_finite:
            return
        if math.isfinite(value):
            self._last_finite[name] = value
        else:
            self._plugins.call("on_non_finite_loss", step=step, loss=value, last_finite=self._last_finite[name])
