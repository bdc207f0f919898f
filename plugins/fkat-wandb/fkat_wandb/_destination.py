"""Decides which W&B run gets the record: the job's, or one of our own.

The job's run dies with the job, and is never opened again. So after a kill, a companion of ours gets the end.
"""

import contextlib
import os
import re
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fkat_core import NoDestination, Process, Run, RunFolder, StandAside
from fkat_wandb._detached import DetachedWriter
from fkat_wandb._jobs_run import JobsRun, call_before_ending, has_ended
from fkat_wandb._writer import Writer

_RUNS = "wandb"  # shared by rank 0: each run, and since when it is in use
_WAIT_AT_START = 10.0  # for a script that has imported wandb to start its run, before we make our own
_HELD_BY_WANDB = 300.0  # how long we assume that an entry may be only in the memory of the job's W&B service


def may_have_run(run: Run) -> bool:
    """Whether the job shows any sign of using W&B. A script may import it late, and on rank 0 alone."""
    if run.reopened:
        return bool(run.shared(_RUNS))
    return "wandb" in sys.modules or run.has_heard(_RUNS) or _logger(run) is not None


class Destination:
    def __init__(self, run: Run, project: str | None, own_rows: bool | None, lock: Path) -> None:
        self._run = run
        self._own_rows = own_rows
        self._lock = lock
        self._own = _own_run(run, project) if project else None
        self._began, self._opened = time.monotonic(), Process(run.process_folder).opened
        self._announced = list(run.shared(_RUNS) or []) if run.rank == 0 else []  # read now: the folder may freeze
        self._joined: dict[str, JobsRun] = {}
        self._joining = threading.RLock()  # a signal handler may finish the run
        self._patches: contextlib.ExitStack | None = None
        self._seen_open_at = 0.0
        self._was_killed: dict[str, bool] = {}  # by the name of a process of rank 0
        self._detached: dict[str, DetachedWriter] = {}

    def check(self) -> None:
        """Raises StandAside if this process has nowhere to deliver, so that `fkat sync` does not claim that it has."""
        run = self._run
        if not run.reopened:
            return
        runs, first = run.shared(_RUNS), RunFolder(run.folder).ranks.get(0)
        if run.rank and not first:
            raise StandAside("only a run folder that has rank 0's record can be delivered.")
        if run.rank and first and first.alive:
            return  # it will pass our entries on
        if runs and not any(_is_ours(entry["init"]) or self._needs_companion(entry) for entry in runs):
            reason = f"the script's W&B run is never opened again, so whatever it lacks is only in {run.folder}."
            raise StandAside("" if run.rank else reason)

    def require_run(self) -> None:
        """Raises StandAside while the script may be about to start a run, and NoDestination while there is none."""
        run = self._run
        if not self.is_known:
            raise NoDestination
        is_early = time.monotonic() < self._began + _WAIT_AT_START and not run.closing and not run.step
        is_settled = self._joined or (run.rank and run.shared(_RUNS))
        if is_early and not is_settled and may_have_run(run):
            raise StandAside

    @property
    def is_known(self) -> bool:
        """For rank 0 of a requeued job, the runs of earlier attempts do not count."""
        run = self._run
        return bool(self._own or (run.shared(_RUNS) if run.rank or run.reopened else self._joined))

    @property
    def may_be_our_own(self) -> bool:
        return bool(self._own)

    @property
    def safe_after(self) -> float:
        """Seconds until a kill can no longer lose what is written now. A run of our own outlives the job."""
        return _HELD_BY_WANDB if any(jobs_run.is_open for jobs_run in list(self._joined.values())) else 0.0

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

    def writer_at(self, when: float) -> Writer | DetachedWriter | None:
        """For the run that was in use at that time. None if that is the job's, and the job has finished it."""
        run = self._run
        is_first = not (run.shared(_RUNS) if run.reopened or run.rank else self._joined or self._detached)
        if self._own and is_first:
            self._announce({"init": self._own}, self._opened)
        if not (runs := run.shared(_RUNS)):
            raise StandAside
        in_use = next((entry for entry in reversed(runs) if entry["since"] <= when), runs[0])
        arguments = in_use["init"]
        if joined := self._joined.get(arguments["id"]):
            return joined.writer if joined.is_open else None
        if self._needs_companion(in_use):
            name = in_use["companion"]["name"]
            run.warn(f'the job was killed, so the end of its record goes to the W&B run "{name}".')
            return self._detached_writer(in_use["companion"])
        if any(entry["init"]["id"] == arguments["id"] and not _is_ours(entry["init"]) for entry in runs):
            return None
        return self._detached_writer(arguments)

    def finish_jobs_runs(self, exit_code: int) -> None:
        """For a process that is about to end without W&B's exit handler, and would take its last rows along."""
        for jobs_run in list(self._joined.values()):
            if jobs_run.is_open:
                jobs_run.wandb_run.finish(exit_code)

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
        announcement = {
            "init": {"id": found.id, "project": found.project or None, "entity": found.entity or None},
            "process": self._run.process_folder.name,
            "companion": _companion_of(found),
        }
        self._announce(announcement, since)

    def _announce(self, announcement: dict[str, Any], since: float) -> None:
        is_repeated = self._announced and announcement.items() <= self._announced[-1].items()
        if not is_repeated:
            self._announced = [*self._announced, announcement | {"since": since}]
            self._run.share(_RUNS, self._announced)

    def _needs_companion(self, announcement: dict[str, Any]) -> bool:
        """Whether this is a run of the job's whose process died without closing its record."""
        name = announcement.get("process")
        if name is None:
            return False
        if name not in self._was_killed:
            owners = [process for process in RunFolder(self._run.folder).processes if process.folder.name == name]
            self._was_killed[name] = any(not (owner.alive or owner.last_event("end")) for owner in owners)
        return self._was_killed[name]

    def _detached_writer(self, arguments: dict[str, Any]) -> DetachedWriter:
        if arguments["id"] not in self._detached:
            self.finish_own_runs()
            self._detached[arguments["id"]] = DetachedWriter(arguments, self._lock)
        return self._detached[arguments["id"]]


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


def _companion_of(jobs_run: Any) -> dict[str, Any]:
    """The arguments of a run beside the job's, which is made only if the job is killed."""
    settings = jobs_run.settings
    return {
        "id": f"{jobs_run.id[:50]}-fkat",
        "name": f"{jobs_run.name or jobs_run.id} (fkat)",
        "project": jobs_run.project or None,
        "entity": jobs_run.entity or None,
        "group": settings.run_group,
        "job_type": "fkat",
        "dir": os.path.abspath(settings.root_dir),
        "mode": "offline" if jobs_run.offline else "online",
        "host": urlsplit(settings.base_url).hostname,
    }


def _has_failed(run: Run) -> bool:
    """On any rank that is seen from here, in this attempt."""
    began = Process(run.process_folder).started
    crashes = [process.crash for process in RunFolder(run.folder).ranks.values()]
    return run.status == "failed" or any(crash and crash.time > began for crash in crashes)


def _logger(run: Run) -> Any:
    return next((one for one in run.bridge.loggers if "WandbLogger" in (c.__name__ for c in type(one).__mro__)), None)
