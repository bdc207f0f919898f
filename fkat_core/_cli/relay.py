"""Runs a command as if we were not there: each signal reaches it exactly once, and we stop and go on when it does."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

from fkat_core._cli.witness import Witness

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT, signal.SIGCHLD}
_SCHEDULERS_ROUND = 0.05  # seconds in which a scheduler signals a job's processes one after another
_PR_SET_PDEATHSIG = 1


def run_and_relay(command: list[str], environment: dict[str, str]) -> int:
    """Run the command and pass signals on to it. Returns its exit status, negative for a signal.

    The command shares our terminal and process group, so a signal to the group needs no relaying.
    """
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
    # If SIGCHLD were ignored, we would never hear of the end.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def prepare_child() -> None:
        _die_with_parent()
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)

    try:
        with contextlib.closing(Witness()) as witness:
            child = subprocess.Popen(
                command,
                env=environment,
                close_fds=False,
                preexec_fn=prepare_child,
            )
            witness.follow(child.pid)
            child.returncode = _relay_until_the_end(child.pid, witness)
            return child.returncode
    finally:
        # The command has ended, so no later signal may change our exit status.
        for number in _CATCHABLE - _JOB_CONTROL:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """After the command: Ctrl-C and SIGTERM cut our own work short, with KeyboardInterrupt."""
    earlier = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        earlier[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _relay_until_the_end(job: int, witness: Witness) -> int:
    while True:
        # Any child, as the first process of a container also has to collect the orphans.
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if pid == 0:
            _relay_next_signal(job, witness)
        elif pid == job and os.WIFSTOPPED(status):
            _stop_too(os.WSTOPSIG(status), witness)
        elif pid == job:
            return os.waitstatus_to_exitcode(status)


def _relay_next_signal(job: int, witness: Witness) -> None:
    number = _next_signal()
    if number is None:
        return
    time.sleep(_SCHEDULERS_ROUND)
    went_to_our_group = witness.has_seen(number)
    with contextlib.suppress(OSError):
        if not went_to_our_group or os.getpgid(job) != os.getpgrp():
            os.kill(job, number)


def _next_signal() -> int | None:
    """Wait for a signal. None for the SIGCHLD with which the kernel tells of a child of ours."""
    if sys.platform == "darwin":  # which does not say who has sent it
        number = signal.sigwait(_CATCHABLE)
        return None if number == signal.SIGCHLD else number
    received = signal.sigwaitinfo(_CATCHABLE)
    is_from_kernel = received.si_code > 0
    return None if received.si_signo == signal.SIGCHLD and is_from_kernel else received.si_signo


def _stop_too(number: int, witness: Witness) -> None:
    """Stop by the same signal, so that the shell hears of it as it would from the job. Returns once continued."""
    if signal.SIGCONT in signal.sigpending():
        return  # the job is about to go on, and a stop would discard that signal
    witness.note_job_has_stopped()
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _die_with_parent() -> None:
    """In the child: have the kernel kill this process when `fkat run` dies, as SIGKILL cannot be relayed."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
