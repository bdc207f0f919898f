"""Whether the job died for lack of something. The errors that this causes seldom say so."""

import contextlib
import os
import re
import resource
import shutil
import tempfile
from typing import NamedTuple

from fkat_core import Crash, format_bytes
from fkat_core.toolkit import open_files

_NEARLY_ALL = 0.9  # as the call that failed has given back what it had taken
_LITTLE_SPACE = 10_000_000
_SHARED_MEMORY = "/dev/shm"
_NEEDS_FILES = re.compile(r"open files|ancdata|DataLoader worker.*exited|Pin memory thread|[Uu]nable to open")
_NEEDS_SHARED_MEMORY = re.compile(r"Bus error|shared memory|</torch_")
_NEEDS_SPACE = re.compile(r"No space left|PytorchStreamWriter|unexpected pos|file write failed")


class Shortage(NamedTuple):
    """A resource that has run out, and a sentence that says so."""

    resource: str
    sentence: str


def shortage(error: BaseException, crash: Crash) -> Shortage | None:
    """The resource that has run out, or None. Each is checked only if its lack can cause this error."""
    is_missing_file = isinstance(error, FileNotFoundError)
    is_of_the_system = isinstance(error, OSError | EOFError) and not is_missing_file
    found = None
    with contextlib.suppress(OSError):
        if _NEEDS_SHARED_MEMORY.search(crash.message):
            found = _of_shared_memory(crash)
        if not found and (is_of_the_system or _NEEDS_FILES.search(crash.message)):
            found = of_open_files()
        if not found and _NEEDS_SPACE.search(crash.message):
            found = _of_disk_space()
    return found


def of_open_files() -> Shortage | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = len(os.listdir("/proc/self/fd"))
    if limit == resource.RLIM_INFINITY or count < _NEARLY_ALL * limit:
        return None
    kind, most = open_files().most_common(1)[0]
    return Shortage(
        "open files",
        f"{count:,} files were open, of the {limit:,} allowed. {most:,} of them were {kind}.",
    )


def _of_shared_memory(crash: Crash) -> Shortage | None:
    """The shortage of /dev/shm, if it is nearly full or the error says that there is no space.

    The error's word is enough, as a worker that has died has freed its part.
    """
    space = shutil.disk_usage(_SHARED_MEMORY)
    if space.used < _NEARLY_ALL * space.total and "No space left" not in crash.message:
        return None
    return Shortage(
        "shared memory",
        f"{_SHARED_MEMORY}, through which DataLoader workers send their batches, holds only "
        f"{format_bytes(space.total)}. Enlarge it, as with Docker's --shm-size, or use fewer workers.",
    )


def _of_disk_space() -> Shortage | None:
    for folder in (os.getcwd(), tempfile.gettempdir()):
        free = shutil.disk_usage(folder).free
        if free < _LITTLE_SPACE:
            return Shortage("disk space", f"The disk of {folder} had {format_bytes(free)} left.")
    return None
