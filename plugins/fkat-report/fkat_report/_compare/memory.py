"""Each rank's peak memory against the same rank's, up to the same step."""

import math
import operator
from itertools import compress

from fkat_core import Process, format_bytes
from fkat_report._compare.pairing import Pair
from fkat_report._compare.record import Record
from fkat_report._compare.results import LEAST_CHANGE, Change, Details, Reason, Result

HOST = "host memory"
GPU = "GPU memory"
_HIGH_WATER_MARKS = {HOST: "hardware/process_peak_rss_bytes", GPU: "hardware/gpu_peak_bytes"}
_LEAST_BYTES = {HOST: 20e6, GPU: 2e6}  # by which an allocator varies from run to run

Peaks = dict[str, dict[int, float]]
"""Peak bytes, by the source of the figure and then by rank."""


def compare_memory(pair: Pair, threshold: float) -> Result:
    before = _peaks(pair.a.record, pair.last)
    after = _peaks(pair.b.record, pair.last + pair.offset)
    result = Result()
    for name, sources in ((HOST, ("steps", HOST)), (GPU, (GPU,))):
        # A high-water mark also catches brief peaks that the steps' samples miss, so both runs must have it.
        known = [source for source in sources if before[source] and after[source]]
        if not known:
            continue
        changes = _by_rank(name, _highest(before, known), _highest(after, known))
        grown = [change for change in changes if change.significant and change.growth > 0]
        if grown:
            worst = max(grown, key=lambda change: change.b / max(change.a, 1))
        else:
            worst = max(changes, key=lambda change: change.b)
        result.changes[name] = worst
        if worst.significant:
            over = [change for change in grown if change.growth > threshold * change.a]
            result.reasons.append(_reason(name, worst, len(over), len(changes)))
    return result


def _reason(name: str, worst: Change, ranks_over: int, ranks: int) -> Reason:
    direction = "rose" if worst.growth > 0 else "fell"
    where = "" if worst.rank is None else f" on rank {worst.rank}"
    message = (
        f"Peak {name} {direction} by {format_bytes(abs(worst.growth))}{where}, "
        f"from {format_bytes(worst.a)} to {format_bytes(worst.b)}."
    )
    details: Details = ()
    if ranks_over > 1:
        details = (("ranks", f"{ranks_over:,} of {ranks:,} are over the threshold"),)
    return Reason(name, "fail" if ranks_over else "note", message, details)


def _highest(peaks: Peaks, sources: list[str]) -> dict[int, float]:
    ranks = sorted({rank for source in sources for rank in peaks[source]})
    return {rank: max(peaks[source].get(rank, 0.0) for source in sources) for rank in ranks}


def _by_rank(name: str, a: dict[int, float], b: dict[int, float]) -> list[Change]:
    """A change for each rank. If the runs do not have the same ranks, one change between their highest peaks."""

    def change(old: float, new: float, rank: int | None = None) -> Change:
        floor = max(LEAST_CHANGE * old, _LEAST_BYTES[name])
        return Change(old, new, floor=floor, unit="bytes", rank=rank)

    if a.keys() == b.keys() and len(a) > 1:
        return [change(a[rank], b[rank], rank) for rank in a]
    return [change(max(a.values()), max(b.values()))]


def _peaks(record: Record, last_common_step: int) -> Peaks:
    until = last_common_step if record.last_step > last_common_step else math.inf
    peaks: Peaks = {"steps": {}, HOST: {}, GPU: {}}
    for process in record.run.processes:
        found = _marks(process, until) | {"steps": _resident(process, record.stage, until)}
        for source, value in found.items():
            if math.isfinite(value) and process.rank in record.run.ranks:
                peaks[source][process.rank] = max(peaks[source].get(process.rank, 0.0), value)
    return peaks


def _resident(process: Process, stage: str, until: float) -> float:
    """The most resident memory of any step or batch that was not profiled, up to the end of the step `until`."""
    peak = 0.0
    end = math.inf
    for name in dict.fromkeys((stage, "validation", "test", "predict")):
        for table in process.steps(name):
            counted = list(map(operator.not_, table.column("profiled")))
            if until < math.inf:
                times = table.column("time")
                if name == stage:
                    is_late = (number >= until for number in table.column("number"))
                    end = min([end, *compress(times, is_late)])
                is_in_time = (time <= end for time in times)
                counted = list(map(operator.and_, counted, is_in_time))
            peak = max(peak, max(compress(table.column("rss"), counted), default=0.0))
    return peak


def _marks(process: Process, until: float) -> dict[str, float]:
    """The high-water marks of host and GPU memory, as of the step `until`.

    They are sampled seldom, so the first sample from that step on is taken: an earlier one may miss the peak.
    """
    values = process.latest_metrics()
    wanted = set(_HIGH_WATER_MARKS.values()) & values.keys()
    if wanted and until < math.inf:
        for metrics in process.metrics():
            if metrics.step >= until:
                for name in wanted & metrics.values.keys():
                    values[name] = metrics.values[name]
                    wanted.remove(name)
    return {source: values[name] for source, name in _HIGH_WATER_MARKS.items() if name in values}
