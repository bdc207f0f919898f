"""Tells the job's own processes from the subprocesses that it starts, such as a probe or the trials of a sweep.

A process that has a run is an owner. Under `fkat run`, so is the user's script once it has imported torch or a pool
of processes. An owner says so in a variable, and whatever it starts is a subprocess unless it is one of its ranks.
"""

import fcntl
import functools
import json
import os
import sys
import sysconfig
from pathlib import Path

import attrs

from fkat_core._cluster import ranks
from fkat_core._cluster.ranks import Place
from fkat_core._plugins.settings import CoreOptions, where_runs_are
from fkat_core._store import layout
from fkat_core._system import processes
from fkat_core._system.launch_folder import LAUNCH_FOLDER, launch_folder

OWNER = "_FKAT_OWNER"
LAUNCH_LOCK = "_FKAT_LAUNCH_LOCK"
"""Names a file of `fkat run`'s, which the first of several processes that train side by side locks."""
OWNERS_MODULES = ("torch", "multiprocessing.pool", "concurrent.futures.process")


@attrs.frozen
class _Owner:
    """What an owner tells the processes that it starts about itself."""

    machine: str
    pid: int
    mark: int | None
    run_id: str | None
    run_folder: str | None
    """None if it has no run so far."""
    rank: int
    world_size: int
    local_rank: str | None
    torchrun_id: str | None


def claim_job() -> None:
    """Make this process the owner, unless there is one or this is a launcher such as torchrun.

    `fkat run` has it called when one of OWNERS_MODULES has been imported.
    """
    if OWNER not in os.environ and not _is_installed_launcher():
        os.environ[OWNER] = _describe_self(where_runs_are().run_id, None, ranks.locate())


class Ownership:
    """Sets the variables that tell child processes who owns them and where the job was launched, until `give_up`."""

    def __init__(self, run_folder: Path, place: Place) -> None:
        told = {
            OWNER: _describe_self(run_folder.name, str(run_folder), place),
            LAUNCH_FOLDER: str(launch_folder()),
        }
        self._earlier = {name: os.environ.get(name) for name in told}
        os.environ.update(told)

    def give_up(self) -> None:
        for name, value in self._earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def folder_if_subprocess(options: CoreOptions, place: Place, job_id: str, run_number: int) -> Path | None:
    """The run folder of this process if it is a subprocess, and None if it is one of the job's own."""
    jobs_folder = options.dir / (options.run_id or job_id)
    owner = _living_owner()
    if owner is None:
        if not _trains_beside_another(place):
            return None
    elif _is_rank_of(owner, place):
        return None
    elif options.run_id not in (None, owner.run_id):  # it was given a name of its own
        return jobs_folder if owner.run_folder else None
    elif owner.run_folder:
        jobs_folder = Path(owner.run_folder)
    own_id = f"{jobs_folder.name[:80]}-{os.getpid()}-{os.urandom(2).hex()}"
    agreed = ranks.agree_on_run_id(own_id, -run_number) if run_number and _has_own_peers(owner) else None
    return jobs_folder / layout.SUBPROCESSES / (agreed or own_id)


def _describe_self(run_id: str | None, run_folder: str | None, place: Place) -> str:
    owner = _Owner(
        machine=processes.machine(),
        pid=os.getpid(),
        mark=processes.birth_mark(os.getpid()),
        run_id=run_id,
        run_folder=run_folder,
        rank=place.rank,
        world_size=place.world_size,
        local_rank=_local_rank(),
        torchrun_id=_torchrun_id(),
    )
    return json.dumps(attrs.asdict(owner))


def _living_owner() -> _Owner | None:
    """Return the owner that the environment names, if it is another process that is alive on this machine.

    A job that restarts or resubmits itself hands its variables to a successor, which is nobody's subprocess.
    """
    try:
        owner = _Owner(**json.loads(os.environ.get(OWNER, "")))
    except (ValueError, TypeError):
        return None
    is_another_here = owner.machine == processes.machine() and owner.pid != os.getpid()
    return owner if is_another_here and processes.is_alive(owner.pid, owner.mark) else None


def _is_rank_of(owner: _Owner, place: Place) -> bool:
    if _torchrun_id() != owner.torchrun_id:
        return owner.run_folder is None  # an owner that has a run has launched a second job beside its own
    if _local_rank() not in (owner.local_rank, "0", None):
        return True  # Lightning's launcher does this: its own process is the first rank, and starts the rest
    if owner.run_folder:
        return owner.world_size == 1 and place.world_size > 1
    has_own_place = place.world_size > 1 and (place.rank, place.world_size) != (owner.rank, owner.world_size)
    return has_own_place or ranks.is_started_as_rank()


def _has_own_peers(owner: _Owner | None) -> bool:
    """Whether this subprocess belongs to a torchrun job of its own, and has not just inherited a rank's variables."""
    return owner is not None and _torchrun_id() != owner.torchrun_id


def _local_rank() -> str | None:
    return os.environ.get("LOCAL_RANK")


def _torchrun_id() -> str | None:
    return os.environ.get("TORCHELASTIC_RUN_ID")


def _is_installed_launcher() -> bool:
    """Whether the main script belongs to an installed package.

    Such a script is taken for a launcher, like torchrun, accelerate or deepspeed, which import torch and leave the
    training to a child.
    """
    main = sys.modules["__main__"]
    if sys.argv[0] == "-m":  # the module's package is still being imported
        main = sys.modules.get(sys.orig_argv[-len(sys.argv)].partition(".")[0], main)
    script = Path(getattr(main, "__file__", None) or "")
    is_command = script.parent == Path(sysconfig.get_path("scripts"))
    return is_command or not {"site-packages", "dist-packages"}.isdisjoint(script.parts)


def _trains_beside_another(place: Place) -> bool:
    """Whether another process of this launch holds its lock. If none does, this one takes it.

    A shell script may start several trainings at once. The lock goes when its holder ends, so a restart gets it.
    """
    is_rank = place.world_size > 1 or _local_rank() is not None or ranks.is_started_as_rank()
    if is_rank or LAUNCH_LOCK not in os.environ:
        return False
    try:
        fcntl.lockf(_kept_open(os.environ[LAUNCH_LOCK]), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@functools.cache
def _kept_open(path: str) -> int:
    """Return a descriptor of the file that is never closed, as closing it would release its lock."""
    return os.open(path, os.O_WRONLY)
