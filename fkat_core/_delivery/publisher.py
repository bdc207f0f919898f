"""Delivers one process's record to the sinks, each on its own thread.

There is no queue: a sink reads the run folder at its own pace, and a cursor on disk says how far it has
come. So memory is bounded, and another process can take over where a dead one left off.
"""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from fkat_core._events import Crash, Finding
from fkat_core._plugins.guard import Plugin, Plugins
from fkat_core._store import layout, process
from fkat_core._store.events import from_event
from fkat_core._store.writer import Writer
from fkat_core._system.files import write_atomically
from fkat_core._system.threads import start_thread
from fkat_core._text.messages import NoDestination, Rejected, StandAside, describe, say

Cursor = tuple[int, int]  # a segment, and an offset in it
TagListener = Callable[[str, Mapping[str, str]], None]

_BATCH = 500
_PAUSE, _MAX_PAUSE = 1.0, 10.0
_HOOKS = {
    "tags": "publish_tags",
    "artifact": "publish_artifact",
    "finding": "publish_finding",
    "crash": "on_crash",
    "recovered": "on_recover",
}
_SHARES_CURSOR = {"on_recover": "on_crash"}  # so that they come in order


class Delivery:
    """One sink's progress."""

    def __init__(self, sink: Plugin, writer: Writer, rank: int, already_done: bool, withheld: Collection[str]) -> None:
        self.sink = sink
        self.problem: str | None = None
        self.caught_up = threading.Event()
        self.is_complete = False
        self.retry_after = 0.0
        self.why_no_destination: str | None = None
        self._writer = writer
        self._rank = rank
        hooks = filter(sink.implements, ("publish_metrics", *_HOOKS.values()))
        self._hooks = list(dict.fromkeys(_SHARES_CURSOR.get(hook, hook) for hook in hooks))
        self._withheld = withheld if sink.is_tracker else ()
        self._file = writer.folder / layout.DELIVERED / sink.name
        self._cursors: dict[str, Cursor] = {}
        try:
            saved = self._saved_cursors()
            self._cursors = {hook: (int(index), int(offset)) for hook, (index, offset) in saved.items()}
        except (OSError, ValueError, TypeError, KeyError):
            if already_done:
                self._hooks = []
            else:
                self._save()

    def deliver(self) -> bool:
        """Try once to deliver all that is waiting. One hook's failure does not hold up the others."""
        self.problem, self.retry_after = None, 0.0
        if self.why_no_destination:
            self.why_no_destination = None
            if not self._attempt(self._offer, "flush_sink", {}):  # which is cheaper than reading the record again
                return False
        results = [self._attempt(self._deliver, hook) for hook in self._hooks if not self.retry_after]
        return not self.retry_after and self._attempt(self._offer, "flush_sink", {}) and all(results)

    def read_tags(self) -> Mapping[str, str] | None:
        found = []
        self._attempt(lambda: found.append(self.sink.call("read_tags")))
        return found[0] if found else None

    def finish(self) -> None:
        self._attempt(self.sink.call, "on_finish")

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()
            self._file.parent.rmdir()

    def set_aside(self) -> None:
        """Move the cursors into the record, as their file says that the process is still delivering."""
        self._writer.event("set_aside", sink=self.sink.name, cursors=self._cursors)
        self.forget()

    def _saved_cursors(self) -> dict[str, Any]:
        if not self._file.exists():
            for event in reversed(process.Process(self._writer.folder).events("set_aside")):
                if event["sink"] == self.sink.name:
                    return dict(event["cursors"])
        return layout.decode(self._file.read_bytes())

    def _attempt(self, function: Callable[..., object], *arguments: object) -> bool:
        try:
            function(*arguments)
        except StandAside as reason:
            if isinstance(reason, NoDestination):
                self.why_no_destination = str(reason) or "it has no destination"
            if str(reason):
                self._writer.warn(f"{self.sink.name}: {reason}")
        except (Exception, SystemExit) as error:
            self.problem = describe(error)[:500]
            self.retry_after = max(self.retry_after, getattr(error, "retry_after", None) or 0)
            self._writer.blame(
                self.sink.name,
                f"cannot deliver ({self.problem}). It keeps trying, and the run folder keeps everything "
                "for `fkat sync`.",
                error,
            )
        else:
            return True
        return False

    def _offer(self, hook: str, arguments: Mapping[str, object]) -> None:
        try:
            self.sink.call(hook, **arguments)
        except Rejected as refusal:
            self._writer.warn(f"{self.sink.name}: refused for good, and kept in the run folder only: {refusal}")

    def _deliver(self, hook: str) -> None:
        buffers = self.sink.implements("flush_sink")
        while batch := list(itertools.islice(self._waiting(hook), _BATCH)):
            try:
                for called, arguments, cursor in batch:
                    if arguments is not None and called not in self._withheld:
                        self._offer(called, arguments)
                    if not buffers:
                        self._cursors[hook] = cursor
                if any(arguments is not None for _, arguments, _ in batch):
                    self._offer("flush_sink", {})
                self._cursors[hook] = batch[-1][2]
            finally:
                self._save()

    def _waiting(self, hook: str) -> Iterator[tuple[str, dict[str, object] | None, Cursor]]:
        index, offset = self._cursors.get(hook, (0, 0))
        with contextlib.suppress(FileNotFoundError):
            if hook != "publish_metrics":
                for event, end in layout.read_lines(self._writer.folder / layout.EVENTS_FILE, offset):
                    called = _HOOKS.get(event["event"], "") if event and process.is_sound(event) else ""
                    is_wanted = _SHARES_CURSOR.get(called, called) == hook
                    yield called, self._arguments(event) if event and is_wanted else None, (0, end)
                return
            for path in layout.segments(self._writer.folder, layout.METRICS):
                if (segment := layout.segment_index(path)) >= index:
                    for line, end in layout.read_lines(path, offset if segment == index else 0):
                        metrics = process.to_metrics(line, self._rank)
                        yield hook, {"metrics": metrics} if metrics else None, (segment, end)

    def _arguments(self, event: dict[str, Any]) -> dict[str, object] | None:
        match event["event"]:
            case "tags":
                return None if event.get("from_tracker") else {"tags": event["tags"]}
            case "finding":
                return {"finding": from_event(Finding, event)}
            case "recovered":
                return None if event.get("cause") == "idle" else {}
            case "crash":
                return {"crash": from_event(Crash, event)}
        if event.get("to_trackers") is False and self.sink.is_tracker:
            return None
        artifact = process.to_artifact(event, self._writer.folder.parents[2], self._rank)
        return {"artifact": artifact} if artifact and artifact.path.is_file() else None

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(exist_ok=True)
            write_atomically(self._file, layout.encode(self._cursors))


class Publisher:
    def __init__(
        self, writer: Writer, rank: int, plugins: Plugins, patience: float, not_for_trackers: Collection[str]
    ) -> None:
        self.tag_interval: float | None = None
        self._writer = writer
        self._rank = rank
        self._plugins = plugins
        self._patience = patience
        self._not_for_trackers = not_for_trackers  # hooks
        self._closing = threading.Event()
        self._last_round = threading.Event()
        self._deadline = float("inf")
        self._finishes = True
        self._forgets = True
        self._on_tags: TagListener | None = None
        self._jitter = random.Random()  # the job's own random stream is not ours to draw from
        self._threads: dict[Delivery, threading.Thread] = {}

    def watch_tags(self, seconds: float) -> None:
        self.tag_interval = min(seconds, self.tag_interval or seconds)

    def start(self, done: Collection[str] = (), on_tags: TagListener | None = None) -> None:
        """`done` are the sinks that have had everything, unless they left a cursor. `on_tags` gets trackers' tags."""
        self._on_tags = on_tags
        for sink in self._plugins.sinks():
            self.add(sink, already_done=sink.name in done)

    def add(self, sink: Plugin, already_done: bool = False) -> None:
        delivery = Delivery(sink, self._writer, self._rank, already_done, self._not_for_trackers)
        self._threads[delivery] = start_thread(sink.name, self._work, delivery, self._on_tags)

    def close(self, finishes: bool = True, forgets: bool = True) -> dict[str, str]:
        """Deliver the rest. Returns, by sink, why something is still missing."""
        begun = time.monotonic()
        self._deadline, self._finishes = begun + self._patience, finishes
        self._forgets = forgets
        self._closing.set()
        soon = begun + min(1, self._patience / 2)
        if slow := [one.sink.name for one in self._threads if not one.caught_up.wait(soon - time.monotonic())]:
            say(f"waiting up to {self._patience:g} s for delivery to {', '.join(slow)}.")
        # Sinks write to the record too, so a mirror is complete only after a round that follows theirs.
        for delivery in self._threads:
            delivery.caught_up.wait(begun + 0.8 * self._patience - time.monotonic())
        self._last_round.set()
        for thread in self._threads.values():
            thread.join(max(self._deadline - time.monotonic(), 0))
        missing = {}
        for delivery in self._threads:
            if delivery.why_no_destination:
                missing[delivery.sink.name] = delivery.why_no_destination
            elif not delivery.is_complete:
                problem = missing[delivery.sink.name] = delivery.problem or f"not done after {self._patience:g} s"
                self._writer.blame(delivery.sink.name, f"{problem}. `fkat sync` delivers the rest from the run folder.")
            elif forgets:
                delivery.forget()
        return missing

    def _work(self, delivery: Delivery, on_tags: TagListener | None) -> None:
        pause, read_tags_at, tag_interval = _PAUSE, 0.0, self.tag_interval if on_tags else None
        while not self._closing.wait(max(min(pause, tag_interval or pause), delivery.retry_after)):
            if not delivery.sink.active:
                break
            pause = _PAUSE if delivery.deliver() or not delivery.problem else min(2 * pause, _MAX_PAUSE)
            if on_tags and tag_interval and not delivery.retry_after and time.monotonic() >= read_tags_at:
                read_tags_at = time.monotonic() + tag_interval * self._jitter.uniform(0.8, 1.0)
                if (tags := delivery.read_tags()) is not None:
                    on_tags(delivery.sink.name, tags)
        complete = self._insist(delivery)
        delivery.caught_up.set()
        self._last_round.wait()
        complete = complete and self._insist(delivery)
        if self._finishes:
            delivery.finish()
        delivery.is_complete = complete and not delivery.problem

    def _insist(self, delivery: Delivery) -> bool:
        """Back off until the deadline."""
        pause = 0.1
        while delivery.sink.active and time.monotonic() + delivery.retry_after < self._deadline:
            time.sleep(delivery.retry_after)
            if delivery.deliver():
                return True
            if delivery.why_no_destination:
                if self._forgets:
                    delivery.set_aside()
                return False
            pause = min(2 * pause, _PAUSE * 2) if delivery.problem else 0.2
            time.sleep(pause)
        return False
