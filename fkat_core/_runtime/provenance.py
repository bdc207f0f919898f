"""What the job ran as and on: the git commit, the installed versions and the device."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path

from fkat_core._store.writer import Writer
from fkat_core._system.accelerator import initialized_cuda
from fkat_core._system.helpers import run_command
from fkat_core._system.launch_folder import launch_folder
from fkat_core._system.threads import start_thread

_GIT_PATIENCE = 30.0
_EXIT_PATIENCE = 2.0
_DISTRIBUTION = re.compile(r"(.+?)-(\d[^-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")


class Provenance:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._thread: threading.Thread | None = None
        self._has_device = False

    def start(self) -> None:
        """In the background, as the checkout and the environment may be on a slow disk."""
        script = launch_folder() / (getattr(sys.modules.get("__main__"), "__file__", None) or ".")
        self._thread = start_thread("provenance", self._record, [script, launch_folder()])

    def look_for_device(self) -> None:
        """From any thread. It names only a GPU that the job has begun to use."""
        if self._thread and not self._has_device and (cuda := initialized_cuda()):
            self._has_device = True
            with contextlib.suppress(Exception):  # from properties that torch has read already
                names = [cuda.get_device_properties(index).name for index in range(cuda.device_count())]
                self._writer.event("provenance", devices=list(dict.fromkeys(names)))

    def finish(self) -> None:
        if self._thread:
            self._thread.join(_EXIT_PATIENCE)
            self.look_for_device()

    def _record(self, places: list[Path]) -> None:
        self._writer.event("provenance", python=platform.python_version(), packages=_packages(), cpu=_processor())
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            # A launcher's script, such as `-m`'s, lies in an environment, which may itself be inside some checkout.
            own = [place for place in places if "site-packages" not in place.parts]
            folders = (folder for place in own for folder in (place, *place.parents) if (folder / ".git").exists())
            if checkout := next(folders, None):
                self._writer.event("provenance", **_git(checkout))


def _git(checkout: Path) -> dict[str, object]:
    """Files that git does not track, as the run folder, leave a checkout clean."""
    command = ["git", "--no-optional-locks", "-C", str(checkout), "status", "--porcelain=v2", "--branch", "-uno"]
    said = run_command(command, _GIT_PATIENCE).stdout
    commit = re.search(rb"^# branch.oid ([0-9a-f]+)$", said, re.MULTILINE)
    return (
        {"git_commit": commit[1].decode(), "git_dirty": bool(re.search(rb"^[12u] ", said, re.MULTILINE))}
        if commit
        else {}
    )


def _packages() -> dict[str, str]:
    """By the names of their folders. Reading each one's metadata would hold the GIL for a second."""
    found: dict[str, str] = {}
    for folder in list(sys.path):
        with contextlib.suppress(OSError, TypeError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder))):
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(found.items()))


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        if name := re.search(r"model name\s*: (.*)", file.read(2000)):
            return name[1]
    return platform.machine()
