"""Totals over ranks, through the run's store. No collective is used, so no rank can be held up."""

from collections.abc import Mapping
from typing import Any

from fkat_core import Run
from fkat_torch.ranks import Posts

_AVERAGED = ("mfu", "formula_mfu")


class AllRanks:
    """Shares this rank's metrics with rank 0, which logs the whole job's totals."""

    def __init__(self, run: Run, model_parallel: int) -> None:
        self._run = run
        self._model_parallel = model_parallel
        self._posted: object = None
        self._board = Posts(run, "flops")
        self._posts: dict[int, Any] = {}
        self._logged: dict[str, float] = {}

    def exchange(
        self,
        metrics: Mapping[str, float],
        ends: Mapping[str, int],
        last_wait: float | None = None,
    ) -> None:
        """Post this rank's latest metrics, and how often it has ended each stage that it has begun.

        Rank 0 logs the totals. A stage that some rank has yet to end is left for a later call, unless this is the
        last, in which `last_wait` gives the seconds to wait before those ranks' figures are estimated.
        """
        run = self._run
        own_post = {"metrics": dict(metrics), "ends": dict(ends), "step": run.step}
        if own_post != self._posted:
            self._board.post(own_post)
            self._posted = own_post
        if run.rank:
            return
        patience = last_wait or 0
        self._posts = self._board.collect_when(lambda post: _has_reached(post, ends), patience)
        if len(self._posts) == run.world_size:
            stages = ends.keys() | {"train"}  # a job that only evaluates also reports flops/step
            self._log_totals(stages, is_last=last_wait is not None)

    def _log_totals(self, stages: set[str], is_last: bool) -> None:
        totals: dict[str, float] = {}
        for stage in stages:
            totals |= self._totals(stage, is_last)
        logged = self._logged
        changed = {name: total for name, total in totals.items() if logged.get(name, 0) != total}
        step = min(post["step"] for post in self._posts.values())
        if is_last:
            step = max(step, self._run.step)
        self._run.log_metrics(changed, step=step)
        self._logged |= totals

    def _totals(self, stage: str, is_last: bool) -> dict[str, float]:
        """The job's totals for a stage. A rank with no figure, as most are in a large job, gets the others' mean."""
        posts = list(self._posts.values())
        have_begun = [stage in post["ends"] for post in posts]
        if any(have_begun) and not all(have_begun):  # a plain loop may validate on one rank alone
            return {}
        times_ended = self._posts[0]["ends"].get(stage, 0)
        up_to_date = [post for post in posts if post["ends"].get(stage, 0) >= times_ended]
        if len(up_to_date) < len(posts) and not is_last:
            return {}

        infix = [] if stage == "train" else [stage]
        totals: dict[str, float] = {}
        estimated_ranks = 0
        for name in sorted(self._posts[0]["metrics"]):
            group, *middle, metric = name.split("/")
            if middle != infix:
                continue
            # The count for a step stays true on a rank that is behind, unlike a running total.
            sources = posts if metric.endswith("step") else up_to_date
            values = [post["metrics"][name] for post in sources if name in post["metrics"]]
            estimated_ranks = max(estimated_ranks, len(posts) - len(values))
            ranks = 1 if metric in _AVERAGED else len(posts)
            total = sum(values) * ranks / len(values)
            if group == "throughput" or metric == "best_batches_per_second":
                total /= self._model_parallel  # the ranks that share a model see the same batches
            totals["/".join([group, *infix, "all_ranks", metric])] = total
        totals["/".join(["flops", *infix, "all_ranks", "estimated_ranks"])] = estimated_ranks
        return totals


def _has_reached(post: Any, ends: Mapping[str, int]) -> bool:
    return all(post["ends"].get(stage, 0) >= count for stage, count in ends.items())
