"""Runs a job without fkat or with it, and collects what it left."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from fkat_core import RunFolder, RunFolderError
from harness.jobs import HERE, PATIENCE, Jobs, Zygote, wait_until

SCRIPT = Path(__file__).with_name("train.py")
BORROWING_PYTHON = HERE.parents[1] / ".venv-trainers" / "bin" / "python"
FKAT_RUN = (sys.executable, "-m", "fkat_core", "run")
ENVIRONMENT = {
    "PYTHONPATH": str(HERE.parent),
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "",  # as in a real job, where a buffer can be lost or written twice
    # Only the C++ compiler's work is cached, or the second side would compile less than the first.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}


@dataclasses.dataclass
class Outcome:
    statuses: list
    stdout: list
    stderr: str
    states: dict  # by rank, from Training.record
    files: dict
    processes: list
    seconds: float
    summary: dict | None
    profiled: list  # steps


class Side(Zygote):
    """Forks jobs from an interpreter that was started by the real `fkat run`, or by nothing."""

    def __init__(self, folder, observed, forks=True):
        self.name, self.prefix = ("with", FKAT_RUN) if observed else ("without", ())
        if not forks:  # all of its jobs will be fresh
            return
        self._lock, self._environment = threading.Lock(), folder / f"{self.name}.json"
        self._environment.touch()
        self._given = os.environ | ENVIRONMENT
        with open(folder / f"{self.name}.log", "w") as log:
            self._process = subprocess.Popen(
                [*self.prefix, sys.executable, "-P", SCRIPT.with_name("preload.py"), self._environment],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                cwd=folder,
                env=self._given,
            )

    def fork(self, job):
        wait_until(lambda: self._environment.read_text().endswith("\n"))
        added = json.loads(self._environment.read_text()).items() - self._given.items()  # by `fkat run`
        # Each job stands for a launch of its own, and is no subprocess of the interpreter that forks it.
        kept = {name: value for name, value in added if name not in ("_FKAT_OWNER", "_FKAT_LAUNCH_LOCK")}
        if kept.get("_FKAT_LAUNCH_FOLDER"):
            kept["_FKAT_LAUNCH_FOLDER"] = job["cwd"]
        with self._lock:
            super().fork(job | {"env": job["env"] | kept})

    def run(self, case, steps, folder, fresh=False, linger=30, **env):
        """`linger` is how many seconds the job's other processes get to end after it."""
        folder = folder / self.name
        (folder / ".jobs").mkdir(parents=True)
        jobs = Jobs(folder, self)
        env = {**ENVIRONMENT, "DIFFERENTIAL_STATES": folder / ".jobs", **env}
        try:
            started = self._start(jobs, case, steps, fresh, env)
            began = time.monotonic()
            with contextlib.suppress(AssertionError):  # a job that hangs has the status None
                wait_until(lambda: None not in [job.returncode for job in started], 600 if case.fresh else PATIENCE)
            seconds, statuses = time.monotonic() - began, [job.returncode for job in started]
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not jobs.survivors(), linger)
            processes = commands(jobs.survivors())
        finally:
            jobs.end_all()
        summary, profiled = None, []
        with contextlib.suppress(RunFolderError):
            summary = jobs.summary()
            profiled = profiled_steps(jobs.run_folder)
        return Outcome(
            statuses=statuses,
            stdout=[job.stdout.replace(str(folder), ".") for job in started],
            stderr="".join(job.stderr for job in started),
            states={path.stem: json.loads(path.read_text()) for path in sorted(folder.glob(".jobs/*.json"))},
            files=files(folder, case.unstable),
            processes=processes,
            seconds=seconds,
            summary=summary,
            profiled=profiled,
        )

    def _start(self, jobs, case, steps, fresh, env):
        if case.ranks > 1:
            return jobs.start_ranks(case.ranks, SCRIPT, case.name, steps, **env)
        if not (fresh or case.fresh):
            return [jobs.start(SCRIPT, case.name, steps, **env)]
        python = BORROWING_PYTHON if case.borrowed else sys.executable
        return [jobs.start_command(*self.prefix, python, *case.launcher, SCRIPT, case.name, steps, **env)]


def profiled_steps(run_folder):
    tables = (table for rank in RunFolder(run_folder).ranks.values() for table in rank.steps("train"))
    return sorted({step.number for table in tables for step in table if step.profiled})


def commands(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.append(" ".join(process.cmdline())[:200])
    return sorted(found)


def files(folder, unstable):
    """Each file's and folder's permissions and content by its name, less the time and the pid in TensorBoard's."""
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if name.parts[0] not in (".jobs", "fkat-runs"):
            is_stable = path.is_file() and not any(map(name.match, unstable))
            content = hashlib.sha256(path.read_bytes()).hexdigest()[:16] if is_stable else "any"
            found.setdefault(re.sub(r"(?<=tfevents)\..*", "", str(name)), []).append(
                f"{path.lstat().st_mode:o} {content}"
            )
    return found
