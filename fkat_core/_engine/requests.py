"""Requests to a live run, and what each does: stop, profile, tags, shared values and stack dumps."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core._bridge import Bridge
from fkat_core._cluster.agreement import Agreement, Message
from fkat_core._cluster.ranks import Place
from fkat_core._engine.progress import Progress
from fkat_core._engine.scheduler import Scheduler
from fkat_core._events import Stop
from fkat_core._plugins.manager import Plugins
from fkat_core._store import mailbox
from fkat_core._store.record import Record
from fkat_core._system.data_workers import busy_workers
from fkat_core._system.shared_state import SharedState
from fkat_core._system.signals import Signals
from fkat_core._system.stacks import format_stack, stack_of
from fkat_core._system.timers import Timers
from fkat_core._text.messages import unknown

_POLL_INTERVAL = 0.2
_POLL_INTERVAL_ALONE = 0.5
_STACKS_PATIENCE = 2.5
_LONGEST_TRACKER_TAG = 10_000


class Requests:
    """Takes requests from the `fkat` command, signals, trackers and plugins, and has every rank act on them."""

    def __init__(
        self,
        place: Place,
        run_number: int,
        progress: Progress,
        record: Record,
        shared: SharedState,
        plugins: Plugins,
        scheduler: Scheduler,
    ) -> None:
        self.stop_heard: Stop | None = None
        self.agreement = Agreement(place, run_number, self._heard, record.writer.warn)
        self.signals = Signals(shared, self.request_stop)
        self._place = place
        self._progress = progress
        self._record = record
        self._plugins = plugins
        self._scheduler = scheduler
        self._began = time.time()
        self._tracker_tags: dict[str, dict[str, str]] = {}
        self._stacks_wanted: list[str] = []
        self._stacks_awaited: list[tuple[str, Path, float]] = []

    def start(self, timers: Timers) -> None:
        self.timer = timers.start("requests", _POLL_INTERVAL, self._poll, own_thread=False)
        self.agreement.wake = self.timer.trigger
        self.agreement.poll()

    def driven_by(self, bridge: Bridge) -> None:
        self.signals.is_frameworks = bridge.is_frameworks_handler
        self.agreement.alone = bridge.single_process or self._place.world_size == 1

    @property
    def is_terminating(self) -> bool:
        """This rank or another has had SIGTERM."""
        heard = self.stop_heard.signal if self.stop_heard else None
        return "SIGTERM" in (self.signals.caught, heard)

    def request_stop(self, reason: str, signal: str | None = None) -> None:
        """Ask all ranks to stop, unless this rank already knows of a stop. It is safe in a signal handler."""
        if self.stop_heard is None:
            now = self._progress.activity()
            self.stop_heard = Stop(reason, self._place.rank, signal, now.step, now.stage)
            heard = {"heard_at": now.step, "heard_in": now.stage}
            self.agreement.submit({"kind": "stop", "reason": reason, "signal": signal, **heard})

    def tracker_has(self, sink: str, tags: Mapping[str, str]) -> None:
        """Take a tracker's current tags, and send all ranks the changes. A tag deleted there is switched off."""
        before = self._tracker_tags.get(sink, {})
        now = {name: value for name, value in tags.items() if len(value) < _LONGEST_TRACKER_TAG}
        self._tracker_tags[sink] = now
        changed = dict.fromkeys(before.keys() - now.keys(), "false")
        changed |= {name: value for name, value in now.items() if before.get(name) != value}
        # What we sent comes back, possibly after we have set a newer value.
        news = {name: value for name, value in changed.items() if not self._record.is_echo(name, value)}
        if news:
            self.agreement.submit({"kind": "tags", "tags": news, "from_tracker": True})
            self.agreement.wake()

    def _poll(self) -> None:
        if self._place.local_rank == 0:
            self._read_mailbox()
        self.agreement.poll()
        while self._stacks_wanted:
            self.agreement.post(self._stacks_wanted.pop(), self._own_stack())
        self._answer_stacks()
        self.timer.interval = self._interval()

    def _read_mailbox(self) -> None:
        for request, answer in mailbox.take(self._record.writer.folder.parents[2], self._began):
            try:
                reply = self._accept(request, answer)
            except (KeyError, TypeError, ValueError, AttributeError) as problem:
                reply = {"error": str(problem)}
            if reply:
                mailbox.answer(answer, reply)

    def _interval(self) -> float:
        """Return the seconds until the next poll.

        It is short while ranks may be waiting. Otherwise the store gets at most about 2,000 calls a second.
        """
        if self.agreement.counting or self._stacks_awaited:
            return max(0.01, self._place.world_size / 5000)
        if self._place.world_size == 1:
            return _POLL_INTERVAL_ALONE  # nobody waits for its vote
        return max(_POLL_INTERVAL, self._place.world_size / 2000)

    def _heard(self, message: Message) -> None:
        """Do the part of a message that needs no step boundary, so that it is done even if training is stuck."""
        match message["kind"]:
            case "stop":
                self.stop_heard = self.stop_heard or _to_stop(message)
            case "tags":
                mine = message["rank"] == self._place.rank
                self._record.add_tags(message["tags"], from_tracker=message.get("from_tracker") or not mine)
            case "shared":
                self._record.shared[message["key"]] = message["value"]
                self._plugins.call("on_shared", key=message["key"], value=message["value"])
            case "stacks":
                self._stacks_wanted.append(message["key"])

    def act(self) -> Stop | None:
        """Apply the messages that are due, and return the stop if one is among them.

        The training thread calls it after the same step on every rank. It waits while a vote is being counted.
        """
        stop = None
        for message in self.agreement.at_boundary():
            match message["kind"]:
                case "stop":
                    stop = stop or _to_stop(message)
                case "tags":
                    self._scheduler.set_tags(message["tags"])
                case "profile" if message["ranks"] is None or self._place.rank in message["ranks"]:
                    self._scheduler.request(message["plugin"], message["steps"], {}, urgent=True)
        return stop

    def _accept(self, request: dict[str, Any], answer: Path) -> dict[str, Any] | None:
        """Pass a command's request on to the ranks. Returns the reply, unless that comes later."""
        match request["kind"]:
            case "stop":
                bridge = self._progress.bridge
                if bridge and not bridge.can_stop:
                    raise ValueError(f"the {bridge.name} bridge cannot stop this job cleanly")
                self.request_stop("fkat stop")
            case "profile":
                self._request_profile(str(request["plugin"]), int(request["steps"]), request["ranks"])
            case "tags":
                tags = {str(name): str(value) for name, value in request["tags"].items()}
                self.agreement.submit({"kind": "tags", "tags": tags})
            case "stacks":
                self.agreement.submit({"kind": "stacks", "key": answer.stem})
                self._stacks_awaited.append((answer.stem, answer, time.monotonic() + _STACKS_PATIENCE))
                return None
            case kind:
                raise ValueError(f"this run's fkat does not know the request {kind!r}")
        acts_on_stop = any(plugin.implements("on_stop") for plugin in self._plugins.active())
        return {"step": self._progress.activity().step, "acts_on_stop": acts_on_stop}

    def _request_profile(self, plugin: str, steps: int, ranks: list[int] | None) -> None:
        if plugin not in self._scheduler.names:
            raise ValueError(f"in this run, {unknown('profiler', plugin, self._scheduler.names)}")
        if ranks is not None and max(ranks) >= self._place.world_size:
            raise ValueError(f"there is no rank {max(ranks)}: the last is {self._place.world_size - 1}")
        self.agreement.submit({"kind": "profile", "plugin": plugin, "steps": max(steps, 1), "ranks": ranks})

    def _own_stack(self) -> dict[str, Any]:
        activity = self._progress.activity()
        stack = format_stack(stack_of(activity.thread))
        stack += "".join(worker.text for worker in busy_workers(self._record.writer.folder, os.getpid()))
        return {"stage": activity.stage, "step": activity.step, "phase": activity.phase, "stack": stack}

    def _answer_stacks(self) -> None:
        for awaited in list(self._stacks_awaited):
            key, answer, deadline = awaited
            stacks = self.agreement.collect(key)
            have_all_answered = len({*stacks, self._place.rank}) == self._place.world_size
            if have_all_answered or time.monotonic() > deadline:
                stacks[self._place.rank] = stacks.get(self._place.rank) or self._own_stack()
                self._stacks_awaited.remove(awaited)
                mailbox.answer(answer, {"stacks": stacks})


def _to_stop(message: Message) -> Stop:
    return Stop(message["reason"], message["rank"], message["signal"], message["heard_at"], message["heard_in"])
