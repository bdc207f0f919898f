"""What the system says about a process, and what our helper processes need. Without /proc, it says less."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fkat_core._system.launch_folder import launch_folder
from fkat_core._text.secrets import secrets_as_variables

LAUNCH_ID = "_FKAT_LAUNCH_ID"
"""Set by `fkat run`, to the id that it proposes for the run."""
_IMPORTED_AT = time.time()
_PIDFD_OPEN = 434
_helper_variables: dict[str, str] = {}
_LONGEST_POLL = 2**31 - 1  # milliseconds


def await_readable(descriptor: int, timeout: float | None) -> bool:
    """Wait until the descriptor can be read or its other end is closed. False if `timeout` seconds pass first."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(1000 * timeout, _LONGEST_POLL)))


def set_helper_variable(name: str, value: str) -> None:
    """Set a variable for the watcher and fkat's other helper processes. The job and its children do not get it."""
    _helper_variables[name] = value


def child_environment() -> dict[str, str]:
    """The environment for a helper process, with which it finds the job's modules and is not itself observed."""
    environment = {name: value for name, value in os.environ.items() if name != LAUNCH_ID}
    environment |= secrets_as_variables() | _helper_variables
    script_folder = ""
    if sys.argv:
        script_folder = os.path.dirname(os.path.normpath(launch_folder() / sys.argv[0]))
    # Not the script's folder, where a file of the user's may hide a module that a report needs.
    paths = [path for path in sys.path if path not in ("", script_folder)]
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def exit_with_parent(parent: int, linger: float = 0.0) -> None:
    """In a helper process: end `linger` seconds after the process `parent` has, with any group that we lead."""
    mark = birth_mark(parent)

    def watch() -> None:
        while is_alive(parent, mark):
            time.sleep(0.2)
        time.sleep(linger)
        leads_group = os.getpgrp() == os.getpid()
        os.kill(0 if leads_group else os.getpid(), signal.SIGKILL)

    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # it has the mask of the thread that started it
    threading.Thread(target=watch, daemon=True).start()


def reserve_standard_descriptors() -> None:
    """Open /dev/null in place of any of the descriptors 0, 1 and 2 that is closed.

    Otherwise a file of ours would take its number and get the job's output. It is read-only, so writing still fails.
    """
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)


def kill_daemonic_children() -> None:
    """Kill multiprocessing's daemonic children, which multiprocessing itself would end at a normal exit.

    A DataLoader worker that is stuck would never notice that its parent has gone.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing:
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()


def own_pidfd() -> int | None:
    """A new pidfd for this process, or None where the system has none.

    The system call is made by its number, as conda's Pythons are built without `os.pidfd_open`.
    """
    if sys.platform != "linux":
        return None
    import ctypes

    descriptor = int(ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0))
    return descriptor if descriptor >= 0 else None


def machine() -> str:
    """An identifier that is the same for two processes exactly when they see the same process ids."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            os.readlink("/proc/self/ns/pid"),
        ]
    return " ".join(parts)


class _Stat(NamedTuple):
    """Some fields of /proc/PID/stat."""

    state: bytes
    parent: int
    start_ticks: int
    cpu_ticks: int
    """Its CPU time, including that of the children that it has waited for."""


def _stat(pid: int) -> _Stat | None:
    try:
        data = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    fields = data.rpartition(b")")[2].split()  # after the program's name, which may hold anything
    if not fields:
        return None
    return _Stat(fields[0], int(fields[1]), int(fields[19]), sum(map(int, fields[11:15])))


def _state(pid: int) -> bytes | None:
    stat = _stat(pid)
    return stat.state if stat else None


def birth_mark(pid: int) -> int | None:
    """A process's start time in clock ticks, which tells it from a later one with the same id. None if unknown."""
    stat = _stat(pid)
    return stat.start_ticks if stat else None


def is_alive(pid: int, mark: int | None = None) -> bool:
    """Whether a process runs under this id and, given a birth mark, whether it is still the same one."""
    stat = _stat(pid)
    if stat:
        has_ended = stat.state in (b"Z", b"X")
        return not has_ended and mark in (None, stat.start_ticks)
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return mark is None


def parent_of(pid: int) -> int:
    """The id of a process's parent, or 0 if it is not known."""
    stat = _stat(pid)
    return stat.parent if stat else 0


def descendants(pid: int) -> list[int]:
    """The ids of a process's children, of theirs, and so on."""
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    children = defaultdict(list)
    for child in pids:
        stat = _stat(child)
        if stat:
            children[stat.parent].append(child)
    found = [pid]
    for parent in found:  # which grows meanwhile
        found += children[parent]
    return found[1:]


def is_suspended(pid: int, by_debugger: bool = True) -> bool:
    state = _state(pid)
    return state == b"T" or (by_debugger and state == b"t")


def is_runnable(pid: int) -> bool:
    """Whether the process is running, or is only waiting for a core."""
    return _state(pid) == b"R"


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and of the children that it has waited for. 0 if it is not known."""
    stat = _stat(pid)
    return stat.cpu_ticks / os.sysconf("SC_CLK_TCK") if stat else 0.0


def running_seconds(thread: int) -> float:
    """For how long the thread with this native id has had a core. 0 if it is not known."""
    running, _ = _scheduled_seconds(thread)
    return running


def runnable_seconds(pid: int) -> float:
    """For how long a process's main thread has run or waited for a core. A wait only counts once it is over."""
    return sum(_scheduled_seconds(pid))


def _scheduled_seconds(thread: int) -> tuple[float, float]:
    with contextlib.suppress(OSError, ValueError):
        running, waiting, *_ = Path(f"/proc/{thread}/schedstat").read_bytes().split()
        return int(running) / 1e9, int(waiting) / 1e9
    return 0.0, 0.0


def started_at() -> float:
    """When this process began, in seconds since 1970."""
    mark = birth_mark(os.getpid())
    if mark is None or sys.platform != "linux":
        return _IMPORTED_AT
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - mark / os.sysconf("SC_CLK_TCK")
    return time.time() - max(age, 0)


def resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError as error:
        if error.errno is None:  # such as the TimeoutError of the job's own signal handler
            raise
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def memory_figure(file: str, name: str) -> int | None:
    """Bytes, from a line such as `VmHWM:  1024 kB` under /proc."""
    with contextlib.suppress(OSError, IndexError):
        data = Path("/proc", file).read_bytes()
        after_name = data.partition(f"{name}:".encode())[2]
        return 1024 * int(after_name.split()[0])
    return None
