"""The loss, the learning rate and what the framework logs, as metrics that no script has to ask for."""

import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from fkat_core._engine.progress import Progress
from fkat_core._engine.thinning import Point, Thinner
from fkat_core._plugins.guard import Plugins
from fkat_core._store.record import Record
from fkat_core._system.scalars import Scalars
from fkat_core._system.signals import reraise_if_from_handler

_BACKLOG = 100_000  # values, should the background thread get no turn
_ON_A_DEVICE = 0.2  # seconds between copies of what is logged, as each costs a launch


class Curves:
    """The training thread reads the numbers, and the heartbeat's thins and writes them."""

    def __init__(self, progress: Progress, record: Record, plugins: Plugins, is_on: bool) -> None:
        self._progress = progress
        self._record = record
        self._plugins = plugins
        self._scalars = Scalars()
        self._values: deque[tuple[int, str, float, float]] = deque(maxlen=_BACKLOG * is_on)
        self._optimizer: weakref.ref[Any] | None = None
        self._rate: object = None
        self._loss: Point | None = None  # of a step that may have further batches
        self._collect_at = self._copy_at = 0.0
        self._thinners: dict[str, Thinner] = defaultdict(Thinner)
        self._lock = threading.Lock()

    def forget_optimizer(self) -> None:
        self._optimizer = None

    def note_rate(self) -> None:
        """As an update begins, and so before a scheduler has moved on."""
        try:
            if (optimizer := self._optimizer() if self._optimizer else None) is None:
                optimizer = self._progress.bridge.optimizers[0]  # type: ignore[union-attr]
                self._optimizer = weakref.ref(optimizer)
            self._rate = optimizer.param_groups[0]["lr"]
        except Exception as error:  # there is no optimizer, or it is not torch's
            reraise_if_from_handler(error)

    def end_batch(self, step: int, loss: Any) -> None:
        """Of training."""
        if loss is not None:
            self._scalars.read(loss, self._add_loss, step, "loss")
        if (rate := self._rate) is not None:
            self._rate = None
            self._scalars.read(rate, self._add, step, "lr")
        if self._scalars.are_on_their_way and (now := time.monotonic()) > self._collect_at:
            self._collect_at = now + _ON_A_DEVICE
            self._scalars.collect()

    def add_logged(self, values: Mapping[str, Any], is_routine: bool) -> None:
        step, now = self._progress.training.step, time.monotonic()
        if may_copy := not is_routine or now > self._copy_at:
            self._copy_at = now + _ON_A_DEVICE
        for name, value in values.items():
            if name not in ("loss", "lr") and (may_copy or getattr(value, "is_cpu", True)):
                self._scalars.read(value, self._add, step, name)
        if not is_routine:
            self._scalars.collect()

    def collect(self) -> None:
        """On the training thread, as a stage or the run ends."""
        self._scalars.collect()

    def write(self, is_last: bool = False) -> None:
        with self._lock:
            kept: list[tuple[str, Point]] = []
            for _ in range(len(self._values)):
                step, name, at, value = self._values.popleft()
                point: Point | None = Point(step, at, value)
                if name == "loss":
                    point = self._add_up(Point(step, at, value))
                kept += [(name, one) for one in self._thinners[name].add(point)] if point else []
            is_whole = not self._scalars.are_on_their_way and not self._values
            if (loss := self._loss) and (is_last or (is_whole and loss.step <= self._progress.training.step)):
                self._loss = None
                kept += [("loss", one) for one in self._thinners["loss"].add(loss)]
            if is_last:
                kept += [(name, one) for name, thinner in self._thinners.items() for one in thinner.flush()]
            lines: dict[int, tuple[float, dict[str, float]]] = {}
            for name, one in sorted(kept, key=lambda pair: pair[1].time):
                lines.setdefault(one.step, (one.time, {}))[1][name] = float(f"{one.value:.7g}")
            for step, (at, values) in lines.items():
                self._record.add_automatic_metrics(values, step, at)

    def _add_up(self, batch: Point) -> Point | None:
        """Frameworks divide each accumulated batch's loss by their number. Returns the step that this one follows."""
        before, self._loss = self._loss, batch
        if before and before.step == batch.step:
            self._loss = batch._replace(value=before.value + batch.value)
            return None
        return before

    def _add(self, step: int, name: str, value: float) -> None:
        self._values.append((step, name, time.time(), value))

    def _add_loss(self, step: int, name: str, value: float) -> None:
        self._values.append((step, name, time.time(), value))
        if self._plugins.on_loss:
            self._plugins.on_loss(step, value)
