"""Totals over ranks, through the run's store. No collective is used, so no rank can be held up."""

from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core import Run
from fkat_torch.ranks import Posts

_AVERAGED = ("mfu", "formula_mfu")


class AllRanks:
    def __init__(self, run: Run, model_parallel: int) -> None:
        self._run = run
        self._model_parallel = model_parallel
        self._posted: object = None
        self._board = Posts(run, "flops")
        self._posts: dict[int, Any] = {}
        self._logged: dict[str, float] = {}

    def exchange(self, metrics: Mapping[str, float], ends: Mapping[str, int], last_wait: float | None = None) -> None:
        """Post this rank's latest metrics, and how often it has ended each stage that it has begun.

        Rank 0 logs the totals. A stage that some rank has yet to end is left for a later call, unless this is the
        last, in which `last_wait` gives the seconds to wait before those ranks' figures are estimated.
        """
        run = self._run
        if (post := {"metrics": dict(metrics), "ends": dict(ends), "step": run.step}) != self._posted:
            self._board.post(post)
            self._posted = post
        if run.rank:
            return
        self._posts = self._board.collect_when(lambda post: _has_reached(post, ends), last_wait or 0)
        if len(self._posts) == run.world_size:
            stages = ends.keys() | {"train"}  # a job that only evaluates also reports flops/step
            totals = {name: value for stage in stages for name, value in self._totals(stage, last_wait is not None)}
            changed = {name: value for name, value in totals.items() if self._logged.get(name, 0) != value}
            steps = [post["step"] for post in self._posts.values()]
            run.log_metrics(changed, step=max(min(steps), run.step if last_wait is not None else 0))
            self._logged |= totals

    def _totals(self, stage: str, is_last: bool) -> Iterator[tuple[str, float]]:
        """A rank without a figure, as most are in a large job, is taken to have the mean of the others."""
        posts, ended = list(self._posts.values()), self._posts[0]["ends"].get(stage, 0)
        if len({stage in post["ends"] for post in posts}) > 1:  # a plain loop may validate on one rank alone
            return
        current = [post for post in posts if post["ends"].get(stage, 0) >= ended]
        if len(current) < len(posts) and not is_last:
            return
        infix, estimated = [] if stage == "train" else [stage], 0
        for name in sorted(self._posts[0]["metrics"]):
            group, *middle, metric = name.split("/")
            if middle != infix:
                continue
            sources = posts if metric.endswith("step") else current  # a count stays true, unlike a running total
            values = [post["metrics"][name] for post in sources if name in post["metrics"]]
            estimated = max(estimated, len(posts) - len(values))
            total = sum(values) * (1 if metric in _AVERAGED else len(posts)) / len(values)
            if group == "throughput" or metric == "best_batches_per_second":
                total /= self._model_parallel  # the ranks that share a model see the same batches
            yield "/".join([group, *infix, "all_ranks", metric]), total
        yield "/".join(["flops", *infix, "all_ranks", "estimated_ranks"]), estimated


def _has_reached(post: Any, ends: Mapping[str, int]) -> bool:
    return all(post["ends"].get(stage, 0) >= count for stage, count in ends.items())
