"""The fixed-size record of one step. Files of them are read by column, so a million take a moment."""

import struct
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import Any, Literal

from fkat_core._events import PHASES, STAGES, Step

# number, mark, flags, batches, end time, then seconds, each phase's seconds and resident bytes
RECORD = struct.Struct("<IBBHd10f")
MARK = 0xA5

# The bits of the flags
STAGE_MASK = 0b11
PROFILED = 0b100
FIRST_OF_EPOCH = 0b1000

_MARK_OFFSET = 4
_RECORDS_IN_TAIL = 4
_FLOATS = ("seconds", *PHASES, "rss")
# Each column's type code, and its offset in a record
_COLUMNS: dict[str, tuple[Literal["I", "B", "H", "d", "f"], int]] = {
    "number": ("I", 0),
    "flags": ("B", 5),
    "batches": ("H", 6),
    "time": ("d", 8),
    **{name: ("f", 16 + 4 * index) for index, name in enumerate(_FLOATS)},
}


def to_step(record: bytes) -> Step:
    number, _, flags, batches, time, seconds, *phases, rss = RECORD.unpack(record)
    return Step(
        number,
        STAGES[flags & STAGE_MASK],
        seconds,
        dict(zip(PHASES, phases, strict=True)),
        time,
        batches,
        int(rss),
        bool(flags & PROFILED),
        bool(flags & FIRST_OF_EPOCH),
    )


def tail_offset(file_size: int) -> int:
    """Where the last few records of a file begin."""
    records = file_size // RECORD.size
    return max(records - _RECORDS_IN_TAIL, 0) * RECORD.size


def intact(data: bytes) -> bytes:
    """The whole records that carry their mark."""
    size = RECORD.size
    data = data[: len(data) - len(data) % size]
    marks = data[_MARK_OFFSET::size]
    if marks.count(MARK) == len(marks):
        return data
    # One random byte in 256 looks like the mark, so among damage each record has to add up as well.
    records = (data[start : start + size] for start in range(0, len(data), size))
    marked = (record for record in records if record[_MARK_OFFSET] == MARK)
    return b"".join(record for record in marked if _adds_up(record))


def _adds_up(record: bytes) -> bool:
    seconds, *phases, _ = RECORD.unpack(record)[5:]
    tolerance = 1e-3 * seconds
    return bool(min(phases) >= 0 and abs(sum(phases) - seconds) <= tolerance < 1e6)


class StepTable:
    """A stretch of consecutive steps of one process and stage."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data) // RECORD.size

    def __iter__(self) -> Iterator[Step]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Step:
        start = range(len(self))[index] * RECORD.size
        return to_step(self._data[start : start + RECORD.size])

    def column(self, name: str) -> "array[Any]":
        """One value for each step. The name is a phase's or a Step field's; `stage` is 0 for training."""
        if name in _FROM_FLAGS:
            return array("B", self.column("flags").tobytes().translate(_FROM_FLAGS[name]))
        code, offset = _COLUMNS[name]
        view = memoryview(self._data).cast(code)
        first = offset // view.itemsize
        stride = RECORD.size // view.itemsize
        values = array(code, view[first::stride].tobytes())
        if sys.byteorder == "big":
            values.byteswap()
        return values

    def time_spent(self) -> dict[str, float]:
        """The steps' seconds, keyed as in the summary's `time`: training by phase, and other stages by their names."""
        parts: dict[str, float] = defaultdict(float)
        stages = self.column("stage").tobytes()
        for code, stage in enumerate(STAGES):
            if code not in stages:
                continue
            if stage == "train":
                for phase in PHASES:
                    parts[phase] += self._total(phase, stages, code)
                continue
            for phase in ("checkpoint", "fkat"):  # these are no part of any stage
                seconds = self._total(phase, stages, code)
                parts[phase] += seconds
                parts[stage] -= seconds
            parts[stage] += self._total("seconds", stages, code)
        return dict(parts)

    def _total(self, name: str, stages: bytes, code: int) -> float:
        """The sum of a column over the steps whose entry in `stages` is `code`."""
        values: array[float] = self.column(name)
        if stages.count(code) == len(stages):
            return sum(values)
        is_chosen = stages.translate(bytes(other == code for other in range(256)))
        return sum(compress(values, is_chosen))


# Tables for `bytes.translate`, which make a column out of the flags.
_FROM_FLAGS = {
    "stage": bytes(flags & STAGE_MASK for flags in range(256)),
    "profiled": bytes(bool(flags & PROFILED) for flags in range(256)),
    "first_of_epoch": bytes(bool(flags & FIRST_OF_EPOCH) for flags in range(256)),
}
