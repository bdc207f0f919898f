"""An idle process beside `fkat run`, which helps it to relay signals.

A signal does not say whom it was sent to. The witness is in the same process group and keeps all signals pending, so a
signal that it has received too went to the whole group. Also, `fkat run` can do nothing while it is stopped, so the
witness passes SIGSTOP on to the job, and wakes `fkat run` if the job has been continued without it.
"""

import contextlib
import os
import signal
import struct

from fkat_core._system.processes import await_readable, is_suspended

_MESSAGE = struct.Struct("i")  # the job's id, and after that a signal's number or _JOB_HAS_STOPPED
_JOB_HAS_STOPPED = 0
_INTERVAL = 0.2


class Witness:
    """The launcher's handle on the witness process. Create it while all signals are blocked."""

    def __init__(self) -> None:
        # We keep the reading end too, so that a witness that has died costs us no SIGPIPE to relay.
        self._questions, self._ask = os.pipe()
        self._hear, answers = os.pipe()
        launcher = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for descriptor in (self._ask, 0, 1, 2):
                    os.close(descriptor)
                _attend(launcher, self._questions, answers)
            finally:
                os._exit(0)
        os.close(answers)

    def follow(self, job: int) -> None:
        os.write(self._ask, _MESSAGE.pack(job))

    def has_seen(self, number: int) -> bool:
        os.write(self._ask, _MESSAGE.pack(number))
        return os.read(self._hear, 1) == b"\1"

    def note_job_has_stopped(self) -> None:
        os.write(self._ask, _MESSAGE.pack(_JOB_HAS_STOPPED))

    def close(self) -> None:
        for descriptor in (self._ask, self._hear, self._questions):
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _attend(launcher: int, questions: int, answers: int) -> None:
    """The witness's main loop: answer the launcher until it closes its pipe."""
    job = _read(questions)
    job_was_stopped = False
    while job is not None:
        if not await_readable(questions, _INTERVAL):
            job_was_stopped = _keep_in_step(launcher, job, job_was_stopped)
            continue
        number = _read(questions)
        if number is None:
            return
        if number == _JOB_HAS_STOPPED:
            job_was_stopped = True
            continue
        if number == signal.SIGCONT:
            job_was_stopped = False
        is_pending = number in signal.sigpending()
        if is_pending:
            signal.sigwait([number])
        os.write(answers, bytes([is_pending]))


def _read(questions: int) -> int | None:
    data = os.read(questions, _MESSAGE.size)
    return _MESSAGE.unpack(data)[0] if data else None


def _keep_in_step(launcher: int, job: int, job_was_stopped: bool) -> bool:
    """If only the launcher is stopped, stop the job too or wake the launcher. Returns whether the job is stopped."""
    if is_suspended(job):
        return True
    if not is_suspended(launcher, by_debugger=False):
        return False
    if job_was_stopped:
        # To ourselves too, so that it counts as sent to the group, and is not relayed.
        os.kill(os.getpid(), signal.SIGCONT)
        os.kill(launcher, signal.SIGCONT)
        return False
    os.kill(job, signal.SIGSTOP)
    return True
