"""py-spy, which reads another Python process's stacks from its memory, without stopping it."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core._system.stacks import Frame

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_PATIENCE = 10.0
_ATTEMPTS = 4  # a stack that changes while it is read gives an error
_NO_PYTHON = re.compile(
    r"find python version|find a python interpreter|get process executable name",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"permission denied|not permitted", re.IGNORECASE)


class Thread(NamedTuple):
    """A Python thread of another process, and its stack."""

    name: str
    is_main: bool
    frames: list[Frame]
    """Outermost first."""


class Unreadable(Exception):
    """A process's stacks cannot be read. The message says why, and what would help."""


def find_py_spy() -> str | None:
    """The path of py-spy, or None. It is looked for where its package has put it, and then on the PATH.

    The package's copy need not be on the PATH, nor beside this Python if packages are shared.
    """
    folders = []
    for distribution in importlib.metadata.distributions(name="py-spy"):
        files = distribution.files or ()
        folders += [os.path.dirname(file.locate()) for file in files if file.name == "py-spy"]
    return shutil.which("py-spy", path=os.pathsep.join([*folders, *os.get_exec_path()]))


def threads_of(py_spy: str, pid: int) -> list[Thread]:
    """The Python threads of a process, which are none if it is not Python or has ended. Raises Unreadable."""
    command = [py_spy, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    for _ in range(_ATTEMPTS):
        try:
            dump = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            problem = f"py-spy got no answer in {_PATIENCE:.0f} s. Its disk may be frozen."
            raise Unreadable(problem) from None
        if dump.returncode == 0:
            return [_thread(thread, pid) for thread in json.loads(dump.stdout)]
        if _REFUSED.search(dump.stderr):
            raise Unreadable(_missing_permission(pid))
        if _NO_PYTHON.search(dump.stderr) or not os.path.exists(f"/proc/{pid}"):
            return []
    raise Unreadable(f"py-spy says: {dump.stderr.strip().partition(os.linesep)[0]}")


def _thread(dumped: dict[str, Any], pid: int) -> Thread:
    name = dumped["thread_name"] or str(dumped["os_thread_id"] or dumped["thread_id"])
    is_main = dumped["os_thread_id"] == pid if dumped["os_thread_id"] else name == "MainThread"
    frames = [
        Frame(_absolute(frame["filename"], pid), frame["line"], frame["name"].rpartition(".")[2])
        for frame in reversed(dumped["frames"])
    ]
    return Thread(name, is_main, frames)


def _absolute(file: str, pid: int) -> str:
    if file.startswith(("/", "<")):
        return file
    return os.path.join(os.path.realpath(f"/proc/{pid}/cwd"), file)


def _missing_permission(pid: int) -> str:
    try:
        scope = _YAMA.read_text().strip()
    except OSError:
        scope = "0"
    again = f'sudo env "PATH=$PATH" fkat stacks --pid {pid}'
    container = "In a container, start that with --cap-add SYS_PTRACE."
    if scope == "3":
        reason = "kernel.yama.ptrace_scope is 3, which forbids it until a reboot."
        cure = "Start the job with `fkat run`."
    elif os.geteuid() == 0:
        reason = "reading its memory takes the capability CAP_SYS_PTRACE, which root lacks here."
        cure = container
    elif scope != "0":
        reason = f"kernel.yama.ptrace_scope is {scope}, so reading its memory takes CAP_SYS_PTRACE."
        cure = f"Run `{again}`, or `sudo sysctl kernel.yama.ptrace_scope=0`. {container}"
    else:
        reason = "reading its memory takes its own user's rights, or CAP_SYS_PTRACE."
        cure = f"Run `{again}`. {container}"
    return f"{reason} {cure}"
