"""Which rank this process is, and torch.distributed's key-value store, all without importing torch."""

import itertools
import os
import sys
import time
import traceback
from datetime import timedelta
from typing import Any

import attrs

from fkat_core._system.processes import LAUNCH_ID

LARGE_JOB = 16
"""Beyond this many ranks, most take no default window and send no metrics to a tracker."""
_runs_with_peers = itertools.count(1)


@attrs.frozen
class Place:
    """A process's `rank` among the job's `world_size`, and its `local_rank` on its node."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1


def is_sampled(place: Place) -> bool:
    """Whether it is one of the few ranks that stand for a large job, or of a small job."""
    return place.world_size <= LARGE_JOB or place.rank in (0, 1, place.world_size - 1)


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    ready = getattr(module, "is_initialized", None)  # missing in builds without it, and during its import
    return module if ready and ready() else None


def locate() -> Place:
    if distributed := _distributed():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        return Place(rank, _local_rank(rank), world_size)
    # SLURM's own variables are not enough: several tasks of one job step may be separate runs.
    rank, world_size = _number("RANK") or 0, _number("WORLD_SIZE") or 1
    if rank >= world_size or _number("RANK") is None:
        return Place()
    return Place(rank, _local_rank(rank), world_size)


def _local_rank(rank: int) -> int:
    """From the innermost launcher. SLURM's variables may be inherited from the task that started it."""
    if (told := _number("LOCAL_RANK")) is not None:
        return told
    if (told := _index_in_spawn()) is not None:
        return told
    if (told := _number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")) is not None:
        return told
    told = _number("SLURM_LOCALID") if _number("SLURM_PROCID") in (rank, None) else None
    return rank if told is None else told


def is_started_as_rank() -> bool:
    """Even if it is the only one, or has yet to join the others."""
    return _distributed() is not None or _index_in_spawn() is not None


def _index_in_spawn() -> int | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_wrap" and frame.f_globals.get("__name__") == "torch.multiprocessing.spawn":
            return int(frame.f_locals["i"])
    return None


def slurm_task() -> Place:
    task, tasks = _number("SLURM_PROCID") or 0, _number("SLURM_STEP_NUM_TASKS") or 1
    return Place(task, _number("SLURM_LOCALID") or 0, tasks) if task < tasks else Place()


def local_world_size() -> int | None:
    return _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def _number(*variables: str) -> int | None:
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def store() -> Any:
    """The default process group's store, or None.

    Fetch it for each use. Holding on to it would keep its server and its keys alive after
    `destroy_process_group`, and a later group would read stale addresses from it.
    """
    distributed = _distributed()
    try:
        return distributed and distributed.distributed_c10d._get_default_store()  # noqa: SLF001
    except (ValueError, RuntimeError):
        return None


def fresh_run_id() -> str:
    return os.environ.get(LAUNCH_ID) or time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()


def next_run_number() -> int:
    """Ranks start their runs in the same order, so this number means the same on each."""
    return next(_runs_with_peers)


def agree_on_run_id(proposal: str, run_number: int) -> str | None:
    """The first rank to propose an id wins, and none waits. None if there is no store yet."""
    try:
        if shared := _agents_store() or store():
            key = f"fkat/{os.environ.get('TORCHELASTIC_RUN_ID', '')}/{run_number}/id"
            return bytes(shared.compare_set(key, "", proposal)).decode()
    except RuntimeError:
        pass
    return None


def _agents_store() -> Any:
    """torchrun's store, which is there before `init_process_group` and outlasts elastic restarts."""
    distributed = sys.modules.get("torch.distributed")
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if distributed and host and port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return distributed.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=10))
    return None
