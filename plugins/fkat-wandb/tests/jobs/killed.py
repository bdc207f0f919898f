"""Is killed when W&B has been handed its first two steps, and not the last two."""

import os
import signal
from pathlib import Path

import wandb

import fkat_core
from harness.jobs import wait_until

theirs = wandb.init(project="theirs", id="mine", name="sunny", group="sweep")
with fkat_core.Run() as run:
    for step in run.steps(range(1, 5)):
        run.log_metrics({"ours": step})
        run.bridge.loss = step / 2
        if step == 2:
            run.log_artifact("handed.txt", b"over")
            wait_until(Path(theirs.dir, "artifacts/handed.txt").exists)
            wait_until(lambda: "loss" in fkat_core.summarize(run.folder)["metrics"])
        if step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
