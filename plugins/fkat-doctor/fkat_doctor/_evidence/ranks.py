"""Every rank posts where its time goes, and rank 0 keeps what it collects."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fkat_core import Run
from fkat_doctor._evidence.steps import StepTime
from fkat_doctor._limits import MOST_SUSPECTS
from fkat_doctor._pace import SLOWEST
from fkat_doctor._record.spans import PLACES_KEPT, Span, joined, without_slowest
from fkat_doctor._record.training import RankProfile
from fkat_torch.ranks import Posts

_RANKS_KEPT = 32


class Ranks:
    """Exchanges the ranks' accounts of their time. On rank 0, `profiles` has those that are worth comparing."""

    def __init__(self, run: Run) -> None:
        self.profiles: dict[int, RankProfile] = {}
        self._run = run
        self._posts = Posts(run, "doctor")
        self._stride = math.ceil(run.world_size / _RANKS_KEPT)

    def exchange(
        self,
        spans: Sequence[Span],
        latest: Iterable[StepTime],
        stages: tuple[int, ...],
        waits: bool,
    ) -> None:
        """Post this rank's profile. With `waits`, rank 0 gives the others a moment to post at this step."""
        run = self._run
        if run.world_size == 1 or run.crash:  # after a crash, the store may not answer
            return
        sampled = [index for index, span in enumerate(spans) if span.sampled]
        post: dict[str, Any] = {"step": run.step}
        if sampled:
            usual = joined(without_slowest(spans[: sampled[-1] + 1]))
            usual.sampled.keep_costliest(PLACES_KEPT)
            times = _times_of(latest) if run.rank % self._stride == 0 else []
            profile = RankProfile(usual, times, stages)
            work = usual.own_work(has_unmarked_waits=not usual.phases.get("wait"))
            post |= {"work": work.seconds, "stages": stages, "profile": profile.as_data()}
        self._posts.post(post)
        if run.rank == 0:
            patience = SLOWEST if waits else 0
            posts = self._posts.collect_when(lambda post: post["step"] >= run.step, patience)
            self._keep({rank: post for rank, post in posts.items() if "profile" in post})

    def _keep(self, posts: dict[int, dict[str, Any]]) -> None:
        """Keep the slowest ranks, an even choice of the rest, and the quickest of each stage of a pipeline."""
        slowest_first = sorted(posts, key=lambda rank: -posts[rank]["work"])
        quickest = {}
        for rank in slowest_first:
            stages = tuple(posts[rank]["stages"])
            if stages:
                quickest[stages] = rank
        chosen = {*slowest_first[:MOST_SUSPECTS], *quickest.values()}
        kept = (rank for rank in sorted(posts) if rank in chosen or rank % self._stride == 0)
        self.profiles = {rank: RankProfile.read(posts[rank]["profile"]) for rank in kept}


def _times_of(latest: Iterable[StepTime]) -> list[list[float]]:
    """Return a row for each step: its number, its seconds, its own work and its wait for other ranks.

    If no plugin marks the waits, a rank's own work is known only up to the backward pass.
    """
    steps = list(latest)
    marks_waits = any(step.wait for step in steps)
    rows = []
    for step in steps:
        own = step.own if marks_waits else step.input + step.forward
        rows.append([round(value, 4) for value in (step.number, step.seconds, own, step.wait)])
    return rows
