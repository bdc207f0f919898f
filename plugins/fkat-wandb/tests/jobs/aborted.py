"""Is stuck, and ended by a plugin, so that W&B's exit handler never runs."""

import threading

import wandb

import fkat_core


class Impatient:
    @fkat_core.hookimpl
    def on_stage_start(self, run):
        run.every(0.1, lambda: run.abort("no progress", 7))


wandb.init(id="mine")
with fkat_core.Run(plugins="wandb,impatient", local_plugins={"impatient": Impatient}) as run:
    run.log_metrics({"last": 1}, step=1)
    for _ in run.steps([1]):
        threading.Event().wait()
