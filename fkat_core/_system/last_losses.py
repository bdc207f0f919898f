"""The newest losses in shared memory, from which the watcher completes the curve of a process that was killed."""

import functools
import itertools
import mmap
import os
import struct

from fkat_core._system.shared_state import memory_file

_WRITTEN_UNTIL = struct.Struct("d")
_POINT = struct.Struct("ddd")  # a batch's step, time and loss
_CAPACITY = 2048
_SIZE = _WRITTEN_UNTIL.size + _CAPACITY * _POINT.size


class LastLosses:
    """A ring. `put(next(places), step, time, loss)` adds to it, and runs no Python, as every step pays for it."""

    def __init__(self) -> None:
        self.descriptor = memory_file("fkat-losses")
        os.write(self.descriptor, bytes(_SIZE))
        self._memory = mmap.mmap(self.descriptor, _SIZE)
        self.places = itertools.cycle(range(_WRITTEN_UNTIL.size, _SIZE, _POINT.size))
        self.put = functools.partial(_POINT.pack_into, self._memory)

    def note_written(self, until: float) -> None:
        """The record needs no loss from before this time."""
        if not self._memory.closed:
            _WRITTEN_UNTIL.pack_into(self._memory, 0, until)

    def close(self) -> None:
        """Losses can still be put afterwards, to no effect."""
        self.put = functools.partial(_POINT.pack_into, bytearray(_SIZE))
        self._memory.close()
        os.close(self.descriptor)


def unwritten_losses(descriptor: int) -> list[tuple[int, float, float]]:
    """The step, time and loss of each batch that the record lacks, oldest first."""
    data = os.pread(descriptor, _SIZE, 0)
    (written_until,) = _WRITTEN_UNTIL.unpack_from(data)
    points = [(int(step), at, loss) for step, at, loss in _POINT.iter_unpack(data[_WRITTEN_UNTIL.size :])]
    unwritten = sorted((point for point in points if point[1] > written_until), key=lambda point: point[1])
    if len(unwritten) == _CAPACITY:  # the oldest step may have lost some of its batches
        return [point for point in unwritten if point[0] != unwritten[0][0]]
    return unwritten
