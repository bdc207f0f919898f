"""Decides which W&B run gets the record: the job's, or one of our own.

The job's run dies with the job, and is never opened again. So after a kill, the end of the record goes to a second run
that we make beside it, called its companion.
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
    """Finds the job's W&B runs, announces them to the other ranks, and gives the writer for each moment.

    An announcement has the arguments of `wandb.init` as `init`, and the time from which the run is in use as `since`.
    That of a job's run also has the `process` that owns it, and the arguments of its `companion`.
    """

    def __init__(self, run: Run, project: str | None, own_rows: bool | None, lock: Path) -> None:
        self._run = run
        self._own_rows = own_rows
        self._lock = lock
        self._own = _own_run(run, project) if project else None
        self._began = time.monotonic()
        self._opened = Process(run.process_folder).opened
        # This is read now, as the folder may freeze later.
        self._announced = list(run.shared(_RUNS) or []) if run.rank == 0 else []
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
        announcements = run.shared(_RUNS)
        rank_0 = RunFolder(run.folder).ranks.get(0)
        if run.rank:
            if not rank_0:
                raise StandAside("only a run folder that has rank 0's record can be delivered.")
            if rank_0.alive:
                return  # it will pass our entries on
        if announcements and not any(self._may_open(announced) for announced in announcements):
            reason = f"the script's W&B run is never opened again, so whatever it lacks is only in {run.folder}."
            raise StandAside("" if run.rank else reason)

    def require_run(self) -> None:
        """Raises StandAside while the script may be about to start a run, and NoDestination while there is none."""
        run = self._run
        if not self.is_known:
            raise NoDestination
        has_just_begun = time.monotonic() < self._began + _WAIT_AT_START
        is_early = has_just_begun and not run.closing and not run.step
        is_settled = self._joined or (run.rank and run.shared(_RUNS))
        if is_early and not is_settled and may_have_run(run):
            raise StandAside

    @property
    def is_known(self) -> bool:
        """Whether there is a run to write to. For rank 0 of a requeued job, those of earlier attempts do not count."""
        if self._own:
            return True
        if self._is_live_rank_0:
            return bool(self._joined)
        return bool(self._run.shared(_RUNS))

    @property
    def may_be_our_own(self) -> bool:
        return bool(self._own)

    @property
    def safe_after(self) -> float:
        """Seconds until a kill can no longer lose what is written now. A run of our own outlives the job."""
        has_open_run = any(jobs_run.is_open for jobs_run in self._jobs_runs())
        return _HELD_BY_WANDB if has_open_run else 0.0

    @property
    def ending(self) -> list[JobsRun]:
        """The runs that the script is waiting to finish."""
        return [jobs_run for jobs_run in self._jobs_runs() if jobs_run.is_ending]

    def look_for_jobs_run(self) -> None:
        """On rank 0, join the job's W&B run if it has one open.

        This uses no network and reads no file, as the training thread calls it.
        """
        if not self._is_live_rank_0:
            return
        logger = _logger(self._run)
        with self._joining:
            if not self._patches:
                self._patches = call_before_ending(self._deliver_before_ending)
            loggers_run = getattr(logger, "_experiment", None)  # `experiment` could create a run
            global_run = getattr(sys.modules.get("wandb"), "run", None)
            found = _first_open(loggers_run, global_run)
            if not found:
                return
            if found.id not in self._joined or self._joined[found.id].wandb_run is not found:
                # These two never pass `step=` to W&B, so rows of ours cannot make it drop theirs.
                is_loggers = logger is not None and loggers_run in (None, found)
                self._join(found, is_safe=is_loggers or self._run.bridge.name == "transformers")
            self._seen_open_at = time.time()

    def writer_at(self, when: float) -> Writer | DetachedWriter | None:
        """The writer of the run that was in use at that time. None if that is the job's, which has finished it."""
        if self._own and not self._has_used_a_run():
            self._announce({"init": self._own}, self._opened)
        announcements = self._run.shared(_RUNS)
        if not announcements:
            raise StandAside
        in_use = _in_use_at(announcements, when)
        run_id = in_use["init"]["id"]

        jobs_run = self._joined.get(run_id)
        if jobs_run:
            return jobs_run.writer if jobs_run.is_open else None
        if self._needs_companion(in_use):
            name = in_use["companion"]["name"]
            self._run.warn(f'the job was killed, so the end of its record goes to the W&B run "{name}".')
            return self._detached_writer(in_use["companion"])
        if _was_ever_the_jobs(announcements, run_id):
            return None
        return self._detached_writer(in_use["init"])

    def finish_jobs_runs(self, exit_code: int) -> None:
        """Finish the job's open runs, in a process that will end without W&B's exit handler and lose its last rows."""
        for jobs_run in self._jobs_runs():
            if jobs_run.is_open:
                jobs_run.wandb_run.finish(exit_code)

    def finish_own_runs(self) -> None:
        while self._detached:
            _, writer = self._detached.popitem()
            writer.finish(exit_code=1 if _has_failed(self._run) else 0)

    def remove_patches(self) -> None:
        if self._patches:
            self._patches.close()

    @property
    def _is_live_rank_0(self) -> bool:
        """Whether this is rank 0's training process, which alone sees the job's runs and announces them."""
        return self._run.rank == 0 and not self._run.reopened

    def _jobs_runs(self) -> list[JobsRun]:
        """The job's runs that we have joined. It is a copy, as another thread may join a run meanwhile."""
        return list(self._joined.values())

    def _has_used_a_run(self) -> bool:
        if self._is_live_rank_0:
            return bool(self._joined or self._detached)
        return bool(self._run.shared(_RUNS))

    def _may_open(self, announcement: dict[str, Any]) -> bool:
        return _is_ours(announcement["init"]) or self._needs_companion(announcement)

    def _deliver_before_ending(self, ended: object) -> None:
        if self._run.closing:
            return
        self.look_for_jobs_run()
        for jobs_run in self._jobs_runs():
            if jobs_run.is_open and ended in (jobs_run.wandb_run, jobs_run.wandb_run._wl):
                jobs_run.wait_for_delivery()

    def _join(self, found: Any, is_safe: bool) -> None:
        # We notice a run up to a second late. A resumed one dates its start back.
        is_first_here = not (self._joined or self._detached)
        since = self._opened if is_first_here else max(found.start_time, self._seen_open_at)
        own_rows = is_safe if self._own_rows is None else self._own_rows
        self._joined[found.id] = JobsRun(found, own_rows)
        announcement = {
            "init": {
                "id": found.id,
                "project": found.project or None,
                "entity": found.entity or None,
            },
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
            processes = RunFolder(self._run.folder).processes
            owners = [process for process in processes if process.folder.name == name]
            self._was_killed[name] = any(_has_died(owner) for owner in owners)
        return self._was_killed[name]

    def _detached_writer(self, arguments: dict[str, Any]) -> DetachedWriter:
        if arguments["id"] not in self._detached:
            self.finish_own_runs()
            self._detached[arguments["id"]] = DetachedWriter(arguments, self._lock)
        return self._detached[arguments["id"]]


def _first_open(*wandb_runs: Any) -> Any:
    for wandb_run in wandb_runs:
        if wandb_run and not wandb_run.disabled and not has_ended(wandb_run):
            return wandb_run
    return None


def _in_use_at(announcements: list[dict[str, Any]], when: float) -> dict[str, Any]:
    """The announcement of the run that was in use at that time. Anything before the first run belongs to that run."""
    begun = [announcement for announcement in announcements if announcement["since"] <= when]
    return begun[-1] if begun else announcements[0]


def _was_ever_the_jobs(announcements: list[dict[str, Any]], run_id: str) -> bool:
    every_init = [announcement["init"] for announcement in announcements]
    return any(init["id"] == run_id and not _is_ours(init) for init in every_init)


def _has_died(process: Process) -> bool:
    return not process.alive and not process.last_event("end")


def _is_ours(arguments: dict[str, Any]) -> bool:
    """Whether these `wandb.init` arguments are of a run that we make. Only those have a `name`."""
    return "name" in arguments


def _own_run(run: Run, project: str) -> dict[str, Any]:
    """The arguments of a run of our own. Its id follows from that of fkat's run, so that a requeue resumes it."""
    entity, _, name = project.rpartition("/")
    run_id = re.sub(r"[^\w-]", "-", run.id, flags=re.ASCII)[:50]
    if run_id != run.id:
        run_id += f"-{zlib.crc32(os.fsencode(run.id)):08x}"
    return {
        "id": run_id,
        "name": run.id,
        "project": name,
        "entity": entity or None,
        "dir": os.path.abspath(os.environ.get("WANDB_DIR") or "."),
        "mode": os.environ.get("WANDB_MODE") or None,
    }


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
    """Whether this attempt has failed on any rank that is seen from here."""
    began = Process(run.process_folder).started
    crashes = [process.crash for process in RunFolder(run.folder).ranks.values()]
    return run.status == "failed" or any(crash and crash.time > began for crash in crashes)


def _logger(run: Run) -> Any:
    for logger in run.bridge.loggers:
        if any(cls.__name__ == "WandbLogger" for cls in type(logger).__mro__):
            return logger
    return None
