"""The newest losses in shared memory, from which the watcher completes the curve of a process that was killed."""

import itertools
import mmap
import os
import struct
from typing import NamedTuple

from fkat_core._system.shared_state import memory_file

_WRITTEN_UNTIL = struct.Struct("d")
_LOSS = struct.Struct("ddd")  # a batch's step, time and loss
_CAPACITY = 2048
_SIZE = _WRITTEN_UNTIL.size + _CAPACITY * _LOSS.size


class HeldLoss(NamedTuple):
    """The loss of a batch or of a whole step."""

    step: int
    time: float
    value: float


class LastLosses:
    """A ring of the latest batches' losses, and the time up to which the record has them."""

    def __init__(self) -> None:
        self.descriptor = memory_file("fkat-losses")
        os.write(self.descriptor, bytes(_SIZE))
        self._memory = mmap.mmap(self.descriptor, _SIZE)
        self._offsets = itertools.cycle(range(_WRITTEN_UNTIL.size, _SIZE, _LOSS.size))

    def add(self, step: int, time: float, loss: float) -> None:
        if not self._memory.closed:
            _LOSS.pack_into(self._memory, next(self._offsets), step, time, loss)

    def note_written(self, until: float) -> None:
        """Note that the run folder already has the losses up to this time, so that the watcher skips them."""
        if not self._memory.closed:
            _WRITTEN_UNTIL.pack_into(self._memory, 0, until)

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)


def unwritten_losses(descriptor: int) -> list[HeldLoss]:
    """The loss of each step that the record lacks, as the sum of its batches', oldest first."""
    steps = []
    for step, group in itertools.groupby(_unwritten_batches(descriptor), key=lambda batch: batch.step):
        batches = list(group)
        steps.append(HeldLoss(step, batches[-1].time, sum(batch.value for batch in batches)))
    return steps


def _unwritten_batches(descriptor: int) -> list[HeldLoss]:
    data = os.pread(descriptor, _SIZE, 0)
    (written_until,) = _WRITTEN_UNTIL.unpack_from(data)
    ring = _LOSS.iter_unpack(data[_WRITTEN_UNTIL.size :])
    batches = [HeldLoss(int(step), time, loss) for step, time, loss in ring if time > written_until]
    batches.sort(key=lambda batch: batch.time)
    if len(batches) == _CAPACITY:  # the oldest step may have lost some of its batches
        return [batch for batch in batches if batch.step != batches[0].step]
    return batches
