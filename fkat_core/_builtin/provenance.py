"""Records what the job ran as and on: the git commit, the installed versions and the device."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fkat_core._system.accelerator import initialized_cuda
from fkat_core._system.helpers import run_command
from fkat_core._system.launch_folder import launch_folder
from fkat_core._system.threads import start_thread
from fkat_core._text.messages import StandAside
from fkat_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from fkat_core import Run

_GIT_PATIENCE = 30.0
_EXIT_PATIENCE = 2.0
_DEVICE_INTERVAL = 1.0
_DISTRIBUTION = re.compile(r"(.+?)-(\d[^-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")


class Provenance:
    """Records these facts on rank 0. It works in the background, as the checkout and packages may be on a slow disk."""

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.rank != 0:
            raise StandAside
        self._run = run
        self._has_named_devices = False
        script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
        places = [launch_folder() / script, launch_folder()]
        self._thread = start_thread("provenance", self._record_software, places)
        run.every(_DEVICE_INTERVAL, self._record_devices, own_thread=False)

    @hookimpl
    def on_finish(self) -> None:
        self._thread.join(_EXIT_PATIENCE)
        self._record_devices()

    def _record_software(self, places: list[Path]) -> None:
        self._run.add_provenance(python=platform.python_version(), packages=_packages(), cpu=_processor())
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            checkout = _checkout_around(places)
            if checkout is not None:
                self._run.add_provenance(**_git_state(checkout))

    def _record_devices(self) -> None:
        """Record the GPUs' names once the job has begun to use one, as torch has then read their properties."""
        cuda = None if self._has_named_devices else initialized_cuda()
        if cuda is None:
            return
        self._has_named_devices = True
        with contextlib.suppress(Exception):
            names = [cuda.get_device_properties(index).name for index in range(cuda.device_count())]
            self._run.add_provenance(devices=list(dict.fromkeys(names)))


def _checkout_around(places: list[Path]) -> Path | None:
    for place in places:
        # A launcher's script, such as `-m`'s, lies in an environment, which may be inside some checkout.
        if "site-packages" in place.parts:
            continue
        for folder in (place, *place.parents):
            if (folder / ".git").exists():
                return folder
    return None


def _git_state(checkout: Path) -> dict[str, object]:
    """Return the commit and whether the checkout is dirty. Untracked files, such as the run folder, do not count."""
    git = ["git", "--no-optional-locks", "-C", str(checkout)]
    status = run_command([*git, "status", "--porcelain=v2", "--branch", "-uno"], _GIT_PATIENCE).stdout
    commit = re.search(rb"^# branch.oid ([0-9a-f]+)$", status, re.MULTILINE)
    if commit is None:
        return {}
    change = re.search(rb"^[12u] ", status, re.MULTILINE)
    return {"git_commit": commit[1].decode(), "git_dirty": change is not None}


def _packages() -> dict[str, str]:
    """Return the installed packages' versions, taken from the names of their metadata folders.

    Reading each one's metadata would hold the GIL for a second.
    """
    versions: dict[str, str] = {}
    for folder in list(sys.path):
        with contextlib.suppress(OSError, TypeError):
            for entry in os.listdir(folder):
                match = _DISTRIBUTION.fullmatch(entry)
                if match:
                    name = re.sub(r"[_.]+", "-", match[1]).lower()
                    versions.setdefault(name, match[2])
    return dict(sorted(versions.items()))


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        name = re.search(r"model name\s*: (.*)", file.read(2000))
        if name:
            return name[1]
    return platform.machine()
