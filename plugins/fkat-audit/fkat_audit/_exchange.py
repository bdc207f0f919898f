"""Gets findings into the record, off the training thread. Rank 0 compares the ranks, and says each thing once."""

import threading
from collections import defaultdict, deque
from typing import Any

import attrs

from fkat_audit._checks.replicas_diverged import judge_replicas
from fkat_audit._checks.shared_batches import judge_batches
from fkat_audit._evidence.replica import Replica
from fkat_audit._report import located
from fkat_core import Finding, Frame, Run
from fkat_torch.ranks import Posts, has_peers

_INTERVAL = 2.0
_LOOKS = 3  # rank 0's, at the others' posts, after each audit of its own
_IDLE_LOOKS_EVERY = 30
_PATIENCE = 3.0  # rank 0's, for the others' last posts


class Exchange:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._posts = Posts(run, "audit")
        self._lock = threading.Lock()
        self._heard: set[str | None] = set()
        self._said: set[str | None] = set()
        self._waiting: deque[tuple[Finding, Frame | None]] = deque()
        self._passed_on: list[dict[str, Any]] = []
        self._replica: Replica | None = None
        self._is_shared = self._has_news = False
        self._trial = self._looks = self._ticks = 0
        self._timer = run.every(_INTERVAL, self._tick, own_thread=False)

    def begin_training(self) -> None:
        with self._lock:
            if self._trial != self._run.trials.number:  # another model has faults of its own
                self._trial, self._heard, self._said, self._passed_on = self._run.trials.number, set(), set(), []
            self._posts.begin_round()
            self._replica, self._is_shared = None, has_peers(self._run)

    def report(self, finding: Finding, frame: Frame | None) -> None:
        if finding.key not in self._heard:
            self._heard.add(finding.key)
            self._waiting.append((finding, frame))
            self._timer.trigger()

    def post(self, replica: Replica) -> None:
        self._replica, self._has_news = replica, True
        self._timer.trigger()

    def conclude(self, waits: bool) -> None:
        """At the end of training, while the ranks can still reach each other."""
        with self._lock:
            self._is_shared &= has_peers(self._run)
            self._flush()
            if not self._is_shared:
                return
            self._is_shared = False
            self._post(is_last=True)
            if self._run.rank == 0:
                posts = self._posts.collect_when(lambda post: post["is_last"], _PATIENCE * waits)
                self._judge(posts, is_last=waits)

    def _tick(self) -> None:
        with self._lock:
            self._ticks += 1
            self._flush()
            if not self._is_shared:
                return
            if self._has_news:
                self._post(is_last=False)
                self._looks = _LOOKS
            if self._run.rank == 0 and (self._looks or self._ticks % _IDLE_LOOKS_EVERY == 0):
                self._looks = max(self._looks - 1, 0)
                self._judge(self._posts.collect(), is_last=False)

    def _flush(self) -> None:
        while self._waiting:
            finding, frame = self._waiting.popleft()
            finding = located(attrs.evolve(finding, rank=self._run.rank), frame)
            if self._is_shared and self._run.rank:
                self._passed_on.append(attrs.asdict(finding))
                self._has_news = True
            else:
                self._say(finding)

    def _say(self, finding: Finding, frame: Frame | None = None) -> None:
        if finding.key not in self._said:
            self._said.add(finding.key)
            self._run.add_finding(located(finding, frame))

    def _post(self, is_last: bool) -> None:
        self._has_news = False
        post = {"is_last": is_last, "step": self._run.step}
        self._posts.post(post | {"replica": self._replica, "findings": self._passed_on})

    def _judge(self, posts: dict[int, Any], is_last: bool) -> None:
        groups: dict[tuple[str, int, int], dict[int, Replica]] = defaultdict(dict)
        for rank, post in sorted(posts.items()):
            if is_last or post["step"] < self._run.step:  # rank 0 gets the chance to find the same by itself
                for finding in post["findings"]:
                    self._say(Finding(**finding))
            if (replica := post["replica"]) and replica["kind"] != "other":
                groups[replica["kind"], *replica["group"]][rank] = replica
        for (_, _, size), group in groups.items():
            if 1 < len(group) == size:
                is_over = is_last and all(posts[rank]["is_last"] for rank in group)
                judge_replicas(group, is_over, self._say)
                judge_batches(group, is_over, self._say)
