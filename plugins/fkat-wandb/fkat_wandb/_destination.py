"""Decides which W&B run gets the record: the job's, or one of our own."""

import os
import re
import sys
import time
import zlib
from pathlib import Path
from typing import Any

from fkat_core import Process, Run, RunFolder, StandAside
from fkat_wandb._detached import DetachedWriter
from fkat_wandb._writer import Writer

_RUNS = "wandb"  # shared by rank 0: how to open each run again, and since when it is in use
_WAIT_AT_START = 10.0  # for a script that has imported wandb to start its run


class Destination:
    def __init__(self, run: Run, project: str | None, own_rows: bool | None, lock: Path) -> None:
        self._run = run
        self._own_rows = own_rows
        self._lock = lock
        self._own = _own_run(run, project) if project else None
        self._may_join = bool(run.shared(_RUNS)) if run.reopened else "wandb" in sys.modules or bool(_logger(run))
        self._began = time.monotonic()
        self._joined: dict[str, tuple[Any, Writer]] = {}
        self._detached: dict[str, DetachedWriter] = {}

    @property
    def is_possible(self) -> bool:
        return self._may_join or bool(self._own)

    @property
    def is_known(self) -> bool:
        return bool(self._own or self._run.shared(_RUNS))

    @property
    def is_undecided(self) -> bool:
        """The script may be about to start a run."""
        run = self._run
        is_early = time.monotonic() < self._began + _WAIT_AT_START and not run.closing
        is_settled = self._joined or (self._own and run.step) or (run.rank and run.shared(_RUNS))
        return self._may_join and is_early and not is_settled

    @property
    def is_open_in_job(self) -> bool:
        return not all(_has_ended(found) for found, _ in self._joined.values())

    def look_for_jobs_run(self) -> None:
        """Uses no network, as the training thread calls it."""
        run, logger = self._run, _logger(self._run)
        # A logger's `experiment` could create a run.
        found = getattr(logger, "_experiment", None) or getattr(sys.modules.get("wandb"), "run", None)
        if run.rank or run.reopened or not found or found.disabled or _has_ended(found) or found.id in self._joined:
            return
        # These two never pass `step=` to W&B, so rows of ours cannot make it drop theirs.
        is_safe = logger is not None or run.bridge.name == "transformers"
        self._joined[found.id] = found, Writer(found, is_safe if self._own_rows is None else self._own_rows)
        self._announce(
            {
                "id": found.id,
                "project": found.project or None,
                "entity": found.entity or None,
                "dir": os.path.abspath(found.settings.root_dir),
                "mode": "offline" if found.offline else "online",
            }
        )

    def writer_at(self, when: float) -> Writer | DetachedWriter:
        """For the run that was in use at that time."""
        if self._own and not (self._run.shared(_RUNS) if self._run.reopened else self._joined or self._detached):
            self._announce(self._own)
        runs = self._run.shared(_RUNS)
        if not runs:
            raise StandAside
        arguments = next((entry for entry in reversed(runs) if entry["since"] <= when), runs[0])["init"]
        jobs_run, writer = self._joined.get(arguments["id"], (None, None))
        if writer and not _has_ended(jobs_run):
            return writer
        if arguments["id"] not in self._detached:
            self.close()
            self._detached[arguments["id"]] = DetachedWriter(arguments, self._lock)
        return self._detached[arguments["id"]]

    def close(self) -> None:
        """Ends the runs that we opened. One that the job had ended gets the job's exit code back."""
        while self._detached:
            run_id, writer = self._detached.popitem()
            if run_id in self._joined:
                writer.finish(getattr(self._joined[run_id][0], "_exit_code", None) or 0)
            else:
                writer.finish(int(_has_failed(self._run)))

    def _announce(self, arguments: dict[str, Any]) -> None:
        runs = self._run.shared(_RUNS) or []
        if not runs or runs[-1]["init"] != arguments:
            self._run.share(_RUNS, [*runs, {"init": arguments, "since": time.time()}])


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


def _has_ended(wandb_run: Any) -> bool:
    return bool(getattr(wandb_run, "_is_finished", False))
