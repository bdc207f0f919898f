"""Each rank's peak memory against the same rank's, up to the same step."""

import math
import operator
from itertools import compress

from fkat_core import Process, format_bytes
from fkat_report._compare.pairing import Pair
from fkat_report._compare.record import Record
from fkat_report._compare.results import LEAST_CHANGE, Change, Reason, Result

HOST, GPU = "host memory", "GPU memory"
_HIGH_WATER_MARKS = {HOST: "hardware/process_peak_rss_bytes", GPU: "hardware/gpu_peak_bytes"}
_LEAST_BYTES = {HOST: 20e6, GPU: 2e6}  # what the allocators' moods come to

Peaks = dict[str, dict[int, float]]
"""By source, and by rank."""


def compare_memory(pair: Pair, threshold: float) -> Result:
    a, b = pair.a.record, pair.b.record
    before = _peaks(a, pair.last if a.last_step > pair.last else math.inf)
    after = _peaks(b, pair.last + pair.offset if b.last_step - pair.offset > pair.last else math.inf)
    result = Result()
    for name, sources in ((HOST, ("steps", HOST)), (GPU, (GPU,))):
        # The mark also has what came and went between two steps, so it counts only if both runs have it.
        known = [source for source in sources if before[source] and after[source]]
        if not known:
            continue
        changes = _by_rank(name, _highest(before, known), _highest(after, known))
        grown = [change for change in changes if change.significant and change.growth > 0]
        worst = max(grown, key=lambda one: one.b / max(one.a, 1)) if grown else max(changes, key=lambda one: one.b)
        result.changes[name] = worst
        if worst.significant:
            over = sum(change.growth > threshold * change.a for change in grown)
            where = "" if worst.rank is None else f" on rank {worst.rank}"
            message = (
                f"Peak {name} {'rose' if grown else 'fell'} by {format_bytes(abs(worst.growth))}{where}, "
                f"from {format_bytes(worst.a)} to {format_bytes(worst.b)}."
            )
            details = (("ranks", f"{over:,} of {len(changes):,} are over the threshold"),) if over > 1 else ()
            result.reasons.append(Reason(name, "fail" if over else "note", message, details))
    return result


def _highest(peaks: Peaks, sources: list[str]) -> dict[int, float]:
    ranks = sorted({rank for source in sources for rank in peaks[source]})
    return {rank: max(peaks[source].get(rank, 0.0) for source in sources) for rank in ranks}


def _by_rank(name: str, a: dict[int, float], b: dict[int, float]) -> list[Change]:
    rows: list[tuple[int | None, float, float]] = [(None, max(a.values()), max(b.values()))]
    if a.keys() == b.keys() and len(a) > 1:
        rows = [(rank, a[rank], b[rank]) for rank in a]
    return [
        Change(old, new, floor=max(LEAST_CHANGE * old, _LEAST_BYTES[name]), unit="bytes", rank=rank)
        for rank, old, new in rows
    ]


def _peaks(record: Record, until: float) -> Peaks:
    peaks: Peaks = {"steps": {}, HOST: {}, GPU: {}}
    for process in record.run.processes:
        found = _marks(process, until) | {"steps": _resident(process, record.stage, until)}
        for source, value in found.items():
            if math.isfinite(value) and process.rank in record.run.ranks:
                peaks[source][process.rank] = max(peaks[source].get(process.rank, 0.0), value)
    return peaks


def _resident(process: Process, stage: str, until: float) -> float:
    peak, end = 0.0, math.inf
    for name in dict.fromkeys((stage, "validation", "test", "predict")):
        for table in process.steps(name):
            counted = list(map(operator.not_, table.column("profiled")))
            if until < math.inf:
                times = table.column("time")
                if name == stage:
                    end = min(end, *compress(times, map(float(until).__le__, table.column("number"))), math.inf)
                counted = list(map(operator.and_, counted, map(end.__ge__, times)))
            peak = max(peak, max(compress(table.column("rss"), counted), default=0.0))
    return peak


def _marks(process: Process, until: float) -> dict[str, float]:
    """They are sampled seldom, so the first after that step is taken: an earlier one may be from before the peak."""
    values = process.latest_metrics()
    wanted = set(_HIGH_WATER_MARKS.values()) & values.keys() if until < math.inf else set()
    for metrics in process.metrics() if wanted else ():
        for name in wanted & metrics.values.keys() if metrics.step >= until else ():
            values[name] = metrics.values[name]
            wanted.remove(name)
    return {source: values[metric] for source, metric in _HIGH_WATER_MARKS.items() if metric in values}
