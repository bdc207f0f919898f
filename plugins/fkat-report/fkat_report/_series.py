"""Any number of steps and ranks, boiled down to what a page can hold. Each stretch keeps its slowest step whole."""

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
_FINEST, _FEATURED = 20_000, 2000


class _Stretch:
    """Neighbouring steps of one rank."""

    def __init__(self) -> None:
        self.count, self.number, self.seconds, self.rss = 0, 0, -1.0, 0.0
        self.slowest = self.totals = [0.0] * len(PHASES)

    def add(self, columns: Mapping[str, "array[Any]"], part: slice) -> None:
        seconds = columns["seconds"][part]
        self.count += len(seconds)
        self.totals = [total + sum(columns[phase][part]) for total, phase in zip(self.totals, PHASES, strict=True)]
        self.rss = max(self.rss, columns["rss"][part.stop - 1])
        if (worst := max(seconds)) > self.seconds:
            at = part.start + seconds.index(worst)
            self.seconds, self.number = worst, columns["number"][at]
            self.slowest = [columns[phase][at] for phase in PHASES]

    def pack(self, profiled: int) -> bytes:
        others = [(total - own) / max(self.count - 1, 1) for total, own in zip(self.totals, self.slowest, strict=True)]
        halves = [min(value, _LARGEST_HALF) if value > 0 else 0 for value in (*self.slowest, *others, self.rss / 1e9)]
        return RECORD.pack(self.count, self.number, profiled, *halves)


def lead_processes(run: RunFolder) -> list[Process]:
    lead = min(run.ranks, default=0)
    return [process for process in run.processes if process.rank == lead]


def _by_rank(run: RunFolder) -> dict[int, list[Process]]:
    """Each rank's, oldest first. Ranks that only an earlier, larger attempt had are left out."""
    found: dict[int, list[Process]] = {rank: [] for rank in run.ranks}
    for process in run.processes:
        found.get(process.rank, []).append(process)
    return found


def step_series(run: RunFolder, stage: str, featured: Collection[int]) -> dict[str, Any]:
    """Every rank's steps and wall time. In a wide run, the `featured` ranks get shorter stretches than the others."""
    tables = (table.column("number") for process in lead_processes(run) for table in process.steps(stage))
    ends = [end for numbers in tables for end in (min(numbers), max(numbers))]
    ends += [step for process in run.ranks.values() if stage == "train" and (step := process.last_step)]
    first, last = min(ends, default=1), max(ends, default=1)
    share = min(max(_ALL_STRETCHES // max(len(run.ranks), 1), 1), _FINEST)
    fine = math.ceil((last - first + 1) / max(share, _FEATURED))
    coarse = fine * math.ceil((last - first + 1) / share / fine)  # a multiple, so that the heat map's columns fit both
    ranks, records, time = [], [], {}
    for rank, processes in _by_rank(run).items():
        plain, profiled = _cut(processes, stage, first, fine if rank in featured else coarse)
        # Profiled steps would hide the job's own pauses, so they count only in a stretch that has no others.
        indices = sorted(plain.keys() | profiled.keys())
        records += [plain[at].pack(at in profiled) if at in plain else profiled[at].pack(2) for at in indices]
        ranks.append({"rank": rank, "stretches": len(indices)})
        time[rank] = _time_spent(processes, [*plain.values(), *profiled.values()] if stage == "train" else [])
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


def _cut(processes: list[Process], stage: str, first: int, width: int) -> list[dict[int, _Stretch]]:
    """The stretches of plain steps, and those of profiled ones."""
    found: list[dict[int, _Stretch]] = [defaultdict(_Stretch), defaultdict(_Stretch)]
    for table in (table for process in processes for table in process.steps(stage)):
        columns = {name: table.column(name) for name in ("number", "seconds", "rss", *PHASES)}
        profiled = table.column("profiled").tobytes()
        for index, part in stretches(columns["number"], profiled, first, width):
            found[profiled[part.start]][index].add(columns, part)
    return found


def stretches(numbers: "array[int]", flags: bytes, first: int, width: int) -> Iterator[tuple[int, slice]]:
    """A table cut every `width` steps, where the flag changes, and where a resumed fit makes the numbers jump."""
    at = 0
    while at < len(numbers):
        index, offset = divmod(numbers[at] - first, width)
        end = min(at + width - offset, len(numbers))
        if (change := flags.find(not flags[at], at, end)) >= 0:
            end = change
        if numbers[end - 1] - numbers[at] != end - 1 - at:
            end = at + 1
        if index >= 0:
            yield index, slice(at, end)
        at = end


def _time_spent(processes: list[Process], training: list[_Stretch]) -> dict[str, float]:
    """One rank's wall time by the parts of the summary's `time`, which has only the first rank's."""
    parts: dict[str, float] = defaultdict(float)
    parts |= {phase: sum(stretch.totals[at] for stretch in training) for at, phase in enumerate(PHASES)}
    for process in processes:
        parts["startup"] += process.startup_seconds
        if closing := process.last_event("end") and process.last_event("closing"):
            parts["fkat"] += max(process.ended - closing["time"], 0)
        for stage in ("validation", "test", "predict", "between"):
            for table in process.steps(stage):
                for name, seconds in table.time_spent().items():
                    parts[name] += seconds
    parts["other"] += max(sum(process.seconds for process in processes) - sum(parts.values()), 0)
    return parts
