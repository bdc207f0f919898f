"""Only rank 0 imports MLflow, and only after fkat's run has begun. Arguments: a tracking URI and an experiment."""

import sys

import torch.distributed as dist

import fkat_core
from harness.jobs import wait_until

dist.init_process_group("gloo")
with fkat_core.Run() as run:
    run.log_metrics({"early": run.rank}, step=0)
    if run.rank == 0:
        import mlflow

        mlflow.set_tracking_uri(sys.argv[1])
        mlflow.set_experiment(sys.argv[2])
        mlflow.start_run()
    wait_until(lambda: "mlflow" in run.plugins, 60)
    dist.barrier()
