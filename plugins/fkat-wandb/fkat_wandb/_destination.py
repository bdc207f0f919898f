"""Decides which W&B run gets the record: the job's, or one of our own."""

import contextlib
import os
import re
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from fkat_core import Process, Run, RunFolder, StandAside
from fkat_wandb._detached import DetachedWriter
from fkat_wandb._jobs_run import JobsRun, call_before_ending, has_ended
from fkat_wandb._writer import Writer

_RUNS = "wandb"  # shared by rank 0: each run, and since when it is in use
_PASSED_OVER = "wandb.passed_over"  # shared by rank 0: part of the record came while there was no run
_WAIT_AT_START = 10.0  # for a script that has imported wandb to start its run


class Destination:
    def __init__(self, run: Run, project: str | None, own_rows: bool | None, lock: Path) -> None:
        self._run = run
        self._own_rows = own_rows
        self._lock = lock
        self._own = _own_run(run, project) if project else None
        self._may_join = bool(run.shared(_RUNS)) if run.reopened else "wandb" in sys.modules or bool(_logger(run))
        self._began, self._opened = time.monotonic(), Process(run.process_folder).opened
        self._announced = list(run.shared(_RUNS) or []) if run.rank == 0 else []  # read now: the folder may freeze
        self._joined: dict[str, JobsRun] = {}
        self._joining = threading.RLock()  # a signal handler may finish the run
        self._patches: contextlib.ExitStack | None = None
        self._seen_open_at = 0.0
        self._has_passed_over = False
        self._detached: dict[str, DetachedWriter] = {}

    def check(self) -> None:
        """Raises StandAside if this process has nowhere to deliver, so that `fkat sync` does not claim that it has."""
        run = self._run
        if not (self._may_join or self._own):
            raise StandAside
        if not run.reopened:
            return
        runs, first = run.shared(_RUNS), RunFolder(run.folder).ranks.get(0)
        if run.rank and not first:
            raise StandAside("only a run folder that has rank 0's record can be delivered.")
        if run.rank and first and first.alive:
            return  # it will pass our entries on
        if runs and not any(_is_ours(entry["init"]) for entry in runs):
            reason = f"the script's W&B run is never opened again, so whatever it lacks is only in {run.folder}."
        elif not runs and run.shared(_PASSED_OVER):
            reason = "the job imported wandb but opened no run, and such a job's record cannot be sent afterwards."
        else:
            return
        raise StandAside("" if run.rank else reason)

    @property
    def is_known(self) -> bool:
        return bool(self._own or self._run.shared(_RUNS))

    @property
    def may_be_our_own(self) -> bool:
        return bool(self._own)

    @property
    def is_undecided(self) -> bool:
        """The script may be about to start a run."""
        run = self._run
        is_early = time.monotonic() < self._began + _WAIT_AT_START and not run.closing
        is_settled = self._joined or (self._own and run.step) or (run.rank and run.shared(_RUNS))
        return self._may_join and is_early and not is_settled

    @property
    def ending(self) -> list[JobsRun]:
        """The runs that the script is waiting to finish."""
        return [one for one in list(self._joined.values()) if one.is_ending]

    def look_for_jobs_run(self) -> None:
        """Uses no network and reads no file, as the training thread calls it."""
        run, logger = self._run, _logger(self._run)
        if run.rank or run.reopened:
            return
        with self._joining:
            self._patches = self._patches or call_before_ending(self._deliver_before_ending)
            # A logger's `experiment` could create a run.
            candidates = getattr(logger, "_experiment", None), getattr(sys.modules.get("wandb"), "run", None)
            found = next((one for one in candidates if one and not one.disabled and not has_ended(one)), None)
            if not found:
                return
            if found.id not in self._joined or self._joined[found.id].wandb_run is not found:
                # These two never pass `step=` to W&B, so rows of ours cannot make it drop theirs.
                is_loggers = logger is not None and candidates[0] in (None, found)
                self._join(found, is_safe=is_loggers or run.bridge.name == "transformers")
            self._seen_open_at = time.time()

    def pass_over(self) -> None:
        """Note that something is not sent, as there is no run."""
        if self._run.rank == 0 and not self._has_passed_over:
            self._run.share(_PASSED_OVER, True)
        self._has_passed_over = True

    def writer_at(self, when: float) -> Writer | DetachedWriter | None:
        """For the run that was in use at that time. None if that is the job's, and is not open in this process."""
        run = self._run
        is_first = not (run.shared(_RUNS) if run.reopened or run.rank else self._joined or self._detached)
        if self._own and is_first:
            self._announce(self._own, self._opened)
        if not (runs := run.shared(_RUNS)):
            raise StandAside
        arguments = next((entry for entry in reversed(runs) if entry["since"] <= when), runs[0])["init"]
        if joined := self._joined.get(arguments["id"]):
            return joined.writer if joined.is_open else None
        if any(entry["init"]["id"] == arguments["id"] and not _is_ours(entry["init"]) for entry in runs):
            return None
        if arguments["id"] not in self._detached:
            self.finish_own_runs()
            self._detached[arguments["id"]] = DetachedWriter(arguments, self._lock)
        return self._detached[arguments["id"]]

    def finish_own_runs(self) -> None:
        while self._detached:
            self._detached.popitem()[1].finish(int(_has_failed(self._run)))

    def remove_patches(self) -> None:
        if self._patches:
            self._patches.close()

    def _deliver_before_ending(self, ended: object) -> None:
        if not self._run.closing:
            self.look_for_jobs_run()
            for one in list(self._joined.values()):
                if one.is_open and ended in (one.wandb_run, one.wandb_run._wl):
                    one.wait_for_delivery()

    def _join(self, found: Any, is_safe: bool) -> None:
        # We notice a run up to a second late. A resumed one dates its start back.
        is_first_here = not (self._joined or self._detached)
        since = self._opened if is_first_here else max(found.start_time, self._seen_open_at)
        self._joined[found.id] = JobsRun(found, is_safe if self._own_rows is None else self._own_rows)
        self._announce({"id": found.id, "project": found.project or None, "entity": found.entity or None}, since)
        if self._has_passed_over:
            self._run.warn("what was recorded before the script opened its W&B run is only in the run folder.")

    def _announce(self, arguments: dict[str, Any], since: float) -> None:
        if not self._announced or self._announced[-1]["init"] != arguments:
            self._announced = [*self._announced, {"init": arguments, "since": since}]
            self._run.share(_RUNS, self._announced)


def _is_ours(arguments: dict[str, Any]) -> bool:
    """We name only the runs that we make."""
    return "name" in arguments


def _own_run(run: Run, project: str) -> dict[str, Any]:
    """Its id follows from the run's, so that a requeue resumes it."""
    entity, _, name = project.rpartition("/")
    run_id = re.sub(r"[^\w-]", "-", run.id, flags=re.ASCII)[:50]
    if run_id != run.id:
        run_id += f"-{zlib.crc32(os.fsencode(run.id)):08x}"
    folder = os.path.abspath(os.environ.get("WANDB_DIR") or ".")
    mode = os.environ.get("WANDB_MODE") or None
    return {"id": run_id, "name": run.id, "project": name, "entity": entity or None, "dir": folder, "mode": mode}


def _has_failed(run: Run) -> bool:
    """On any rank that is seen from here, in this attempt."""
    began = Process(run.process_folder).started
    crashes = [process.crash for process in RunFolder(run.folder).ranks.values()]
    return run.status == "failed" or any(crash and crash.time > began for crash in crashes)


def _logger(run: Run) -> Any:
    return next((one for one in run.bridge.loggers if "WandbLogger" in (c.__name__ for c in type(one).__mro__)), None)
