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
    """Whether this rank is among those that represent the job: all of a small job, or 0, 1 and the last of a large."""
    return place.world_size <= LARGE_JOB or place.rank in (0, 1, place.world_size - 1)


def _distributed() -> Any:
    """The module torch.distributed, if there is a process group."""
    module = sys.modules.get("torch.distributed")
    # It is missing in builds without torch.distributed, and during its import.
    is_initialized = getattr(module, "is_initialized", None)
    return module if is_initialized and is_initialized() else None


def locate() -> Place:
    distributed = _distributed()
    if distributed:
        rank = distributed.get_rank()
        world_size = distributed.get_world_size()
    else:
        # SLURM's own variables are not enough: several tasks of one job step may be separate runs.
        rank = _number("RANK")
        world_size = _number("WORLD_SIZE") or 1
        if rank is None or rank >= world_size:
            return Place()
    return Place(rank, _local_rank(rank), world_size)


def _local_rank(rank: int) -> int:
    """This process's rank on its node, or `rank` if no launcher says.

    The innermost launcher is asked first, as SLURM's variables may be inherited from the task that started it.
    """
    local_rank = _number("LOCAL_RANK")
    if local_rank is None:
        local_rank = _index_in_spawn()
    if local_rank is None:
        local_rank = _number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
    if local_rank is None and _number("SLURM_PROCID") in (rank, None):
        local_rank = _number("SLURM_LOCALID")
    return rank if local_rank is None else local_rank


def is_started_as_rank() -> bool:
    """Whether this process is a rank, even if it is the only one or has yet to join the others."""
    return _distributed() is not None or _index_in_spawn() is not None


def _index_in_spawn() -> int | None:
    """The index that `torch.multiprocessing.spawn` has given this process, if that started it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "_wrap" and module == "torch.multiprocessing.spawn":
            return int(frame.f_locals["i"])
    return None


def slurm_task() -> Place:
    task = _number("SLURM_PROCID") or 0
    tasks = _number("SLURM_STEP_NUM_TASKS") or 1
    if task >= tasks:
        return Place()
    return Place(task, _number("SLURM_LOCALID") or 0, tasks)


def local_world_size() -> int | None:
    return _number(
        "LOCAL_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
        "SLURM_NTASKS_PER_NODE",
    )


def _number(*variables: str) -> int | None:
    """The value of the first of these variables that holds a number."""
    for variable in variables:
        value = os.environ.get(variable, "").strip()
        if value.isdecimal():
            return int(value)
    return None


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
    """The next number for a run with several ranks. They start their runs in the same order, so all get the same."""
    return next(_runs_with_peers)


def agree_on_run_id(proposal: str, run_number: int) -> str | None:
    """The run id that all ranks share: the first that any proposed. No rank waits. None if there is no store yet."""
    try:
        shared = _agents_store() or store()
        if shared:
            key = f"fkat/{os.environ.get('TORCHELASTIC_RUN_ID', '')}/{run_number}/id"
            return bytes(shared.compare_set(key, "", proposal)).decode()
    except RuntimeError:
        pass
    return None


def _agents_store() -> Any:
    """torchrun's store, which is there before `init_process_group` and outlasts elastic restarts."""
    distributed = sys.modules.get("torch.distributed")
    host = os.environ.get("MASTER_ADDR")
    port = _number("MASTER_PORT")
    agent_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if distributed and host and port and agent_has_store:
        return distributed.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=10))
    return None
