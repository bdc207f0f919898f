"""Runs a command as if we were not there: each signal reaches it exactly once."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

_RELAYED = {getattr(signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")}
_PR_SET_PDEATHSIG = 1


def run_and_relay(command: list[str], environment: dict[str, str]) -> int:
    """The command shares our terminal and process group, so a signal to the group needs no relaying.

    A signal does not say whom it was sent to. So a witness, an idle process in the same group, holds them
    pending: what it has too went to the whole group.
    """
    relayed = {number for number in _RELAYED if signal.getsignal(number) is not signal.SIG_IGN}
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, relayed | {signal.SIGCHLD})
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, we would never hear of the end
    witness = _Witness()

    def prepare_child() -> None:
        _die_with_parent()
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
        while child.poll() is None:
            number = signal.sigwait(relayed | {signal.SIGCHLD})
            if number != signal.SIGCHLD and not witness.has_seen(number):
                child.send_signal(number)
        return child.returncode
    finally:
        witness.end()
        for number in relayed:
            signal.signal(number, signal.SIG_IGN)  # the command has ended, and so has its say in our status
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """After the command: Ctrl-C and SIGTERM cut our own work short, with KeyboardInterrupt."""
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class _Witness:
    def __init__(self) -> None:
        questions, self._ask = os.pipe()
        self._hear, answers = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for descriptor in (self._ask, 0, 1, 2):
                    os.close(descriptor)
                while asked := os.read(questions, 1):
                    seen = asked[0] in signal.sigpending() and signal.sigwait([asked[0]])
                    os.write(answers, bytes([bool(seen)]))
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    def has_seen(self, number: int) -> bool:
        time.sleep(0.05)  # a scheduler signals the job's processes one after another
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._hear, 1) == b"\1"
        except OSError:
            return False

    def end(self) -> None:
        os.close(self._ask)
        os.close(self._hear)
        os.waitpid(self._pid, 0)


def _die_with_parent() -> None:
    """SIGKILL cannot be relayed, so the kernel is asked to pass it on."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
