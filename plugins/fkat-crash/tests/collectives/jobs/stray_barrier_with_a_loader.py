"""Rank 1 calls a barrier at step 8, while it works on a DataLoader's batch."""

import torch
import torch.distributed as dist

import fkat_core

dist.init_process_group("gloo")
with fkat_core.Run() as run:
    for row in run.steps(torch.utils.data.DataLoader(torch.ones(20, 1))):
        if run.step == 7 and run.rank == 1:
            dist.barrier()  # here
        dist.all_reduce(row)
