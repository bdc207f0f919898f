"""What the messages between ranks mean: stop, profile, tags, shared values and stack dumps."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import _mailbox
from fkat_core._control import Control, Message
from fkat_core._driver import Driver
from fkat_core._events import Stop
from fkat_core._messages import unknown
from fkat_core._ranks import Place
from fkat_core._record import Record
from fkat_core._scheduler import Scheduler
from fkat_core._stacks import current_frames, format_stack, frames_of
from fkat_core._store.writer import Writer

POLL_INTERVAL = 0.2
_POLL_INTERVAL_ALONE = 0.5
_STACKS_PATIENCE = 1.5


class Steering:
    def __init__(
        self,
        place: Place,
        control: Control,
        driver: Driver,
        scheduler: Scheduler,
        record: Record,
        writer: Writer,
    ) -> None:
        self.stop_heard: Stop | None = None
        self._place = place
        self._control = control
        self._driver = driver
        self._scheduler = scheduler
        self._record = record
        self._writer = writer
        self._began = time.time()
        self._tracker_tags: dict[str, dict[str, str]] = {}
        self._stacks_wanted: list[str] = []
        self._stacks_awaited: list[tuple[str, Path, float]] = []

    def request_stop(self, reason: str, signal: str | None = None) -> None:
        """Safe in a signal handler."""
        if self.stop_heard is None:
            now = self._driver._activity()
            self.stop_heard = Stop(reason, self._place.rank, signal, now.step, now.stage)
            heard = {"heard_at": now.step, "heard_in": now.stage}
            self._control.submit({"kind": "stop", "reason": reason, "signal": signal, **heard})

    def tracker_has(self, sink: str, tags: Mapping[str, str]) -> None:
        """Pass on what has changed at a tracker. A tag that has been deleted there is switched off."""
        before = self._tracker_tags.get(sink, {})
        now = self._tracker_tags[sink] = {name: value for name, value in tags.items() if len(value) < 10_000}
        changed = dict.fromkeys(before.keys() - now.keys(), "false")
        changed |= {name: value for name, value in now.items() if before.get(name) != value}
        # What we sent comes back, possibly after we have set a newer value.
        if news := {name: value for name, value in changed.items() if not self._record.is_echo(name, value)}:
            self._control.submit({"kind": "tags", "tags": news, "from_tracker": True})

    def poll(self) -> None:
        """On the control thread."""
        if self._place.local_rank == 0:
            for request, answer in _mailbox.take(self._writer.run_folder, self._began):
                try:
                    if reply := self._accept(request, answer):
                        _mailbox.answer(answer, reply)
                except (KeyError, TypeError, ValueError, AttributeError) as problem:
                    _mailbox.answer(answer, {"error": str(problem)})
        self._control.poll()
        while self._stacks_wanted:
            self._control.post(self._stacks_wanted.pop(), self._own_stack())
        self._answer_stacks()

    @property
    def interval(self) -> float:
        """Quick while ranks may be waiting. Otherwise the store gets at most about 2,000 calls a second."""
        if self._control.counting or self._stacks_awaited:
            return max(0.01, self._place.world_size / 5000)
        if self._place.world_size == 1:
            return _POLL_INTERVAL_ALONE  # nobody waits for its vote
        return max(POLL_INTERVAL, self._place.world_size / 2000)

    def heard(self, message: Message) -> None:
        """At once, even if training is stuck."""
        match message["kind"]:
            case "stop":
                self.stop_heard = self.stop_heard or _to_stop(message)
            case "tags":
                mine = message["rank"] == self._place.rank
                self._record.add_tags(message["tags"], from_tracker=message.get("from_tracker") or not mine)
            case "shared":
                self._record.shared[message["key"]] = message["value"]
            case "stacks":
                self._stacks_wanted.append(message["key"])

    def act(self) -> Stop | None:
        """On the training thread, after the same step on every rank."""
        stop = None
        for message in self._control.at_boundary():
            match message["kind"]:
                case "stop":
                    stop = stop or _to_stop(message)
                case "tags":
                    self._scheduler.set_tags(message["tags"])
                case "profile" if message["ranks"] is None or self._place.rank in message["ranks"]:
                    self._scheduler.request(message["plugin"], message["steps"], {}, urgent=True)
        return stop

    def _accept(self, request: dict[str, Any], answer: Path) -> dict[str, Any] | None:
        match request["kind"]:
            case "stop":
                bridge = self._driver.bridge
                if bridge and not bridge.can_stop:
                    raise ValueError(f"the {bridge.name} bridge cannot stop this job cleanly")
                self.request_stop("fkat stop")
            case "profile":
                plugin, steps, ranks = str(request["plugin"]), int(request["steps"]), request["ranks"]
                if plugin not in self._scheduler.names:
                    raise ValueError(f"in this run, {unknown('profiler', plugin, self._scheduler.names)}")
                if ranks is not None and max(ranks) >= self._place.world_size:
                    raise ValueError(f"there is no rank {max(ranks)}: the last is {self._place.world_size - 1}")
                self._control.submit({"kind": "profile", "plugin": plugin, "steps": max(steps, 1), "ranks": ranks})
            case "tags":
                self._control.submit({"kind": "tags", "tags": {str(k): str(v) for k, v in request["tags"].items()}})
            case "stacks":
                self._control.submit({"kind": "stacks", "key": answer.stem})
                self._stacks_awaited.append((answer.stem, answer, time.monotonic() + _STACKS_PATIENCE))
                return None
            case kind:
                raise ValueError(f"this run's fkat does not know the request {kind!r}")
        return {"step": self._driver._activity().step}

    def _own_stack(self) -> dict[str, Any]:
        activity = self._driver._activity()
        stack = format_stack(frames_of(current_frames().get(activity.thread)))
        return {"stage": activity.stage, "step": activity.step, "phase": activity.phase, "stack": stack}

    def _answer_stacks(self) -> None:
        for awaited in list(self._stacks_awaited):
            key, answer, deadline = awaited
            stacks = self._control.collect(key) | {self._place.rank: self._own_stack()}
            if len(stacks) == self._place.world_size or time.monotonic() > deadline:
                self._stacks_awaited.remove(awaited)
                _mailbox.answer(answer, {"stacks": stacks})


def _to_stop(message: Message) -> Stop:
    return Stop(message["reason"], message["rank"], message["signal"], message["heard_at"], message["heard_in"])
