"""Totals over ranks, through the run's store. No collective is used, so no rank can be held up."""

import time
from collections.abc import Mapping

from fkat_core import Run

_KEY = "flops"
_AVERAGED = ("mfu", "formula_mfu")


class AllRanks:
    def __init__(self, run: Run, model_parallel: int) -> None:
        self._run = run
        self._model_parallel = model_parallel
        self._posted: object = None
        self._logged: dict[str, float] = {}

    def exchange(self, metrics: Mapping[str, float], progress: int, patience: float) -> None:
        """Post this rank's latest metrics. Rank 0 logs the totals.

        It first waits up to `patience` for the others to reach its `progress`, the number of stages ended.
        """
        run = self._run
        if (post := {"metrics": dict(metrics), "progress": progress, "step": run.step}) != self._posted:
            run.post(_KEY, post)
            self._posted = post
        if run.rank:
            return
        deadline = time.monotonic() + patience
        while True:
            posts = list(run.collect(_KEY).values())
            is_complete = len(posts) == run.world_size
            if (is_complete and all(post["progress"] >= progress for post in posts)) or time.monotonic() >= deadline:
                break
            time.sleep(0.05)
        if is_complete:
            totals = self._totals([post["metrics"] for post in posts])
            changed = {name: value for name, value in totals.items() if self._logged.get(name) != value}
            run.log_metrics(changed, step=min(post["step"] for post in posts))
            self._logged = totals

    def _totals(self, ranks: list[dict[str, float]]) -> dict[str, float]:
        totals = {}
        for name in sorted(set(ranks[0]).intersection(*ranks)):
            *prefix, metric = name.split("/")
            total = sum(rank[name] for rank in ranks)
            if metric in _AVERAGED:
                total /= len(ranks)
            elif prefix[0] == "throughput" or metric == "best_batches_per_second":
                total /= self._model_parallel  # the ranks that share a model see the same batches
            totals["/".join([*prefix, "all_ranks", metric])] = total
        return totals
