"""Feeds one sink from the run folder, and keeps the cursors that say how far it has come."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from fkat_core._events import Crash, Finding
from fkat_core._plugins.guard import Plugin
from fkat_core._store import layout, process
from fkat_core._store.events import from_event
from fkat_core._store.writer import Writer
from fkat_core._system.files import write_atomically
from fkat_core._text.messages import NoDestination, Rejected, StandAside, describe

Cursor = tuple[int, int]  # a segment, and an offset in it

_BATCH = 500
_HOOKS = {
    "tags": "publish_tags",
    "artifact": "publish_artifact",
    "finding": "publish_finding",
    "withdrawn": "publish_withdrawal",
    "crash": "on_crash",
    "recovered": "on_recover",
}
_SHARES_CURSOR = {"on_recover": "on_crash", "publish_withdrawal": "publish_finding"}  # so that they come in order


class _Entry(NamedTuple):
    """A line of the record, and the cursor just past it. `arguments` is None if the line is not to be delivered."""

    hook: str
    arguments: dict[str, object] | None
    cursor: Cursor


class Delivery:
    """Calls one sink's hooks with what it has not had yet. Each hook has a cursor of its own."""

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
        self.problem = None
        self.retry_after = 0.0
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
        """Move the cursors from their file into the journal, as that file means that delivery is still going on."""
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
        while batch := list(itertools.islice(self._waiting(hook), _BATCH)):
            try:
                self._deliver_batch(hook, batch)
            finally:
                self._save()

    def _deliver_batch(self, hook: str, batch: list[_Entry]) -> None:
        buffers = self.sink.implements("flush_sink")
        for entry in batch:
            if entry.arguments is not None and entry.hook not in self._withheld:
                self._offer(entry.hook, entry.arguments)
            if not buffers:
                self._cursors[hook] = entry.cursor
        if any(entry.arguments is not None for entry in batch):
            self._offer("flush_sink", {})
        self._cursors[hook] = batch[-1].cursor

    def _waiting(self, hook: str) -> Iterator[_Entry]:
        cursor = self._cursors.get(hook, (0, 0))
        with contextlib.suppress(FileNotFoundError):
            if hook == "publish_metrics":
                yield from self._metrics_after(cursor)
            else:
                yield from self._events_after(cursor, hook)

    def _metrics_after(self, cursor: Cursor) -> Iterator[_Entry]:
        first_segment, offset = cursor
        for path in layout.segments(self._writer.folder, layout.METRICS):
            segment = layout.segment_index(path)
            if segment < first_segment:
                continue
            for line, end in layout.read_lines(path, offset if segment == first_segment else 0):
                metrics = process.to_metrics(line, self._rank)
                yield _Entry("publish_metrics", {"metrics": metrics} if metrics else None, (segment, end))

    def _events_after(self, cursor: Cursor, hook: str) -> Iterator[_Entry]:
        _, offset = cursor
        for event, end in layout.read_lines(self._writer.folder / layout.EVENTS_FILE, offset):
            its_hook = _HOOKS.get(event["event"], "") if event and process.is_sound(event) else ""
            is_wanted = _SHARES_CURSOR.get(its_hook, its_hook) == hook
            arguments = self._arguments(event) if event and is_wanted else None
            yield _Entry(its_hook, arguments, (0, end))

    def _arguments(self, event: dict[str, Any]) -> dict[str, object] | None:
        match event["event"]:
            case "tags":
                return None if event.get("from_tracker") else {"tags": event["tags"]}
            case "finding" | "withdrawn":
                return None if event.get("was_ignored") else {"finding": from_event(Finding, event)}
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
