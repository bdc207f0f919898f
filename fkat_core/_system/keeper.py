"""The process that starts our helper processes and collects their statuses, so that the job is parent to none.

It runs as a script on the standard library alone. Each request is one byte with descriptors: a channel, and those
that the helper is to have. The channel brings an order, and carries back the helper's id and later its status.
"""

import contextlib
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import sys
from typing import Any, NoReturn

NUMBER = struct.Struct("i")
"""How a process id and an exit status are sent."""
_MOST_DESCRIPTORS = 16
_CANNOT_START = 127  # as a shell says it
_PR_SET_CHILD_SUBREAPER = 36


class Keeper:
    """Starts a helper for each request, and sends its exit status back on the request's channel."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._channels: dict[int, socket.socket] = {}

    def serve(self) -> None:
        """Take requests until the job wants no more helpers, then wait for the last helper to end."""
        woken = _wake_on_signals()
        while True:
            ready = select.select([self._requests.fileno(), woken], [], [])[0]
            if woken in ready:
                os.read(woken, 1024)
            self._collect(os.WNOHANG)
            if self._requests.fileno() in ready and not self._take_request():
                break
        if self._channels:
            self._requests.close()  # or the job would wait for our end
            self._collect(0)

    def _take_request(self) -> bool:
        """Read one request, and start its helper. False if there will be no more requests."""
        try:
            descriptors = socket.recv_fds(self._requests, 1, _MOST_DESCRIPTORS)[1]
        except ConnectionError:
            return False
        if not descriptors:
            return False
        channel = socket.socket(fileno=descriptors.pop(0))
        channel.set_inheritable(False)
        try:
            with channel.makefile("rb") as stream:
                order = marshal.load(stream)
            pid = os.fork()
        except (OSError, EOFError):
            channel.close()
        else:
            if pid == 0:
                _become_helper(order, channel, descriptors)
            self._channels[pid] = channel
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _collect(self, flags: int) -> None:
        while self._channels:
            pid, status = os.waitpid(-1, flags)
            if pid == 0:
                return
            if pid in self._channels:
                with self._channels.pop(pid) as channel, contextlib.suppress(OSError):
                    channel.send(NUMBER.pack(os.waitstatus_to_exitcode(status)))


def _become_helper(order: dict[str, Any], channel: socket.socket, descriptors: list[int]) -> NoReturn:
    try:
        if order["own_session"]:
            os.setsid()
        else:
            os.setpgid(0, 0)
        channel.send(NUMBER.pack(os.getpid()))  # only now, as the job may kill that group at once
        os.nice(order["niceness"])
        _renumber(descriptors, order["numbers"])
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)  # which the shell and Python have had us ignore
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(order["command"][0], order["command"], order["environment"])
    finally:
        os._exit(_CANNOT_START)


def _renumber(descriptors: list[int], numbers: list[int]) -> None:
    """Give the descriptors these numbers. They are moved aside first, as one may have another's new number."""
    above_all = max(numbers, default=0) + 1
    moved = [fcntl.fcntl(old, fcntl.F_DUPFD_CLOEXEC, above_all) for old in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)


def _wake_on_signals() -> int:
    """A descriptor that becomes readable when a child ends. Schedulers signal every process, so the rest is blocked."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    return woken


def _let_go_of_the_job(requests: int) -> None:
    """Leave the job's process group, and close inherited descriptors but for the standard three and `requests`."""
    os.setpgid(0, 0)
    os.set_inheritable(requests, False)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and descriptor != requests:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _adopt_orphans() -> None:
    """Become the parent of processes that a helper leaves behind.

    They would otherwise go to a container's first process, which may be the job.
    """
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def main(folder: str, descriptor: int) -> None:
    _let_go_of_the_job(descriptor)
    requests = socket.socket(fileno=descriptor)
    with contextlib.suppress(OSError):
        requests.send(b"!")
    with contextlib.suppress(OSError):
        os.chdir(folder)
    _adopt_orphans()
    Keeper(requests).serve()
    os._exit(0)  # the job takes the closing of its socket for our end


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
