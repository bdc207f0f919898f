"""What plugins and scripts report, checked and written to the run folder."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core._events import Artifact, Stage
from fkat_core._store import layout
from fkat_core._store.findings import Findings
from fkat_core._store.process import Process
from fkat_core._store.writer import Writer
from fkat_core._system.files import copy_atomically, replacing, write_atomically
from fkat_core._system.last_losses import LastLosses
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._text.messages import quote
from fkat_core._text.secrets import redact_value

MAX_NAME = 250
MAX_NAMES = 10_000
MAX_TAG_VALUE = 1_000_000
_LONGEST_BETWEEN_LOOKS = 30.0  # seconds between two searches of the run folder for a shared value


class Record:
    """One process's metrics, tags, artifacts, findings and shared values."""

    def __init__(self, writer: Writer, rank: int, ignore: tuple[str, ...]) -> None:
        self.tags: dict[str, str] = {}
        self.artifacts: dict[str, Artifact] = {}
        self.shared: dict[str, Any] = {}
        self._kept: set[str] = set()  # the shared values that are in our own journal
        self._looked_for: dict[str, tuple[float, float]] = {}
        self.posted: dict[str, object] = {}
        self.writer = writer
        self.rank = rank
        self.findings = Findings(writer, rank, ignore)
        self.last_losses = LastLosses()
        self._logged_by_hand: set[str] = set()
        self._sent: deque[tuple[str, str]] = deque(maxlen=1000)
        self._lock = threading.Lock()

    def restore(self, process: Process) -> None:
        self.tags = process.tags
        self.artifacts = {artifact.key: artifact for artifact in process.artifacts}
        self.shared = {event["key"]: event.get("value") for event in process.events("shared")}
        self._kept = set(self.shared)
        self.findings.restore(process)

    def add_metrics(self, values: Mapping[str, object], step: int) -> None:
        numbers = {}
        for name, value in values.items():
            try:
                number = float(value.detach() if hasattr(value, "detach") else value)  # type: ignore[arg-type]
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:
                reraise_if_from_handler(error)
                self.writer.warn(
                    f"the metric {quote(name)} is left out, as its {type(value).__name__} is not one number."
                )
            else:
                if self._admits(str(name), self.writer.latest, "metric"):
                    numbers[str(name)] = number
        if "loss" in numbers:
            self.last_losses.note_written(math.inf)
        if numbers:
            self._logged_by_hand.update(numbers)
            self.writer.metrics(numbers, int(step))

    def add_automatic_metrics(self, values: Mapping[str, float], step: int, at: float) -> None:
        """Record metrics that fkat has measured, except under names that the script or a plugin logs itself."""
        kept = {
            name: value
            for name, value in values.items()
            if name not in self._logged_by_hand and self._admits(name, self.writer.latest, "metric")
        }
        if kept:
            self.writer.metrics(kept, step, time=round(at, 3), auto=1)
        if "loss" in kept:
            self.last_losses.note_written(at)

    def hold_loss(self, value: float, step: int, at: float) -> None:
        if "loss" not in self._logged_by_hand:
            self.last_losses.add(step, at, value)

    def add_tags(self, tags: Mapping[str, object], from_tracker: bool = False) -> dict[str, str]:
        """Record the tags, and return those whose value has changed."""
        texts = {str(name): str(value)[:MAX_TAG_VALUE] for name, value in tags.items()}
        with self._lock:
            changed = {
                name: text
                for name, text in texts.items()
                if self.tags.get(name) != text and self._admits(name, self.tags, "tag")
            }
            if changed:
                written = {name: str(redact_value(text, name)) for name, text in changed.items()}
                self.tags = self.tags | changed  # a new dict, as other threads read it without the lock
                if from_tracker:
                    self.writer.event("tags", tags=written, from_tracker=True)
                else:
                    self._sent.extend(written.items())
                    self.writer.event("tags", tags=written)
        return changed

    def is_echo(self, name: str, value: str) -> bool:
        """Whether a tag read from a tracker is one that this process set. True at most once each time it is set."""
        with self._lock:
            if (name, value) not in self._sent:
                return False
            self._sent.remove((name, value))
            return True

    def add_artifact(
        self, content: bytes | Path, key: str, plugin: str, stage: Stage, step: int, **more: bool
    ) -> Artifact | None:
        target = self.writer.artifacts / key
        if self.writer.is_forked():
            return None
        if isinstance(content, Path) and self._is_in_place(content, key):
            return self.list_artifact(key, plugin, stage, step, **more)

        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        replaced = target.stat().st_size if key in self.artifacts and target.exists() else 0
        if not self.writer.admit_artifact(size - replaced):
            return None
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                write_atomically(target, content)
            else:
                copy_atomically(content, target)
        except OSError as error:
            self.writer.cannot_write(error)
            return None
        return self.list_artifact(key, plugin, stage, step, **more)

    def _is_in_place(self, source: Path, key: str) -> bool:
        """Whether the file already lies where the artifact belongs.

        If the record is staged and the file is at its place in the run folder, the staged folder gets a link to it.
        """
        target = self.writer.artifacts / key
        in_run_folder = self.writer.run_folder / layout.ARTIFACTS / key
        if source == in_run_folder and target != in_run_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as link:
                link.symlink_to(source)
        return target.exists() and os.path.samefile(source, target)

    def list_artifact(self, key: str, plugin: str, stage: Stage, step: int, **more: bool) -> Artifact:
        path = self.writer.artifacts / key
        artifact = Artifact(path, key, plugin, stage, step, self.rank)
        self.artifacts[key] = artifact
        self.writer.event("artifact", key=key, plugin=plugin, stage=stage, step=step, **more)
        return artifact

    def remove_artifact(self, key: str) -> None:
        self.writer.event("artifact_removed", key=key)
        (self.writer.artifacts / layout.checked_key(key)).unlink(missing_ok=True)

    def share(self, key: str, value: object) -> None:
        self.shared[key] = value
        self._kept.add(key)
        self.writer.event("shared", key=key, value=value)

    def look_up(self, key: str, eagerly: bool) -> Any:
        """The value that was shared under this key, or None.

        Live ranks' values arrive as messages. Those of earlier attempts and of a dead rank 0 are read from rank 0's
        journals, at growing intervals unless `eagerly` is set.
        """
        now = time.monotonic()
        first, last = self._looked_for.setdefault(key, (now, now))
        pause = min((now - first) / 2, _LONGEST_BETWEEN_LOOKS)
        if key not in self.shared and (eagerly or now - last >= pause):
            self._looked_for[key] = (first, now)
            self._read_shared_by_rank_0(key)
        if key in self.shared and key not in self._kept:
            self.share(key, self.shared[key])  # for our watcher, whose node may have no other copy
        return self.shared.get(key)

    def _read_shared_by_rank_0(self, key: str) -> None:
        if not self.writer.catch_up():
            return
        for folder in sorted(self.writer.run_folder.glob(f"{layout.RANKS}/0/[!.]*")):
            for event in Process(folder).events("shared"):
                if event["key"] == key:
                    self.shared[key] = event.get("value")

    def files(self) -> list[Path]:
        """This process's files, in an order in which a copy never refers to one that it lacks."""
        order = {layout.PROCESS_FILE: -1, layout.EVENTS_FILE: 1}
        own = sorted(self.writer.folder.glob("[!.]*"), key=lambda path: order.get(path.name, 0))
        names = [layout.RUN_FILE, *(f"{layout.ARTIFACTS}/{key}" for key in list(self.artifacts))]
        return [self.writer.run_folder / name for name in names] + [self.writer.target / path.name for path in own]

    def _admits(self, name: str, known: Mapping[str, object], kind: str) -> bool:
        if name in known:
            return True
        if not 0 < len(name) <= MAX_NAME:
            self.writer.warn(f"the {kind} {quote(name)} is left out: a name has 1 to {MAX_NAME} characters.")
        elif len(known) >= MAX_NAMES:
            self.writer.warn(f"further {kind}s are left out: a run may have {MAX_NAMES:,} names.")
        else:
            return True
        return False
