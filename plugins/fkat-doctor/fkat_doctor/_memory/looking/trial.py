"""What is measured on the training thread, between two batches. It writes nothing, and leaves that to the timer."""

import time
from collections import deque

from fkat_core import Run
from fkat_core.toolkit import device_of, is_capturing
from fkat_doctor._limits import FEWEST_OCCASIONS, WARM_UP
from fkat_doctor._memory.facts import CUDA, HOST, Allocation, Reading, Room
from fkat_doctor._memory.looking.cuda import CudaGauge
from fkat_doctor._memory.looking.gauge_log import worth_a_look
from fkat_doctor._memory.looking.host import HostGauge
from fkat_doctor._memory.looking.inventory import BETWEEN_INVENTORIES, Inventory, take_inventory
from fkat_doctor._memory.looking.own_code import OwnCode
from fkat_doctor._memory.looking.peaks import Peaks
from fkat_doctor._pace import SLOWEST

_READINGS_IN_AGE = 40  # the pause between two readings is the trial's age divided by this


class TrialWatch:
    """Measures memory during one model's training, as the next model's cannot be compared with it."""

    def __init__(self, run: Run) -> None:
        self.trial = run.trials.number
        self.code = OwnCode()
        self.host = HostGauge(self.trial)
        self.peaks = Peaks(run, self.code)
        self.cuda: CudaGauge | None = None
        self.cuda_room: Room | None = None
        self.cuda_allocations: list[Allocation] | None = None
        self.unwritten: deque[tuple[str, Reading]] = deque(maxlen=1024)
        self.inventories: list[Inventory] = []
        self._run = run
        self._began = time.monotonic()
        self._first_step: int | None = None
        self._read_at = 0
        self._inventory_is_wanted = False
        self._growing_since = run.step
        self._used_at_inventory: int | None = None

    def want_inventory(self, growing_since: int) -> None:
        self._inventory_is_wanted = True
        self._growing_since = growing_since

    def between_batches(self) -> float:
        """Take the measurements that are due. Returns the seconds for which it need not be called again."""
        activity = self._run.activity()
        if activity.profiled:
            return 0.0
        if activity.stage != "train":
            self.peaks.between_batches()
            return 0.0
        step = self._run.step
        if self._first_step is None:
            self._first_step = step
        if step < self._first_step + WARM_UP or step <= self._read_at:
            return 0.0
        if not self._read_at:
            self._start()
        self._read_at = step
        reading = self.host.read(step)._replace(passes=self._run.driver.epochs_ended)
        self.unwritten.append((HOST, reading))
        if self.cuda and not is_capturing():
            self._read_cuda(self.cuda, step)
        self._take_inventory_if_due(reading)
        return min((time.monotonic() - self._began) / _READINGS_IN_AGE, SLOWEST)

    def close(self) -> None:
        self.peaks.unused_graphs.close()
        if self.cuda:
            self.cuda.close()

    def _start(self) -> None:
        self.peaks.warm_up_is_over()
        device = device_of(self._run.bridge.model)
        if device is not None and device.type == "cuda":
            self.cuda = CudaGauge(device)

    def _read_cuda(self, cuda: CudaGauge, step: int) -> None:
        used, self.cuda_room = cuda.read()
        passes = self._run.driver.epochs_ended
        reading = Reading(step, step, time.monotonic(), used, self.trial, passes=passes)
        self.unwritten.append((CUDA, reading))
        allocations = cuda.follow_history(step)
        if allocations is not None:
            self.cuda_allocations = allocations

    def _take_inventory_if_due(self, reading: Reading) -> None:
        """Take an inventory if memory has risen or one was asked for.

        The gap between two is at least a third of the steps that the growth has lasted, so a long run has few.
        """
        if self._used_at_inventory is None:
            self._used_at_inventory = reading.used
        risen = reading.used - self._used_at_inventory
        if not self._inventory_is_wanted and risen < worth_a_look(HOST):
            return
        if self.inventories:
            last_step = self.inventories[-1].step
            gap = max((last_step - self._growing_since) // 3, BETWEEN_INVENTORIES)
            if reading.step < last_step + gap:
                return
        inventory = take_inventory(self._run, reading.step)
        self.inventories = [*self.inventories, inventory][-FEWEST_OCCASIONS:]
        self._inventory_is_wanted = False
        self._used_at_inventory = reading.used
