"""Gives trackers each metric's minimum, mean and maximum over the ranks of a large job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fkat_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from fkat_core import Run

_INTERVAL = 10.0

ByRank = Mapping[int, Mapping[str, float]]


class Spread:
    """Each rank posts its latest metrics, and rank 0 logs their spread. Trackers hear only rank 0."""

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.is_large:
            run.every(_INTERVAL, lambda: _exchange(run), own_thread=False)

    @hookimpl(trylast=True)
    def on_finish(self, run: Run) -> None:
        if run.is_large and run.crash is None:
            _exchange(run)


def _exchange(run: Run) -> None:
    if not run.has_tracker:
        return
    run.post("metrics", run.latest_metrics)
    if run.rank == 0:
        run.log_metrics(_spread_of(_latest_of_each_rank(run)), step=run.step)


def _latest_of_each_rank(run: Run) -> ByRank:
    posted = run.collect("metrics")
    if len(posted) > 1:
        return posted
    # There is no process group, or not any more.
    folder = run.read_folder()
    if folder is None:
        return posted
    return {rank: process.latest_metrics() for rank, process in folder.ranks.items()}


def _spread_of(latest: ByRank) -> dict[str, float]:
    values_by_name = defaultdict(list)
    for metrics in latest.values():
        for name, value in metrics.items():
            values_by_name[name].append(value)

    spread = {}
    for name, values in values_by_name.items():
        # Trackers already have a metric that only rank 0 logs, but not another rank's, such as a pipeline's loss.
        if len(values) == 1 and name in latest.get(0, ()):
            continue
        spread[f"{name}/min"] = min(values)
        spread[f"{name}/mean"] = sum(values) / len(values)
        spread[f"{name}/max"] = max(values)
    return spread
