"""Finds the job's TensorBoard run, and turns the record into its scalars, texts and files."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from fkat_core import (
    Artifact,
    Crash,
    Finding,
    Location,
    Metrics,
    NoDestination,
    Run,
    StandAside,
    hookimpl,
    option,
    redact,
)
from fkat_core.toolkit import crash_text, finding_tags, withdrawal_tags
from fkat_tensorboard import _records
from fkat_tensorboard._folders import Folder, LocalFolder, RemoteFolder

_JOINED = "tensorboard"  # shared by rank 0: each logger's folder, and since when it is in use
_LOGGERS = {"TensorBoardLogger", "TensorBoardCallback"}
_TRACES = (".pt.trace.json", ".pt.trace.json.gz")
_WAIT_AT_EXIT = 5.0


def _absolute(path: object) -> str:
    """The path made absolute now, as the script or `fkat sync` may have another directory later. A URL is kept."""
    text = str(path).removeprefix("file://")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


class TensorBoardSink:
    """Adds every rank's metrics, tags, findings and traces to the Trainer's TensorBoard run."""

    is_tracker = True

    @attrs.frozen
    class Options:
        """The settings of the TensorBoard sink."""

        log_dir: Location | None = option(None, "A folder or URL, for a job that has no TensorBoard logger of its own")
        artifacts: Literal["all", "traces", "off"] = option("all", "Which artifacts are put beside the events")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._folders: dict[str, Folder] = {}
        self._arrived: dict[Folder, Counter[bytes]] = {}  # records that are there, and may be offered again
        self._buffer: list[Metrics] = []
        self._joined: list[dict[str, Any]] = []
        self._gives_up_at: float | None = None

    @hookimpl
    def on_start(self, run: Run) -> None:
        given = self._options.log_dir
        self._own = f"{_absolute(given).rstrip('/')}/{run.id}" if given else ""
        self._has_logger = bool(_logger(run) or (run.reopened and run.shared(_JOINED)))
        if not (self._has_logger or self._own):
            raise NoDestination  # a later Trainer may bring a logger
        # Read now, as training must not wait for the run folder's disk.
        earlier = run.shared(_JOINED) if run.rank == 0 else None
        self._earlier = earlier or []
        self.on_stage_start(run)

    @hookimpl
    def on_stage_start(self, run: Run) -> None:
        """Join the logger's folder, as a script's next Trainer may bring another. Only rank 0 knows the folder."""
        logger = _logger(run)
        if logger is None:
            return
        self._has_logger = True
        if run.rank == 0:
            writer = getattr(logger, "tb_writer", logger)  # Hugging Face's callback has one
            folder = getattr(writer, "log_dir", None)
            if folder:
                self._join(run, _absolute(folder))

    @hookimpl
    def publish_metrics(self, metrics: Metrics) -> None:
        if not (metrics.is_automatic and self._has_logger):  # the job's logger has those already
            self._buffer.append(metrics)

    @hookimpl
    def flush_sink(self, run: Run) -> None:
        batch = self._buffer
        self._buffer = []
        if run.rank and self._has_logger:
            run.shared(_JOINED)  # which leaves it in this rank's record, for the watcher
        records = defaultdict(list)
        for metrics in batch:
            folder = self._folder(run, metrics.time)
            records[folder].append(_records.scalars(metrics.by_rank, metrics.step, metrics.time))
        for folder, parts in records.items():
            if folder not in self._arrived:
                since = min(metrics.time for metrics in batch)
                self._arrived[folder] = _written_since(folder, since) if run.reopened else Counter()
            new = _not_among(parts, self._arrived[folder])
            if new:
                folder.append(b"".join(new))
                self._arrived[folder].update(new)  # the whole batch comes again if the next folder fails
        for folder, parts in records.items():
            self._arrived[folder] -= Counter(parts)

    @hookimpl
    def publish_tags(self, run: Run, tags: Mapping[str, str]) -> None:
        self._write_texts(run, {f"tags/{name}": value for name, value in tags.items()}, run.step)

    @hookimpl
    def publish_finding(self, run: Run, finding: Finding) -> None:
        texts = finding_tags(run, finding, "findings", "/")
        self._write_texts(run, texts, finding.step or run.step)

    @hookimpl
    def publish_withdrawal(self, run: Run, finding: Finding) -> None:
        self._write_texts(run, withdrawal_tags(run, finding, "findings", "/"), run.step)

    @hookimpl
    def on_crash(self, run: Run, crash: Crash) -> None:
        self._write_texts(run, {f"crash/rank{crash.rank}": crash_text(crash)}, crash.step)

    @hookimpl
    def publish_artifact(self, run: Run, artifact: Artifact) -> None:
        wanted = self._options.artifacts
        is_wanted = wanted == "all" or (wanted == "traces" and artifact.key.endswith(_TRACES))
        if is_wanted:
            folder = self._folder(run, artifact.path.stat().st_mtime)
            folder.put(f"artifacts/{artifact.key}", artifact.path)

    @hookimpl
    def on_finish(self) -> None:
        for folder in self._folders.values():
            folder.close()

    def _join(self, run: Run, folder: str) -> None:
        """Use this folder from now on, and tell the other ranks, unless its URL holds a secret."""
        self._joined = self._joined or self._earlier
        if self._joined and self._joined[-1]["folder"] == folder:
            return
        self._joined = [*self._joined, {"folder": folder, "since": time.time()}]
        public = [entry for entry in self._joined if redact(entry["folder"]) == entry["folder"]]
        run.share(_JOINED, public)

    def _write_texts(self, run: Run, texts: Mapping[str, str], step: int) -> None:
        folder = self._folder(run, time.time())
        records = [_records.text(f"fkat/{name}", text, step) for name, text in texts.items()]
        folder.append(b"".join(records))

    def _folder(self, run: Run, when: float) -> Folder:
        """The folder that was in use at that time."""
        path = self._own
        if self._has_logger:
            joined = self._joined or run.shared(_JOINED)
            if joined:
                path = _entry_at(joined, when)["folder"]
            else:
                self._wait_for_rank_0(run)
        if path not in self._folders:
            folder_class = RemoteFolder if "://" in path else LocalFolder
            owner = f"{run.process_folder.name}.rank{run.rank}"
            self._folders[path] = folder_class(path, owner)
        return self._folders[path]

    def _wait_for_rank_0(self, run: Run) -> None:
        """Raise StandAside, to be called again, while rank 0 may yet name its logger's folder.

        At exit this soon gives up, as rank 0 may have died or be running without fkat. It then returns if `log_dir` is
        set, and otherwise raises NoDestination.
        """
        if run.closing and self._gives_up_at is None:
            patience = _WAIT_AT_EXIT if run.rank else 0
            self._gives_up_at = time.monotonic() + patience
        if self._gives_up_at is None or time.monotonic() < self._gives_up_at:
            raise StandAside
        if not self._own:
            reason = "rank 0 never named its logger's folder. `fkat sync` can deliver this rank's record later."
            raise NoDestination(reason if run.rank else "")


def _entry_at(joined: list[dict[str, Any]], when: float) -> dict[str, Any]:
    """The entry of the logger that was in use at that time. Anything before the first logger belongs to that one."""
    begun = [entry for entry in joined if entry["since"] <= when]
    return begun[-1] if begun else joined[0]


def _not_among(records: list[bytes], arrived: Counter[bytes]) -> list[bytes]:
    """The records that have not `arrived` yet. One that has arrived once cancels only one of its repeats."""
    unmatched = arrived.copy()
    new = []
    for record in records:
        if unmatched[record] > 0:
            unmatched[record] -= 1
        else:
            new.append(record)
    return new


def _written_since(folder: Folder, since: float) -> Counter[bytes]:
    """The scalar records that the folder already has from this time on.

    A process that was killed in mid-delivery has written points that the core still counts as waiting.
    """
    found: Counter[bytes] = Counter()
    for file in folder.event_files():
        reaches_back = False
        for when, record in _records.read_scalars(file):
            if when >= since:
                found[record] += 1
            else:
                reaches_back = True
        if reaches_back:
            break
    return found


def _logger(run: Run) -> Any:
    for logger in run.bridge.loggers:
        if any(cls.__name__ in _LOGGERS for cls in type(logger).__mro__):
            return logger
    return None
