"""Saves the evidence from a timer, and brings what the ranks have seen together on rank 0.

That goes through torch.distributed's store, as each node may have a run folder of its own.
"""

import threading
from collections import defaultdict
from typing import Any

import attrs

from fkat_audit._evidence.comparison import compare
from fkat_audit._evidence.replica import Replica
from fkat_audit._facts import LearningInEval, RankGroup
from fkat_audit._judge import own_findings
from fkat_audit._notebook import Notebook
from fkat_core import Run
from fkat_torch.ranks import Posts, has_peers

_INTERVAL = 2.0
_LOOKS = 3  # that rank 0 takes at the others' posts, after each audit of its own
_IDLE_LOOKS_EVERY = 30  # intervals
_PATIENCE = 3.0  # seconds that rank 0 waits for the others' last posts


class Exchange:
    """Owns the notebook and saves it. On rank 0 it also compares the ranks, and takes over the others' findings."""

    def __init__(self, run: Run) -> None:
        self.notebook = Notebook(run)
        self._run = run
        self._posts = Posts(run, "audit")
        self._lock = threading.Lock()
        self._replica: Replica | None = None
        self._groups: dict[tuple[str, int, int], RankGroup] = {}
        self._passed_on: dict[str, dict[str, Any]] = {}
        self._is_shared = False
        self._has_news = False
        self._looks = 0
        self._intervals = 0
        self._timer = run.every(_INTERVAL, self._on_timer, own_thread=False)

    def begin_training(self) -> None:
        with self._lock:
            self._posts.begin_round()
            self._replica = None
            self._groups = {}
            self._passed_on = {}
            self._is_shared = has_peers(self._run)
            speaks_for_itself = self._run.rank == 0 or not self._is_shared
            self.notebook.begin_training(speaks_for_itself)

    def post(self, replica: Replica | None) -> None:
        """Have the timer save the notebook and share this rank's record, as an audit is over."""
        self._replica = replica
        self._has_news = True
        if self._is_shared or self._run.trials.number <= 1:  # a short trial would be saved and judged twice
            self._timer.trigger()

    def conclude(self, waits: bool) -> None:
        """Exchange the last posts and save. Call it as training ends, while the ranks can still reach each other."""
        with self._lock:
            if self._is_shared and has_peers(self._run):
                self._post(is_last=True)
                if self._run.rank == 0:
                    patience = _PATIENCE if waits else 0.0
                    posts = self._posts.collect_when(lambda post: post["is_last"], patience)
                    self._take_in(posts, is_last=waits)
            elif self._is_shared:
                self.notebook.note(speaks_for_itself=True)
            self._is_shared = False
            self.notebook.save()

    def _on_timer(self) -> None:
        with self._lock:
            self._intervals += 1
            if self._is_shared:
                self._exchange()
            self.notebook.save()

    def _exchange(self) -> None:
        if self._has_news:
            self._post(is_last=False)
            self._looks = _LOOKS
        if self._run.rank == 0 and (self._looks or self._intervals % _IDLE_LOOKS_EVERY == 0):
            self._looks = max(self._looks - 1, 0)
            self._take_in(self._posts.collect(), is_last=False)

    def _post(self, is_last: bool) -> None:
        self._has_news = False
        training = self.notebook.training
        findings = own_findings(training, self._run.rank) if self._run.rank else []
        parts = training.learning_in_eval
        in_eval = next((part for part in parts if part.is_all_that_learns), None)
        post = {
            "is_last": is_last,
            "step": self._run.step,
            "replica": self._replica,
            "findings": [attrs.asdict(finding) for finding in findings],
            "in_eval": in_eval._asdict() if in_eval else None,
            "lines": [line for line in training.lines if in_eval and line[0] == in_eval.line],
        }
        self._posts.post(post)

    def _take_in(self, posts: dict[int, Any], is_last: bool) -> None:
        self._compare_groups(posts, is_last)
        self._choose_findings(posts, is_last)
        self.notebook.note(
            groups=list(self._groups.values()),
            passed_on=list(self._passed_on.values()),
        )

    def _compare_groups(self, posts: dict[int, Any], is_last: bool) -> None:
        members: dict[tuple[str, int, int], dict[int, Replica]] = defaultdict(dict)
        in_eval = {}
        for rank, post in sorted(posts.items()):
            self.notebook.add_lines(post["lines"])
            if post["in_eval"]:
                in_eval[rank] = LearningInEval(**post["in_eval"])
            replica = post["replica"]
            if replica and replica["kind"] != "other":
                first_rank, size = replica["group"]
                members[replica["kind"], first_rank, size][rank] = replica
        for name, replicas in members.items():
            _, _, size = name
            if size < 2 or len(replicas) != size:
                continue
            is_over = is_last and all(posts[rank]["is_last"] for rank in replicas)
            group = compare(replicas, in_eval, is_over)
            # Ranks remember only their first audits and their latest, and may have none of the latter in common.
            if name not in self._groups or group.steps[-1:] >= self._groups[name].steps[-1:]:
                self._groups[name] = group

    def _choose_findings(self, posts: dict[int, Any], is_last: bool) -> None:
        """For each fault that rank 0 does not have itself, pass on the finding of the lowest rank."""
        posted = []
        for _, post in sorted(posts.items()):
            posted += [(post["step"], finding) for finding in post["findings"]]
        own = set()
        if posted:
            own = {finding.key for finding in own_findings(self.notebook.training, 0)}
        chosen: dict[str, dict[str, Any]] = {}
        for step, finding in posted:
            before = self._passed_on.get(finding["key"])
            if before:
                is_chosen = before["rank"] == finding["rank"]
            else:  # rank 0 gets the chance to find the same by itself
                is_chosen = finding["key"] not in own and (is_last or step < self._run.step)
            if is_chosen:
                chosen.setdefault(finding["key"], finding)
        self._passed_on = chosen
