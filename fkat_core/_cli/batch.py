"""`fkat slurm`: a batch script's logic. It runs the job step, and requeues the job if another attempt may succeed."""

import argparse
import os
import shutil
import signal
import socket
from pathlib import Path
from typing import Any

from fkat_core._cli.job_step import run_step
from fkat_core._cli.launch import shell_status
from fkat_core._cli.reading import argument_type
from fkat_core._cluster.slurm import BatchJob, SlurmError
from fkat_core._plugins.settings import where_runs_are
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder, RunFolderError
from fkat_core._summary.data import summarize
from fkat_core._summary.status import current_processes
from fkat_core._text.messages import SettingsError, say
from fkat_core._text.units import parse_seconds

_EXAMPLE = "exec fkat slurm srun fkat run train.py"
_PORTS = range(20_000, 30_000)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "slurm",
        help="in a batch script: run srun, and requeue the job if that may help",
        usage="exec fkat slurm [--max-restarts N] [--patience TIME] srun [its options] fkat run ...",
    )
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=20,
        metavar="N",
        help="requeue no more often (20)",
    )
    parser.add_argument(
        "--patience",
        type=argument_type(parse_seconds),
        default="60s",
        metavar="TIME",
        help="how long the other tasks may go on after one has failed (60s)",
    )
    parser.add_argument("srun", nargs=argparse.REMAINDER, help="srun, with all its arguments")
    parser.set_defaults(handler=_run_job)


class _Attempt:
    """The processes that are added to a run folder from now on. An earlier attempt's crash must decide nothing."""

    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self._earlier = self._process_folders()
        self._crash_before_the_kill: dict[str, Any] | None = None

    def processes(self) -> list[Process]:
        if self._process_folders() == self._earlier:
            return []
        newest = current_processes(RunFolder(self.run_folder))
        return [process for process in newest if process.folder not in self._earlier]

    def give_up(self) -> bool:
        """Whether the remaining tasks are to be ended, now that one has failed. Not if one of them may be saving."""
        try:
            processes = self.processes()
            crash = self.crash()
        except (OSError, RunFolderError):  # we shall be asked again
            return False
        if any(process.stop or _has_finished(process) for process in processes):
            return False
        if crash and crash["cause"] == "terminated":
            return False
        self._crash_before_the_kill = crash
        return True

    def crash(self) -> dict[str, Any] | None:
        """The summary's crash. A rank that we have killed ourselves is never the culprit, unless no other is known."""
        if self._crash_before_the_kill:
            return self._crash_before_the_kill
        return summarize(self.run_folder)["crash"] if self.processes() else None

    def node_of(self, crash: dict[str, Any]) -> str | None:
        """SLURM's name for the node of a crash, which need not be the host's."""
        on_host = [process for process in self.processes() if process.host == crash["host"]]
        on_host.sort(key=lambda process: process.rank != crash["rank"])
        return on_host[0].info.get("slurm_node") if on_host else None

    def _process_folders(self) -> set[Path]:
        return set(self.run_folder.glob(f"{layout.RANKS}/*/[!.]*"))


def _has_finished(process: Process) -> bool:
    """Whether the process made a step and finished its training, whatever became of it afterwards."""
    closing = process.last_event("closing")
    return closing is not None and closing["status"] == "finished" and bool(process.last_step)


def _run_job(parsed: argparse.Namespace) -> int:
    job = BatchJob.current()
    _check(parsed.srun)
    core = where_runs_are()
    run_id = core.run_id or f"job-{job.number}"
    os.environ["FKAT_RUN_ID"] = run_id
    os.environ.setdefault("MASTER_ADDR", socket.gethostname())
    port = _PORTS[job.number % len(_PORTS)]  # jobs may share a node
    os.environ.setdefault("MASTER_PORT", str(port))
    attempt = _Attempt((core.dir / run_id).absolute())

    # SLURM kills what is left of a job when its script ends, so we sit out the SIGTERM that it sends first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = run_step(parsed.srun, parsed.patience, attempt.give_up)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # and now so does scontrol, which inherits this
    if status:
        try:
            _requeue_if_it_may_help(job, attempt, parsed.max_restarts)
        except SlurmError as error:
            say(str(error))
    return shell_status(status)


def _check(srun: list[str]) -> None:
    if not srun or Path(srun[0]).name != "srun":
        raise SettingsError(f"the command has to begin with srun, as in: {_EXAMPLE}")
    if not shutil.which(srun[0]):
        raise SettingsError(f"there is no command {srun[0]}")
    if os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        raise SettingsError(
            "this has to take the place of the batch script's shell, "
            f"which would die in a requeue and take it along. End the script with: {_EXAMPLE}"
        )


def _requeue_if_it_may_help(job: BatchJob, attempt: _Attempt, max_restarts: int) -> None:
    crash = attempt.crash()
    if not crash:
        say(f"the job is not requeued, as {attempt.run_folder} does not say why it has failed.")
    elif crash["action"] not in ("retry", "replace_node"):
        say(f"the job is not requeued. {crash['advice']}")
    elif job.restarts >= max_restarts:
        say(f"the job is not requeued, as it has reached --max-restarts={max_restarts}.")
    elif job.is_running():  # a requeue would bring back a job that somebody has cancelled
        node = attempt.node_of(crash) if crash["action"] == "replace_node" else None
        without = f" without the node {node}" if node else ""
        say(f"requeueing the job{without}. {crash['advice']}")
        job.requeue(without_node=node)
