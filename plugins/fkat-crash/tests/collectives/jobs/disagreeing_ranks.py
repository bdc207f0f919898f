"""Nine steps on gloo ranks. The arguments are the odd rank, and the function that has its fault at step 5.

Where it can be done, the odd rank stands at the same line as the others, so that stacks alone do not give it away.
"""

import ctypes
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import ones

import fkat_core

dist.init_process_group("gloo")
rank = dist.get_rank()
pair = dist.new_group([1, 2])
is_in_pair = rank in (1, 2)


def save_model():
    dist.all_gather([ones(4) for _ in range(dist.get_world_size())], ones(4))


def sync(tensor, group=None):
    work = dist.all_reduce(tensor, group=group, async_op=True)
    while not work.is_completed():  # as under NCCL, where all ranks stand at an `.item()`
        time.sleep(0.005)


def healthy(is_odd):
    dist.all_reduce(ones(400))


def sleeps(is_odd):
    time.sleep(1000) if is_odd else dist.all_reduce(ones(400))  # here: sleeps


def cleans_up_slowly(is_odd):
    try:
        sleeps(is_odd)
    except RuntimeError:
        while list(run.folder.glob("*/*/*/collectives-verdict.json")):  # until the failed call is taken for done
            time.sleep(0.05)
        raise


def holds_the_gil(is_odd):
    ctypes.PyDLL(None).sleep(1000) if is_odd else dist.all_reduce(ones(400))  # here: holds_the_gil


def lone_barrier(is_odd):
    dist.barrier() if is_odd else dist.all_reduce(ones(400))  # here: lone_barrier


def broadcast(is_odd):
    dist.broadcast(ones(400), 2) if is_odd else dist.all_reduce(ones(400))  # here: broadcast


def saves_alone(is_odd):
    save_model() if is_odd else dist.all_reduce(ones(400))  # here: saves_alone


def dtype(is_odd):
    dist.all_reduce(ones(400, dtype=torch.int32 if is_odd else None))  # here: dtype
    if is_odd:
        time.sleep(1000)  # here: dtype, if gloo has completed the call


def larger(is_odd):
    dist.all_reduce(ones(800 if is_odd else 400))  # here: larger


def smaller(is_odd):
    dist.all_reduce(ones(200 if is_odd else 400))  # here: smaller


def skips_its_subgroup(is_odd):
    if is_in_pair and not is_odd:
        dist.all_reduce(ones(8), group=pair)
    dist.all_reduce(ones(400))  # here: skips_its_subgroup


def alone_in_a_subgroup(is_odd):
    if is_odd:
        dist.all_reduce(ones(8), group=pair)  # here: alone_in_a_subgroup
    dist.all_reduce(ones(400))


def sleeps_in_a_subgroup(is_odd):
    if is_odd:
        time.sleep(1000)  # here: sleeps_in_a_subgroup
    if is_in_pair:
        dist.all_reduce(ones(8), group=pair)
    dist.all_reduce(ones(400))


def all_stacks_alike(is_odd):
    sync(ones(400), pair if is_odd else None)  # here: all_stacks_alike


def victim_aborts(is_odd):
    """Once the file `go` appears, rank 0 is aborted from a native thread."""
    if is_odd:
        time.sleep(1000)  # here: victim_aborts
    work = dist.all_reduce(ones(400), async_op=True)
    if step == 5 and rank == 0:
        while not os.path.exists("go"):
            time.sleep(0.05)
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_long()), None, libc.abort, None)
    work.wait()


def waits_and_later_raises(is_odd):
    """The odd rank goes on once there is a verdict on it. Rank 0 raises at step 8."""
    while is_odd and not list(run.folder.glob("*/*/*/collectives-*")):
        time.sleep(0.05)
    dist.all_reduce(ones(400))
    if step == 8 and rank == 0:
        raise ZeroDivisionError


with fkat_core.Run() as run:
    for step in run.steps(range(1, 10)):
        if step == 4 and "TIMEOUT" in os.environ:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=int(os.environ["TIMEOUT"])))
        globals()[sys.argv[2]](is_odd=step == 5 and rank == int(sys.argv[1]))
    if "--rank-0-saves-afterwards" in sys.argv and rank == 0:
        save_model()
    elif "--barrier-afterwards" in sys.argv:
        dist.barrier()
