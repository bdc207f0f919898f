"""A few numbers in shared memory, by which another process can follow this one and read its last moment."""

import fcntl
import mmap
import os
import tempfile
from collections.abc import Iterable

FIELDS = (
    "step",
    "stage",
    "phase",
    "since",
    "steps_done",
    "heartbeat",
    "want_stacks",
    "grace",
    "stop_signals",
    "idle",
    "exit_code",
    "steady",
    "moved",
)
STEP = FIELDS.index("step")
STAGE = FIELDS.index("stage")
PHASE = FIELDS.index("phase")
SINCE = FIELDS.index("since")
STEPS_DONE = FIELDS.index("steps_done")
HEARTBEAT = FIELDS.index("heartbeat")
WANT_STACKS = FIELDS.index("want_stacks")
GRACE = FIELDS.index("grace")
STOP_SIGNALS = FIELDS.index("stop_signals")
IDLE = FIELDS.index("idle")
EXIT_CODE = FIELDS.index("exit_code")
STEADY = FIELDS.index("steady")
MOVED = FIELDS.index("moved")
STACK_BYTES = 8000
_NUMBERS = 8 * len(FIELDS)
_SIZE = _NUMBERS + STACK_BYTES
_IDLE_BY_ITS_STACK = 0.5  # the driver writes 0 and 1


def memory_file(name: str) -> int:
    """The descriptor of a new, empty file that is on no disk."""
    try:
        return os.memfd_create(name)
    except (AttributeError, OSError):  # conda's Pythons lack it
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.NamedTemporaryFile(prefix=name, dir=in_memory) as file:
            return os.dup(file.fileno())


class SharedState:
    """Doubles in the order of FIELDS, a recent stack, then one byte for each signal that the run has caught.

    It lives in memory and not in the run folder, whose disk may fill up or vanish.
    """

    def __init__(self) -> None:
        self.descriptor = memory_file("fkat-pulse")
        os.write(self.descriptor, bytes(_SIZE))
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND | os.O_NONBLOCK)
        self._memory = mmap.mmap(self.descriptor, _SIZE)
        self.values: memoryview[float] = memoryview(self._memory)[:_NUMBERS].cast("d")
        self.values[STAGE] = -1
        self.values[EXIT_CODE] = -1

    def keep_stack(self, text: str) -> None:
        innermost = text.encode(errors="replace")[-STACK_BYTES:]
        self._memory[_NUMBERS:] = innermost.ljust(STACK_BYTES, b"\n")

    def presume_idle(self, is_idle: bool) -> None:
        """Record a guess, from the training thread's stack, at whether the job is idle.

        The next guess or batch may undo it. If the driver has said that the job is idle, that stands.
        """
        if self.values[IDLE] != 1:
            self.values[IDLE] = _IDLE_BY_ITS_STACK if is_idle else 0

    def watch_signals(self, numbers: Iterable[int]) -> None:
        """Forget the signals caught so far, and record which signal numbers ask for a stop.

        The bytes that arrive from now on also include any other signal that the job handles.
        """
        os.ftruncate(self.descriptor, _SIZE)
        self.values[STOP_SIGNALS] = sum(1 << number for number in numbers)

    def signals(self, skip: int = 0) -> bytes:
        return os.pread(self.descriptor, 1 << 24, _SIZE + skip)

    def close(self) -> None:
        """Release the shared memory. `values` can still be written afterwards, but no other process sees it."""
        shared = self.values
        self.values = memoryview(bytearray(shared.tobytes())).cast("d")
        shared.release()
        self._memory.close()
        os.close(self.descriptor)
