"""Reduces any number of steps and ranks to what a page can hold.

Neighbouring steps are merged into a stretch, which keeps the figures of its slowest step and the mean of the others.
"""

import base64
import math
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fkat_core import PHASES, Process, RunFolder

# As steps.js reads it: the count of steps, the slowest one's number, whether none (0), some (1) or all (2) were
# profiled, and as half floats the slowest one's seconds by phase, the others' mean, and the resident gigabytes.
RECORD = struct.Struct(f"<IIB{2 * len(PHASES) + 1}e")
_LARGEST_HALF = 65504.0
_ALL_STRETCHES = 60_000  # 3.5 MB if none of it can be compressed
_FINEST = 20_000  # stretches of one rank, at most
_FEATURED = 2000  # and of a featured rank, at least
_NONE_PROFILED = 0
_SOME_PROFILED = 1
_ALL_PROFILED = 2

_Stretches = dict[int, "_Stretch"]


class _Stretch:
    """Neighbouring steps of one rank."""

    def __init__(self) -> None:
        self.count = 0
        self.totals = [0.0] * len(PHASES)
        self.rss = 0.0
        # The slowest step's number, its seconds, and its seconds by phase.
        self.number = 0
        self.seconds = -1.0
        self.slowest = [0.0] * len(PHASES)

    def add(self, columns: Mapping[str, "array[Any]"], part: slice) -> None:
        seconds = columns["seconds"][part]
        self.count += len(seconds)
        for index, phase in enumerate(PHASES):
            self.totals[index] += sum(columns[phase][part])
        self.rss = max(self.rss, columns["rss"][part.stop - 1])
        worst = max(seconds)
        if worst > self.seconds:
            row = part.start + seconds.index(worst)
            self.seconds = worst
            self.number = columns["number"][row]
            self.slowest = [columns[phase][row] for phase in PHASES]

    def pack(self, profiled: int) -> bytes:
        others = max(self.count - 1, 1)
        pairs = zip(self.totals, self.slowest, strict=True)
        means = [(total - slowest) / others for total, slowest in pairs]
        values = (*self.slowest, *means, self.rss / 1e9)
        halves = [min(value, _LARGEST_HALF) if value > 0 else 0 for value in values]
        return RECORD.pack(self.count, self.number, profiled, *halves)


def lead_processes(run: RunFolder) -> list[Process]:
    lead = min(run.ranks, default=0)
    return [process for process in run.processes if process.rank == lead]


def _by_rank(run: RunFolder) -> dict[int, list[Process]]:
    """Each rank's processes, oldest first. Ranks that only an earlier, larger attempt had are left out."""
    found: dict[int, list[Process]] = {rank: [] for rank in run.ranks}
    for process in run.processes:
        if process.rank in found:
            found[process.rank].append(process)
    return found


def step_series(run: RunFolder, stage: str, featured: Collection[int]) -> dict[str, Any]:
    """Every rank's steps and wall time. In a wide run, the `featured` ranks get shorter stretches than the others."""
    first, last = _first_and_last_step(run, stage)
    span = last - first + 1
    per_rank = _ALL_STRETCHES // max(len(run.ranks), 1)
    per_rank = min(max(per_rank, 1), _FINEST)
    fine = math.ceil(span / max(per_rank, _FEATURED))
    # A multiple, so that the heat map's columns fit both.
    coarse = fine * math.ceil(span / per_rank / fine)
    ranks = []
    records = []
    time = {}
    for rank, processes in _by_rank(run).items():
        plain, profiled = _cut(processes, stage, first, fine if rank in featured else coarse)
        packed = _packed(plain, profiled)
        records += packed
        ranks.append({"rank": rank, "stretches": len(packed)})
        training = [*plain.values(), *profiled.values()] if stage == "train" else []
        time[rank] = _time_spent(processes, training)
    return {
        "first": first,
        "last": last,
        "fine": fine,
        "coarse": coarse,
        "featured": list(featured),
        "ranks": ranks if records else [],
        "records": base64.b64encode(zlib.compress(b"".join(records))).decode(),
        "time": time,
    }


def _first_and_last_step(run: RunFolder, stage: str) -> tuple[int, int]:
    ends = []
    for process in lead_processes(run):
        for table in process.steps(stage):
            numbers = table.column("number")
            ends += [min(numbers), max(numbers)]
    if stage == "train":
        ends += filter(None, (process.last_step for process in run.ranks.values()))
    return min(ends, default=1), max(ends, default=1)


def _cut(
    processes: list[Process],
    stage: str,
    first: int,
    width: int,
) -> tuple[_Stretches, _Stretches]:
    """The stretches of steps that were not profiled, and those of profiled ones."""
    plain: _Stretches = defaultdict(_Stretch)
    profiled: _Stretches = defaultdict(_Stretch)
    for process in processes:
        for table in process.steps(stage):
            columns = {name: table.column(name) for name in ("number", "seconds", "rss", *PHASES)}
            flags = table.column("profiled").tobytes()
            for index, part in stretches(columns["number"], flags, first, width):
                alike = profiled if flags[part.start] else plain
                alike[index].add(columns, part)
    return plain, profiled


def _packed(plain: _Stretches, profiled: _Stretches) -> list[bytes]:
    """A packed record for each stretch.

    Profiled steps would hide the job's own pauses, so they count only in a stretch that has no others.
    """
    records = []
    for index in sorted(plain.keys() | profiled.keys()):
        if index not in plain:
            records.append(profiled[index].pack(_ALL_PROFILED))
        elif index in profiled:
            records.append(plain[index].pack(_SOME_PROFILED))
        else:
            records.append(plain[index].pack(_NONE_PROFILED))
    return records


def stretches(
    numbers: "array[int]",
    flags: bytes,
    first: int,
    width: int,
) -> Iterator[tuple[int, slice]]:
    """Cut a table every `width` steps, where the flag changes, and where resumed training makes the numbers jump.

    It yields the index of each part's stretch, counted from the step `first`, and the part's rows.
    """
    start = 0
    while start < len(numbers):
        index, offset = divmod(numbers[start] - first, width)
        end = min(start + width - offset, len(numbers))
        change = flags.find(not flags[start], start, end)
        if change >= 0:
            end = change
        if numbers[end - 1] - numbers[start] != end - 1 - start:
            end = start + 1
        if index >= 0:
            yield index, slice(start, end)
        start = end


def _time_spent(processes: list[Process], training: list[_Stretch]) -> dict[str, float]:
    """One rank's wall time by the parts of the summary's `time`, which has only the first rank's."""
    parts: dict[str, float] = defaultdict(float)
    for index, phase in enumerate(PHASES):
        parts[phase] = sum(stretch.totals[index] for stretch in training)
    for process in processes:
        parts["startup"] += process.startup_seconds
        closing = process.last_event("closing")
        if closing and process.last_event("end"):
            parts["fkat"] += max(process.ended - closing["time"], 0)
        for stage in ("validation", "test", "predict", "between"):
            for table in process.steps(stage):
                for name, seconds in table.time_spent().items():
                    parts[name] += seconds
    parts["other"] += max(sum(process.seconds for process in processes) - sum(parts.values()), 0)
    return parts
