"""Rank 0's part: from what all ranks have posted to metrics and findings."""

from collections import defaultdict
from typing import Any

from fkat_core import Phase, Run
from fkat_dpsync._verdict import Figures, Straggler, bubble_of, heaviest_stage, straggler_in

_WORTH_REPEATING = 1.25  # a finding is made again once its cost has grown by this factor


class Comparison:
    """Compares the ranks again and again, and adds up what each straggler has cost."""

    def __init__(self, run: Run, min_delay: float, min_share: float) -> None:
        self._run = run
        self._min_delay = min_delay
        self._min_share = min_share
        self._compared_at = run.step
        self._costs: dict[int, float] = defaultdict(float)
        self._reported: dict[int, tuple[Phase, float]] = {}  # the phase and the cost, by rank

    def training_starts(self) -> None:
        self._compared_at = self._run.step

    def compare(self, posts: dict[int, Any], is_last: bool) -> None:
        run = self._run
        posts = {rank: post for rank, post in posts.items() if post["figures"]}
        if len(posts) < 2:
            return
        if run.step == self._compared_at and not is_last:
            return
        step = run.step
        new_steps = step - self._compared_at
        self._compared_at = step

        self._log_sync_times(posts)
        is_host_covered = run.hook.names_host_stragglers()
        key = "device straggler" if is_host_covered else "straggler"
        for straggler in self._stragglers(posts):
            if is_host_covered and not straggler.is_device:
                continue
            cost = self._add_cost(straggler, new_steps, posts[straggler.rank]["figures"])
            if is_last or self._is_news(straggler, cost):
                self._reported[straggler.rank] = (straggler.phase, cost)
                run.add_finding(straggler.finding(cost, key))

    def _log_sync_times(self, posts: dict[int, Any]) -> None:
        """For each group, the time that its slowest rank takes to reach the all-reduce."""
        times: dict[str, list[float]] = defaultdict(list)
        for post in posts.values():
            times[f"dp_sync/group{post['group']}/sync_s"].append(post["figures"]["sync"])
        slowest = {metric: max(seconds) for metric, seconds in times.items()}
        self._run.log_metrics(slowest, self._run.step)

    def _stragglers(self, posts: dict[int, Any]) -> list[Straggler]:
        """Each group's straggler, if any. In a pipeline, this also adds the slowest stage and logs the idle share."""
        peers: dict[object, dict[int, Figures]] = defaultdict(dict)
        by_stages: dict[tuple[int, ...], dict[int, Figures]] = defaultdict(dict)
        for rank, post in posts.items():
            stages = tuple(post["stages"])
            peers[post["group"], stages][rank] = post["figures"]
            by_stages[stages][rank] = post["figures"]

        found = [straggler_in(group, self._min_delay, self._min_share) for group in peers.values()]
        is_pipeline = len(by_stages) > 1 and () not in by_stages
        if is_pipeline:
            self._run.log_metrics({"pipeline/bubble": bubble_of(by_stages)}, self._run.step)
            found.append(heaviest_stage(by_stages, self._min_delay, self._min_share))
        return [straggler for straggler in found if straggler]

    def _add_cost(self, straggler: Straggler, new_steps: int, figures: Figures) -> float:
        """Add the new steps' delay to the rank's cost, and return the total.

        A device may deliver its steps late, so the total is at least the delay of all the steps in `figures`.
        """
        added_up = self._costs[straggler.rank] + straggler.delay * new_steps
        measured = straggler.delay * figures["steps"]
        self._costs[straggler.rank] = max(added_up, measured)
        return self._costs[straggler.rank]

    def _is_news(self, straggler: Straggler, cost: float) -> bool:
        reported_phase, reported_cost = self._reported.get(straggler.rank, (None, 0.0))
        return reported_phase != straggler.phase or cost > _WORTH_REPEATING * reported_cost
