"""Records the loss, the learning rate and what the framework logs, though no script asks for that."""

from __future__ import annotations

import math
import operator
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fkat_core._builtin.curve_writer import CurveWriter
from fkat_core._builtin.numbers import Numbers
from fkat_core._builtin.thinning import Point
from fkat_core._events import Stage
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.torch_library import torch_library
from fkat_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from fkat_core import Run

_WRITE_INTERVAL = 0.5
_DEVICE_INTERVAL = 0.2  # seconds between exchanges with a device, as each costs a launch


class Curves:
    """Reads the curves' values on the training thread, and calls `on_non_finite_loss` even if `records` is false.

    Its hooks come first, so that other plugins have heard of a NaN or infinite loss when they get its batch.
    """

    def __init__(self, records: bool) -> None:
        self._records = records
        self._numbers = Numbers(self._arrived)
        self._rate = _LearningRate()
        self._last_finite: dict[str, float | None] = {"loss": None}  # the last finite value of each training loss
        self._next_collection = 0.0
        self._next_copy = 0.0

    @hookimpl(tryfirst=True)
    def on_start(self, run: Run) -> None:
        self._run = run
        self._writer = CurveWriter(run, self._numbers)
        run.every(_WRITE_INTERVAL, self._writer.write, own_thread=False)

    @hookimpl(tryfirst=True)
    def on_stage_start(self, stage: Stage) -> None:
        self._rate.forget_optimizer()
        if stage == "train":
            self._last_finite = dict.fromkeys(self._last_finite)

    @hookimpl
    def on_update(self, run: Run) -> None:
        self._rate.note(run)

    @hookimpl(tryfirst=True)
    def on_batch(self, run: Run, loss: Any, ends_step: bool) -> None:
        if run.stage not in ("train", None):
            return
        step = run.step + 1
        for its_step, name, value in _losses_known_after(run, step, loss, ends_step):
            self._last_finite.setdefault(name)
            self._read(value, its_step, name)

        rate = self._rate.take()
        if rate is not None:
            self._read(rate, step, "lr")

        if self._numbers.are_on_their_way and time.monotonic() > self._next_collection:
            self._next_collection = time.monotonic() + _DEVICE_INTERVAL
            self._numbers.collect()

    @hookimpl
    def on_framework_log(self, run: Run, values: Mapping[str, Any], is_routine: bool) -> None:
        now = time.monotonic()
        may_copy_from_device = not is_routine or now > self._next_copy
        if may_copy_from_device:
            self._next_copy = now + _DEVICE_INTERVAL

        for name, value in values.items():
            is_known_already = name == "lr" or name in self._last_finite
            if not is_known_already and (may_copy_from_device or getattr(value, "is_cpu", True)):
                self._read(value, run.step, name)
        if not is_routine:
            self._numbers.collect()

    @hookimpl(tryfirst=True)
    def on_stage_end(self) -> None:
        self._numbers.collect()

    @hookimpl(tryfirst=True)
    def on_crash(self) -> None:
        self._collect_if_on_the_training_thread()

    @hookimpl(tryfirst=True)
    def on_finish(self) -> None:
        self._collect_if_on_the_training_thread()
        self._writer.write(is_last=True)

    def _collect_if_on_the_training_thread(self) -> None:
        if threading.get_ident() == self._run.activity().thread:
            self._numbers.collect()

    def _read(self, value: Any, step: int, name: str) -> None:
        number = self._numbers.read(value, step, name)
        if number is not None:
            self._arrived(step, name, number)

    def _arrived(self, step: int, name: str, value: float) -> None:
        run = self._run
        if self._records:
            now = time.time()
            self._writer.waiting.append((name, Point(step, now, value)))
            if name == "loss":
                run.hold_loss(value, step, now)

        if name not in self._last_finite:
            return
        if math.isfinite(value):
            self._last_finite[name] = value
        else:
            last_finite = self._last_finite[name]
            run.hook.on_non_finite_loss(run=run, step=step, loss=value, last_finite=last_finite)


def _losses_known_after(run: Run, step: int, loss: Any, ends_step: bool) -> Sequence[tuple[int, str, Any]]:
    """The step, name and value of each loss that this batch has completed."""
    step_losses = run.bridge.step_losses
    losses = step_losses(step, ends_step) if step_losses else None
    if losses is not None:
        return losses
    return [] if loss is None else [(step, "loss", loss)]


class _LearningRate:
    """Notes the first optimizer's learning rate as an update begins, before a scheduler can change it."""

    def __init__(self) -> None:
        self._optimizer: weakref.ref[Any] | None = None
        self._groups_of: Callable[[Any], Any] = operator.attrgetter("param_groups")
        self._rate: object = None

    def forget_optimizer(self) -> None:
        self._optimizer = None

    def note(self, run: Run) -> None:
        try:
            optimizer = self._optimizer() if self._optimizer else None
            if optimizer is None:
                optimizer = run.bridge.optimizers[0]
                self._optimizer = weakref.ref(optimizer)
                self._groups_of = getattr(torch_library("models"), "param_groups", self._groups_of)
            self._rate = self._groups_of(optimizer)[0]["lr"]
        except Exception as error:  # there is no optimizer, or it is not torch's
            reraise_if_from_handler(error)

    def take(self) -> object:
        """The rate that was noted since the last call, if any was."""
        rate = self._rate
        self._rate = None
        return rate
