"""What Linux tells of the job's threads and processes. A thread is named as `threading.get_ident` names it."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# The system calls that wait for a descriptor: read, readv, recvfrom, recvmsg, and the forms of poll, select and epoll.
_WAITS_FOR_DATA = {
    "x86_64": {0, 19, 45, 47, 7, 271, 23, 270, 232, 281, 441},
    "aarch64": {63, 65, 207, 212, 73, 72, 22, 441},
}
# The low bits of a CPU clock's id. `pthread_getcpuclockid` may crash on a thread that has just ended.
_OF_A_PROCESS = 2
_OF_A_THREAD = 6


class SystemCall(NamedTuple):
    """A system call in which a thread is blocked."""

    number: int
    first_argument: int


class Clocks:
    """Which threads or processes have run lately, by their CPU clocks."""

    def __init__(self) -> None:
        self._readings: deque[dict[int, int]] = deque(maxlen=3)  # two intervals, as work may lie across a look

    def read_threads(self) -> None:
        native_ids = _native_ids()
        self._read({thread: _clock_id(native_ids[thread], _OF_A_THREAD) for thread in native_ids})

    def read_processes(self, pids: Iterable[int]) -> None:
        self._read({pid: _clock_id(pid, _OF_A_PROCESS) for pid in pids})

    def has_advanced(self, owner: int) -> bool:
        known = [reading[owner] for reading in self._readings if owner in reading]
        return len(set(known)) > 1

    def may_have_run(self, owner: int) -> bool:
        return self.has_advanced(owner) or any(owner not in reading for reading in self._readings)

    def _read(self, clocks: dict[int, int]) -> None:
        reading = {}
        for owner, clock in clocks.items():
            with contextlib.suppress(OSError):  # it has ended, or this is not Linux
                reading[owner] = time.clock_gettime_ns(clock)
        self._readings.append(reading)


def system_call(thread: int) -> SystemCall | None:
    """The system call in which the thread is blocked, or None."""
    with contextlib.suppress(OSError, LookupError, ValueError):
        number, argument, *_ = _file_of(thread, "syscall").split()
        return SystemCall(int(number), int(argument, 16))
    return None


def waits_for_data(thread: int) -> bool:
    """Whether the thread is blocked waiting for data, as on a socket or a pipe, and not in a sleep or on a lock."""
    call = system_call(thread)
    return call is not None and call.number in _WAITS_FOR_DATA.get(os.uname().machine, ())


def bytes_read(thread: int) -> int:
    """The bytes that the thread has got from `read`, whatever their source. A socket's `recv` is not counted."""
    with contextlib.suppress(OSError, LookupError, ValueError):
        return int(_file_of(thread, "io").split()[1])
    return 0


def _clock_id(native_id: int, kind: int) -> int:
    return (~native_id << 3) | kind


def _file_of(thread: int, name: str) -> str:
    return Path(f"/proc/self/task/{_native_ids()[thread]}/{name}").read_text()


def _native_ids() -> dict[int, int]:
    threads = [*threading.enumerate(), threading.current_thread()]
    started = [(thread.ident, thread.native_id) for thread in threads]
    return {ident: native_id for ident, native_id in started if ident and native_id}
