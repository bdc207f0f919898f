"""Finds or makes the run folder that a starting process belongs to."""

import contextlib
import errno
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import attrs

from fkat_core._cluster.ranks import Place
from fkat_core._plugins.loading import Loaded
from fkat_core._plugins.options import plain
from fkat_core._plugins.settings import CoreOptions, Settings
from fkat_core._runtime import launch_command
from fkat_core._store import layout, staging
from fkat_core._store.reader import RunFolderError, read_format
from fkat_core._store.writer import Writer
from fkat_core._system import cells, processes
from fkat_core._system.launch_folder import launch_folder
from fkat_core._system.stacks import frames_of
from fkat_core._text.messages import say
from fkat_core._text.secrets import redact_command, redact_value

LAUNCH_LIST = "_FKAT_LAUNCH_LIST"
"""Names a file in which `fkat run` learns of each process's folder, and of exceptions that no run has seen."""
_POOL = os.path.join("multiprocessing", "pool.py")


def describe_process(place: Place, loaded: list[Loaded], is_subprocess: bool = False) -> dict[str, object]:
    options = {plugin.name: plugin.recordable() for plugin in loaded}
    return {
        "rank": place.rank,
        "local_rank": place.local_rank,
        "world_size": place.world_size,
        "host": socket.gethostname(),
        "slurm_node": os.environ.get("SLURMD_NODENAME"),
        "machine": processes.machine(),
        "pid": os.getpid(),
        "mark": processes.birth_mark(os.getpid()),
        "parent": os.getppid(),
        "in_pool": any(frame.file.endswith(_POOL) for frame in frames_of(sys._getframe())),
        "is_worker": _is_worker(),
        "is_subprocess": is_subprocess,
        "user": os.geteuid(),
        "thread": threading.get_ident(),
        "command": _running_cell() or redact_command(sys.argv),
        "launched_as": launch_command.recorded(),
        "launch_seconds": 0.0 if os.getpid() in _recorded_until else launch_command.delay(),
        "cwd": str(launch_folder()),
        "started": _start_of_this_record(),
        "opened": time.time(),
        "options": {name: given for name, given in options.items() if given},
    }


def announce(run_folder: Path, place: Place) -> None:
    """Print where the run is recorded, unless `fkat run` or a notebook that records its cells will at the end."""
    if place.rank == 0 and processes.LAUNCH_ID not in os.environ and cells.recorded_since is None:
        here = launch_folder()
        say(f"recording to {run_folder.relative_to(here) if run_folder.is_relative_to(here) else run_folder}")


def _running_cell() -> list[str]:
    """In a notebook, return the running cell's name in a list. It replaces the command, which is only the kernel's."""
    names = (cells.name_of(frame.file) for frame in frames_of(sys._getframe()))
    return [name for name in names if name][:1] if cells.is_in_kernel() else []


def _is_worker() -> bool:
    """Whether this is a multiprocessing child or a Ray actor, whose owner may kill it once it has the result."""
    parent_of = getattr(sys.modules.get("multiprocessing"), "parent_process", bool)
    return bool(parent_of()) or "".join(sys.argv[:1]).endswith("ray/_private/workers/default_worker.py")


_recorded_until: dict[int, float] = {}


def _start_of_this_record() -> float:
    """Return the time from which this run's start-up is counted, which is usually when the process started.

    The process's earlier runs are left out, and so is a notebook's earlier work.
    """
    earliest = _recorded_until.get(os.getpid()) or processes.started_at()
    if cells.recorded_since is not None:
        return max(earliest, cells.recorded_since)
    return time.time() if cells.is_in_kernel() else earliest


def note_end_of_record() -> None:
    _recorded_until[os.getpid()] = time.time()


def open_writer(settings: Settings, folder: Path, process: dict[str, object]) -> Writer:
    process = process | {"settings": _given_to_the_core(settings)}
    try:
        if (folder / layout.RUN_FILE).exists():
            read_format(folder)
        writer = Writer.create(folder, process, settings.core.max_disk, _staging_folder(settings.core))
    except RunFolderError as problem:
        if "run_id" in settings.core_given:
            raise settings.core_given["run_id"].error(problem) from None
        raise
    except OSError as problem:
        if "dir" in settings.core_given and _is_a_mistake(settings.core.dir, problem):
            raise settings.core_given["dir"].error(f"cannot write there ({problem.strerror})") from None
        writer = _elsewhere(settings, folder.name, process)
        writer.warn(f"cannot write to {folder} ({problem.strerror}), so the run is kept in {writer.run_folder}.")
    _tell_the_launcher(writer, role="subprocess" if process["is_subprocess"] else "folder")
    return writer


def _tell_the_launcher(writer: Writer, role: str) -> None:
    listing = os.environ.get(LAUNCH_LIST)
    if not listing:
        return
    # It fails if this rank is on another node than the launcher.
    with contextlib.suppress(OSError), open(os.open(listing, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(layout.encode({role: str(writer.target), "staged": str(writer.folder)}))


def _given_to_the_core(settings: Settings) -> dict[str, object]:
    values = {name: getattr(settings.core, name) for name in settings.core_given}
    if "local_plugins" in values:
        values["local_plugins"] = list(settings.core.local_plugins)  # by name, as they may be the job's objects
    return {name: redact_value(plain(value), name) for name, value in values.items()}


def _is_a_mistake(runs: Path, problem: OSError) -> bool:
    """Whether the `dir` setting is at fault. It is not if the disk is full, or another user made the folder first."""
    return problem.errno not in (errno.ENOSPC, errno.EDQUOT) and not os.path.isdir(runs)


def _staging_folder(options: CoreOptions) -> Path | None:
    if isinstance(options.staging, Path):
        return options.staging
    if options.staging == "off" or not staging.is_remote(options.dir):
        return None
    for folder in (tempfile.gettempdir(), "/tmp", "/dev/shm"):
        if not staging.is_remote(Path(folder)) and os.access(folder, os.W_OK):
            return Path(folder)
    return None


def _elsewhere(settings: Settings, run_id: str, process: dict[str, object]) -> Writer:
    """Create the record in another folder, as the intended one cannot be written.

    The default folder is tried first, as it outlasts the node, and then a temporary one.
    """
    usual = attrs.evolve(settings.core, dir=launch_folder() / CoreOptions().dir)
    if usual.dir != settings.core.dir:
        with contextlib.suppress(OSError):
            return Writer.create(usual.dir / run_id, process, usual.max_disk, _staging_folder(usual))
    try:
        return Writer.create(Path(tempfile.mkdtemp(prefix="fkat-runs-")) / run_id, process, settings.core.max_disk)
    except OSError:
        if not os.path.isdir("/dev/shm"):
            raise
        folder = Path(tempfile.mkdtemp(prefix="fkat-runs-", dir="/dev/shm")) / run_id
        return Writer.create(folder, process, min(settings.core.max_disk, 20_000_000))
