"""The SLURM batch job that this process runs in, through SLURM's own commands."""

import os
import subprocess
from typing import NamedTuple, Self

from fkat_core._text.messages import SettingsError


class SlurmError(Exception):
    """One of SLURM's commands has failed."""


class BatchJob(NamedTuple):
    """A job that sbatch has started, and how often SLURM has restarted it."""

    number: int
    name: str
    """What SLURM's commands call it. The number of an array's last task would mean the whole array to them."""
    restarts: int

    @classmethod
    def current(cls) -> Self:
        number = os.environ.get("SLURM_JOB_ID", "")
        if not number.isdecimal():
            advice = "Put the command in a script, and give that to sbatch"
            raise SettingsError(f"this is not a SLURM job. {advice}")
        name = number
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            name = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        return cls(int(number), name, int(os.environ.get("SLURM_RESTART_COUNT", 0)))

    def is_running(self) -> bool:
        """False once it has been cancelled, preempted or requeued, or has run out of time."""
        return self._field("%T") == "RUNNING"

    def requeue(self, without_node: str | None) -> None:
        """Requeue the job, and exclude the node `without_node` if one is given.

        SLURM takes a new list of nodes only for a pending job, and holds a requeued one back long enough for that.
        """
        excluded = self._field("%x") if without_node else ""
        _call("scontrol", "requeue", self.name)
        if without_node:
            nodes = ",".join(filter(None, [excluded, without_node]))
            _call("scontrol", "update", f"JobId={self.name}", f"ExcNodeList={nodes}")

    def _field(self, code: str) -> str:
        options = ["--noheader", "--states=all", f"--jobs={self.name}", f"--format={code}"]
        return _call("squeue", *options)


def _call(*command: str) -> str:
    # Such variables are the user's filters for squeue, which could hide this job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()
