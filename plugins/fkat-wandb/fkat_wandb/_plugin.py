"""Turns the record into entries for W&B, and has one process deliver those of all ranks."""

import contextlib
import fcntl
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from fkat_core import (
    Artifact,
    Crash,
    Finding,
    Metrics,
    NoDestination,
    Process,
    Run,
    RunFolder,
    hookimpl,
    option,
    redact,
)
from fkat_core.toolkit import crash_tags, finding_tags, withdrawal_tags
from fkat_wandb._destination import Destination, may_have_run
from fkat_wandb._detached import DetachedWriter
from fkat_wandb._spool import Entry, Spool
from fkat_wandb._writer import Writer

_MAX_TEXT = 10_000
_WAIT_FOR_RANKS = 10.0


class WandbSink:
    """Adds every rank's metrics, tags, findings and artifacts to the job's Weights & Biases run."""

    is_tracker = True

    @attrs.frozen
    class Options:
        """The settings of the W&B sink."""

        project: str | None = option(None, "PROJECT or ENTITY/PROJECT, for a job that has no W&B run of its own")
        own_rows: bool | None = option(
            None, "Log rows of our own, which is safe unless the script passes step= to wandb.log"
        )

        def __attrs_post_init__(self) -> None:
            if self.project and not re.fullmatch(r"([^/]+/)?[^/\\#?%:]{1,128}", self.project):
                raise ValueError("a project is PROJECT or ENTITY/PROJECT, with none of \\ # ? % :")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._buffer: list[Entry] = []
        self._due = 0.0

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not (self._options.project or may_have_run(run)):
            raise NoDestination
        self._spool = Spool(run)
        lock = self._spool.folder / "worker.lock"
        self._destination = Destination(run, self._options.project, self._options.own_rows, lock)
        self._destination.check()
        self._destination.look_for_jobs_run()

    @hookimpl
    def on_stage_start(self) -> None:
        self._destination.look_for_jobs_run()

    @hookimpl
    def publish_metrics(self, run: Run, metrics: Metrics) -> None:
        entry = {"time": metrics.time, "step": metrics.step, "values": metrics.by_rank}
        if not metrics.is_automatic:
            self._buffer.append(entry)
        elif run.rank == 0 or self._destination.may_be_our_own:  # rank 0's loss is for a companion too
            self._buffer.append(entry | {"is_automatic": True})

    @hookimpl
    def publish_tags(self, tags: Mapping[str, str]) -> None:
        self._add_texts("tags", tags)

    @hookimpl
    def publish_artifact(self, artifact: Artifact) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._buffer.append(self._spool.entry_for(artifact))

    @hookimpl
    def publish_finding(self, run: Run, finding: Finding) -> None:
        self._add_texts("summary", finding_tags(run, finding, "findings", "/"))

    @hookimpl
    def publish_withdrawal(self, run: Run, finding: Finding) -> None:
        self._add_texts("summary", withdrawal_tags(run, finding, "findings", "/"))

    @hookimpl
    def on_crash(self, run: Run, crash: Crash) -> None:
        if crash.cause != "hang" or run.status == "failed":  # a hang may pass
            self._add_texts("summary", crash_tags(run, crash, "crash", "/"))

    @hookimpl
    def flush_sink(self, run: Run) -> None:
        batch = self._buffer
        self._buffer = []
        self._destination.look_for_jobs_run()
        self._destination.require_run()
        self._spool.append(batch)
        if batch or run.reopened:
            return  # a failure after this point would bring the batch again, so the next call delivers
        ending = self._destination.ending
        if time.monotonic() < self._due and not ending:
            return
        if run.rank:
            self._spool.post()
        else:
            self._deliver(run, self._destination.safe_after)
            self._spool.remove_delivered(is_last=False)
        self._due = time.monotonic() + _pace(run) - 1
        for jobs_run in ending:
            jobs_run.note_round()

    @hookimpl
    def read_tags(self) -> Mapping[str, str] | None:
        self._destination.require_run()
        if self._destination.ending:
            return None
        writer = self._destination.writer_at(time.time())
        return writer.read_tags() if writer else None

    @hookimpl
    def on_finish(self, run: Run) -> None:
        try:
            if self._destination.is_known and self._spool.folder.exists():
                self._deliver_the_rest(run)
            crash = run.crash
            if crash and crash.stuck and crash.exit_code is not None:  # fkat is ending a stuck job
                self._destination.finish_jobs_runs(crash.exit_code)
        finally:
            self._destination.remove_patches()

    def _add_texts(self, kind: str, texts: Mapping[str, str]) -> None:
        now = time.time()
        fitted = {name: _fitted(text) for name, text in texts.items()}
        self._buffer.append({"time": now, kind: fitted})

    def _deliver_the_rest(self, run: Run) -> None:
        self._spool.close()
        if run.rank == 0 and not run.reopened:
            if run.status != "failed":  # or they may be dead, or stuck
                self._wait_for_other_ranks(run)
        elif not self._may_take_over(run):
            return
        with self._turn():
            try:
                self._deliver(run, safe_after=0)
                self._spool.remove_delivered(is_last=True)
            finally:
                self._destination.finish_own_runs()
                self._spool.release()

    def _wait_for_other_ranks(self, run: Run) -> None:
        give_up_at = time.monotonic() + _WAIT_FOR_RANKS
        peers = [rank for rank in RunFolder(run.folder).ranks.values() if _may_send_more(rank)]
        while not (all(map(self._spool.is_closed, peers)) and self._spool.are_tails_closed()):
            if time.monotonic() > give_up_at:
                run.warn("some ranks are still at work, so W&B may lack the end of their record.")
                return
            time.sleep(0.1 * _pace(run))

    def _may_take_over(self, run: Run) -> bool:
        """Whether rank 0 is known to be done with the W&B run. W&B loses rows when two processes write to one."""
        rank_0 = RunFolder(run.folder).ranks.get(0)
        if not rank_0 or rank_0.alive:
            return False
        return self._spool.is_released(rank_0) or (run.reopened and not rank_0.is_running)

    def _deliver(self, run: Run, safe_after: float) -> None:
        with self._spool.reading(safe_after) as entries:
            for entry in entries:
                writer = self._destination.writer_at(entry["time"])
                if entry.get("is_automatic") and not isinstance(writer, DetachedWriter):
                    continue  # the job's own run gets the loss and the rest from the job
                if "name" in entry:
                    with self._spool.file_of(entry) as file:
                        _write(run, writer, entry, file)
                else:
                    _write(run, writer, entry, None)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the lock on delivering. After a death, several ranks' watchers want to deliver at once."""
        with (self._spool.folder / "reader.lock").open("w") as file:
            with contextlib.suppress(OSError):  # not every filesystem has locks
                fcntl.lockf(file, fcntl.LOCK_EX)
            yield


def _write(
    run: Run,
    writer: Writer | DetachedWriter | None,
    entry: Entry,
    file: Path | None,
) -> None:
    """Write an entry to W&B, or warn why not. `file` is an artifact's file, if it can be seen from here."""
    if not writer:
        run.warn(f"the script has finished its W&B run, so what came later is only in {run.folder}.")
        return
    if "name" in entry and not file:
        run.warn("artifacts from nodes that do not share rank 0's run folder are not sent.")
        return
    if file:
        entry = entry | {"file": str(file)}
    problem = writer.write(entry)
    if problem:
        run.warn(problem)
    elif file and run.thins_trackers:
        run.warn("with over 16 ranks, only ranks 0, 1 and the last send artifacts.")


def _may_send_more(process: Process) -> bool:
    """Whether a rank has this sink, and is running or is on a node where we cannot tell."""
    if process.is_here and not process.is_running:
        return False
    return any("wandb" in event["sinks"] for event in process.events("plugins"))


def _pace(run: Run) -> float:
    """Seconds between relays, so that rank 0's work in a second does not grow with the number of ranks."""
    return max(1, run.world_size / 32)


def _fitted(text: str) -> str:
    """A text without secrets, and not too long. Both ends are kept, as a traceback has its point at the bottom."""
    text = redact(text).encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"
