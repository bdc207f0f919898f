"""Keeps fingerprints of the batch, the random state, the weights and the loss, at ever fewer of the steps."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from fkat_core import Run, Stage, StandAside, hookimpl
from fkat_core.toolkit import is_capturing

if TYPE_CHECKING:
    from fkat_report._recording.reader import Reader

PLUGIN = "fingerprint"
START = "start"
"""The evidence's key for the reading from before the first step."""
READINGS = "readings"
"""The evidence's key for the other readings. Each point is a list of readings, and each of those lists the FIELDS."""
GENERATORS = ("torch", "CUDA", "NumPy", "Python")
FIELDS = ("step", "batch", "weights", "loss", *GENERATORS)
MOST_RANKS = 64

# Two runs can be compared only at the steps that both have read, so steps are chosen by their numbers alone.
# "Certain" steps are always read. "Wanted" steps include those, and are read if the budget has time.
_WANTED_BITS = 9
_CERTAIN_BITS = 4
_SHARE_OF_TIME = 0.002
_SECONDS_IN_ADVANCE = 0.2
_MOST_BATCHES_IN_A_STEP = 64
_MOST_POINTS = 10_000  # more than the steps that are wanted among the first 2**40, so none is thinned out
_INTERVAL = 2.0
_EXIT_PATIENCE = 0.2


class Fingerprint:
    """Keeps fingerprints of some steps, so that fkat compare can say where two runs part."""

    def __init__(self) -> None:
        self._reader: Reader | None = None
        self._first_step = 0
        self._step = 0  # the step that the last batch belonged to
        self._reading: dict[str, int | None] | None = None  # of that step, if it is being read
        self._batches = 0
        self._unwritten: deque[list[int | None]] = deque()

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.rank >= MOST_RANKS:
            raise StandAside
        self._evidence = run.evidence()
        self._account = run.budget.account(PLUGIN, _SHARE_OF_TIME, _SECONDS_IN_ADVANCE)
        self._start: list[int | None] | None = None
        run.every(_INTERVAL, self._write, own_thread=False)

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if stage != "train" or self._reader:
            return
        if not hasattr(sys.modules.get("torch"), "compile") or is_capturing():
            return
        from fkat_report._recording.reader import Reader

        self._reader = Reader()
        self._first_step = run.step + 1
        reading: dict[str, int | None] = {"step": run.step}
        self._reader.read_state(run.bridge, reading)
        self._reader.then(lambda: self._keep_start(reading))

    @hookimpl
    def on_batch(self, run: Run, batch: Any, loss: Any, ends_step: bool) -> None:
        reader = self._reader
        if reader is None or run.stage != "train":
            return
        step = run.step + 1
        if step != self._step:
            self._step = step
            self._close_reading(reader)
            self._reading = {"step": step} if self._is_due(step) else None
            self._batches = 0
        if self._reading is None and not reader.pending:
            return
        if is_capturing():
            self._reading = None
            return
        began = time.thread_time()
        if self._reading is not None and self._batches < _MOST_BATCHES_IN_A_STEP:
            self._batches += 1
            reader.add_batch(batch, loss, self._reading)
        if self._reading is not None and ends_step:
            reader.read_state(run.bridge, self._reading)
        reader.hand_over()
        self._account.spend(time.thread_time() - began)

    @hookimpl
    def on_finish(self, run: Run) -> None:
        if self._reader is None:
            return
        if run.step >= self._step:  # or that step was never completed
            self._close_reading(self._reader)
        with contextlib.suppress(RuntimeError):  # a device that has failed, which the job has met for itself
            if not is_capturing():
                self._reader.drain(0 if run.crash else _EXIT_PATIENCE)
        self._write()

    def _is_due(self, step: int) -> bool:
        """Whether to take fingerprints of this step.

        A resumed run begins with every step too, so that it can be compared with another that was resumed there.
        """
        nth = step - self._first_step + 1
        if _is_round(step, _CERTAIN_BITS) or nth < 2**_CERTAIN_BITS:
            return True
        is_wanted = _is_round(step, _WANTED_BITS) or nth < 2**_WANTED_BITS
        return is_wanted and self._account.has_time

    def _close_reading(self, reader: Reader) -> None:
        reading = self._reading
        if reading is not None:
            self._reading = None
            reader.then(lambda: self._unwritten.append(_as_row(reading)))

    def _keep_start(self, reading: dict[str, int | None]) -> None:
        self._start = _as_row(reading)

    def _write(self) -> None:
        start = self._start
        if start is not None:
            self._start = None
            self._evidence.put(START, start)
        rows = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if rows:
            self._evidence.append(READINGS, rows, limit=_MOST_POINTS)


def _is_round(step: int, bits: int) -> bool:
    """Whether the number has at most `bits` significant bits. Each doubling of the run has as many such steps."""
    return step % (1 << max(step.bit_length() - bits, 0)) == 0


def _as_row(reading: dict[str, int | None]) -> list[int | None]:
    return [reading.get(name) for name in FIELDS]
