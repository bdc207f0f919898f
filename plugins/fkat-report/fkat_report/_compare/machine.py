"""Whether B's machine, and not B, may be what is slower. The spread within a run cannot show that."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from fkat_core import Process
from fkat_report._compare.pairing import Pair, Side
from fkat_report._compare.record import Record
from fkat_report._compare.results import Change

_FULL = 0.9  # of the cores, in use
_CORES_TAKEN = 0.5
_WAIT_FOR_A_CORE = 4  # times the job's own time on one, at most
_MOSTLY_WAITS = 0.25
_FASTEST = 0.02  # the quantile that stands for the fastest steps
_HELD = 0.6  # of the mean's relative growth, below which the fastest steps have lost far less


class _Load(NamedTuple):
    """How busy a run's machine was, on average."""

    share: float
    """The share of the first node's cores that was in use."""
    others: float
    """The cores that other programs had."""
    own: float
    """The cores that a rank had."""


def excuse(pair: Pair, wall: Change) -> str | None:
    """A sentence on why the machine may be to blame, if it may."""
    if _starved(pair.b.record) and not _starved(pair.a.record):
        return "B was throttled or suspended."
    before = _load(pair.a.record)
    after = _load(pair.b.record)
    if not after or after.share < _FULL or after.others < _CORES_TAKEN:
        return None
    if wall.growth > _WAIT_FOR_A_CORE * after.own * wall.b:
        return None
    unevenness = statistics.fmean(pair.b.whole) - _fastest(pair.b)
    if after.own < _MOSTLY_WAITS and unevenness < wall.growth / 2:
        return None  # so long a wait for a core would not be so even
    full = f"B's machine was full, with {after.others:.1f} cores taken by other programs"
    if before and after.others - before.others >= _CORES_TAKEN:
        return f"{full}, against {before.others:.1f} during A."
    if before and after.own * wall.b - before.own * wall.a < wall.growth * after.own / 2:
        return f"{full}, and B had a core for little more time than A."
    # Slower code slows the fastest steps too, and a neighbour leaves some alone.
    fastest_growth = _fastest(pair.b) - _fastest(pair.a)
    if fastest_growth * wall.a < _HELD * wall.growth * _fastest(pair.a):
        return f"{full}, and its fastest steps lost far less."
    return None


def _fastest(side: Side) -> float:
    return sorted(side.whole)[int(_FASTEST * len(side.whole))]


def _starved(record: Record) -> bool:
    return any(finding["kind"] == "cpu_starved" for finding in record.all_findings)


def _load(record: Record) -> _Load | None:
    if "hardware/cpu_percent" not in record.summary["metrics"]:
        return None
    host = record.lead[-1].host
    ranks = [process for process in record.run.ranks.values() if process.host == host]
    means: dict[str, float] = defaultdict(float)
    for process in ranks:
        for name, values in _cpu_samples(process).items():
            means[name] += statistics.fmean(values)
    if not {"cpu_percent", "cpu_limit", "process_cpu_percent"} <= means.keys():
        return None
    share = means["cpu_percent"] / 100
    own = (means["process_cpu_percent"] + means["workers_cpu_percent"]) / 100
    others = max(share * means["cpu_limit"] - own, 0)
    return _Load(share, others, own / len(ranks))


def _cpu_samples(process: Process) -> dict[str, list[float]]:
    samples = defaultdict(list)
    for metrics in process.metrics():
        for name, value in metrics.values.items():
            if name.startswith("hardware/") and "cpu" in name:
                samples[name.removeprefix("hardware/")].append(value)
    return samples
