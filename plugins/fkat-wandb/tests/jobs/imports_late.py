"""Only rank 0 imports wandb, and it opens its run when the sink no longer expects one."""

import time

import torch.distributed as dist

import fkat_core
from fkat_wandb import _destination
from harness.jobs import wait_until

_destination._WAIT_AT_START = 0
dist.init_process_group("gloo")
with fkat_core.Run(wandb={"own_rows": True}) as run:
    run.log_metrics({"early": run.rank}, step=0)
    run.set_tags({f"note{run.rank}": "hello"})
    if run.rank == 0:
        import wandb

        wait_until(lambda: "wandb" in run.plugins, 60)
        time.sleep(1.5)  # in which the sink finds no run
        wandb.init(id="late")
    wait_until(lambda: "wandb" in run.plugins, 60)
    dist.barrier()
