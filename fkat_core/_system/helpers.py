"""The one way in which fkat starts a process. The keeper starts it for us, so it is no child of the job."""

import contextlib
import functools
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from fkat_core._system import keeper
from fkat_core._system.detach import connected_pair, start_detached
from fkat_core._system.launch_folder import launch_folder
from fkat_core._system.own_cpu import own_cpu
from fkat_core._system.processes import await_readable, birth_mark, cpu_seconds, is_alive
from fkat_core._system.shared_state import memory_file

_END_PATIENCE = 1.0  # a process that is stuck in a frozen mount may not end even when it is killed
_UNKNOWN_STATUS = 255


class Helper:
    """A helper process. It runs in the launch folder, in its own process group, so signals to the job's group miss it.

    `descriptors` maps descriptor numbers in the helper to descriptors of ours. With `has_pipes`, `stdin` and `stdout`
    are pipes to it. Any other standard stream is /dev/null.

    A helper that is to give way to training by its `niceness` must not have its `own_session`. Linux's autogroups give
    each session an equal share, and an OpenMP team that loses a core that way takes thirty times as long over a small
    step.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        environment: Mapping[str, str],
        *,
        descriptors: Mapping[int, int] | None = None,
        has_pipes: bool = False,
        niceness: int = 0,
        own_session: bool = False,
    ) -> None:
        self.status: int | None = None
        """Its exit status once `wait` has seen it end, negative for a signal."""
        self._waiting = threading.Lock()
        given = dict(descriptors or {})
        with contextlib.ExitStack() as on_failure:
            with _connection.lock, contextlib.ExitStack() as its_ends:
                self._channel, its_channel = connected_pair()
                on_failure.enter_context(self._channel)
                its_ends.enter_context(its_channel)
                if has_pipes:
                    given |= self._open_pipes(on_failure, its_ends)
                _connection.request([its_channel.fileno(), *given.values()])
            order = {
                "command": [os.fsencode(word) for word in command],
                "environment": _encoded(environment),
                "numbers": list(given),
                "niceness": niceness,
                "own_session": own_session,
            }
            self._channel.sendall(marshal.dumps(order))
            pid = self._receive_number()
            if pid is None:
                raise ChildProcessError(f"cannot start {os.fspath(command[0])}")
            self._ours = on_failure.pop_all()
        self.pid = pid
        """Its process id."""
        self.mark = birth_mark(pid)
        """Its start time, which tells it from a later process with the same id."""
        own_cpu.add(self, functools.partial(cpu_seconds, pid))

    def wait(self, timeout: float | None = None) -> int | None:
        """Its status, or None if it is still running after `timeout` seconds."""
        if not self._waiting.acquire(timeout=-1 if timeout is None else timeout):
            return self.status
        try:
            is_open = self._channel.fileno() >= 0
            if self.status is None and is_open and await_readable(self._channel.fileno(), timeout):
                status = self._receive_number()
                self.status = _UNKNOWN_STATUS if status is None else status
        finally:
            self._waiting.release()
        return self.status

    def end(self) -> None:
        """Kill the helper and its process group if it is still running, and close our connections to it."""
        own_cpu.settle(self)
        if is_alive(self.pid, self.mark):
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait(_END_PATIENCE)
        self.leave()

    def leave(self) -> None:
        """Close our connections to the helper, and let it run on."""
        own_cpu.settle(self)
        with contextlib.suppress(OSError):
            self._ours.close()

    def _open_pipes(
        self,
        ours: contextlib.ExitStack,
        its_ends: contextlib.ExitStack,
    ) -> dict[int, int]:
        its_input, our_output = os.pipe()
        its_ends.callback(os.close, its_input)
        self.stdin = ours.enter_context(open(our_output, "wb"))  # noqa: SIM115
        our_input, its_output = os.pipe()
        its_ends.callback(os.close, its_output)
        self.stdout = ours.enter_context(open(our_input, "rb"))  # noqa: SIM115
        return {0: its_input, 1: its_output}

    def _receive_number(self) -> int | None:
        """Read a process id or an exit status from the channel. None if the keeper has gone."""
        data = self._channel.recv(keeper.NUMBER.size, socket.MSG_WAITALL)
        return keeper.NUMBER.unpack(data)[0] if data else None


def _encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


def run_command(
    command: Sequence[str | os.PathLike[str]],
    timeout: float,
    *,
    stdin: bytes = b"",
    environment: Mapping[str, str] | None = None,
    shows_errors: bool = False,
) -> subprocess.CompletedProcess[bytes]:
    """Use it in place of `subprocess.run`, whose process would be a child of the job.

    The command runs in the folder in which the job was launched, and its standard output is captured. With
    `shows_errors` it has the job's standard error. The status is 127 if there is no such program. After `timeout`
    seconds it is killed with all that it has started, and `subprocess.TimeoutExpired` is raised.
    """
    with (
        open(memory_file("fkat-input"), "r+b") as given,
        open(memory_file("fkat-output"), "rb") as output,
    ):
        given.write(stdin)
        given.seek(0)
        descriptors = {0: given.fileno(), 1: output.fileno()}
        if shows_errors:
            descriptors[2] = 2
        variables = os.environ if environment is None else environment
        helper = Helper(command, variables, descriptors=descriptors, own_session=True)
        try:
            status = helper.wait(timeout)
        finally:
            helper.end()
        if status is None:
            raise subprocess.TimeoutExpired(command, timeout)
        output.seek(0)
        return subprocess.CompletedProcess(command, status, output.read())


def dismiss_keeper() -> None:
    """Have the keeper end now, or else with its last helper. The next helper starts another."""
    _connection.close()


class _Connection:
    """The socket to this process's keeper, which is started with the first request."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while we have a helper's own descriptors, which a forked child would keep open."""
        self._socket: socket.socket | None = None

    def request(self, descriptors: list[int]) -> None:
        if self._socket is None or _hangs_up(self._socket, within=0):
            self._drop()
            command = [sys.executable, "-I", "-S", keeper.__file__, str(launch_folder())]
            self._socket = start_detached(command)
        socket.send_fds(self._socket, [b"!"], descriptors)

    def close(self) -> None:
        with self.lock:
            leaving = self._socket
            self._socket = None
        if leaving is not None:
            with leaving, contextlib.suppress(OSError):
                leaving.shutdown(socket.SHUT_WR)
                _hangs_up(leaving, within=_END_PATIENCE)

    def after_fork(self) -> None:
        """A forked child that needs a keeper starts its own."""
        self.lock = threading.RLock()
        self._drop()

    def _drop(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


def _hangs_up(connection: socket.socket, within: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(1000 * within))


_connection = _Connection()
os.register_at_fork(
    before=lambda: _connection.lock.acquire(),
    after_in_parent=lambda: _connection.lock.release(),
    after_in_child=_connection.after_fork,
)
