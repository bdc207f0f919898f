"""Runs srun, and ends the tasks that a failed one has left waiting.

srun's own ways would also end a rank that is saving: `--wait` counts from the first exit, even a successful one,
and `--kill-on-bad-exit` takes a clean stop after SIGTERM for a failure.
"""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable

from fkat_core._system.processes import await_readable
from fkat_core._text.messages import say

# What srun says of a task that has failed, as in "srun: error: n2: task 1: Exited with exit code 1".
_TASK_FAILED = re.compile(
    rb"srun: error: \S+: tasks? \S+: "
    rb"(?!Terminated|Exited with exit code 143)[^\n]*\n"
)
_OVERLAP = 4096  # bytes, as a message may come in two reads
_POLL_SECONDS = 0.5


def run_step(srun: list[str], patience: float, give_up: Callable[[], bool]) -> int:
    """Run srun, and return its exit status.

    Once a task has failed, `give_up` is asked every `patience` seconds whether to end the others.
    """
    # These two are switched off, whatever the site's defaults are.
    command = [srun[0], "--wait=0", "--kill-on-bad-exit=0", *srun[1:]]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as step:
        assert step.stderr
        messages = _Messages(step.stderr.fileno())
        deadline = None
        while messages.pass_on(_POLL_SECONDS):
            if deadline is None and messages.tell_of_a_failure:
                deadline = time.monotonic() + patience
            if deadline is None or time.monotonic() < deadline:
                continue
            deadline = time.monotonic() + max(patience, _POLL_SECONDS)
            if give_up():
                say("a task has failed, so the others are ended.")
                step.terminate()  # on which srun kills them
                deadline = float("inf")
    return step.returncode


class _Messages:
    """srun's standard error, which has that of the tasks too."""

    def __init__(self, descriptor: int) -> None:
        self.tell_of_a_failure = False
        self._descriptor = descriptor
        self._recent = b""

    def pass_on(self, timeout: float) -> bool:
        """Copy what comes within the timeout to our own standard error. False once srun has closed its end."""
        if not await_readable(self._descriptor, timeout):
            return True
        data = os.read(self._descriptor, 65536)
        with contextlib.suppress(OSError):  # a full disk must not end the job
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()
        self._recent = self._recent[-_OVERLAP:] + data
        if _TASK_FAILED.search(self._recent):
            self.tell_of_a_failure = True
        return bool(data)
