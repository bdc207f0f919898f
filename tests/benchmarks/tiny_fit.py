"""The job of bench_step_cost: a tiny Lightning model with a CSV logger, which times itself."""

import itertools
import json
import os
import statistics
import time

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger

from harness.tiny import Model, loader, trainer

WARM_UP, BLOCK, BLOCKS = 500, 100, 100


def callbacks(observer):
    if observer == "fkat 0.1.2":
        from fkat.pytorch.callbacks.monitoring import DpSyncMonitor, HardwareStats
        from fkat.pytorch.callbacks.monitoring.dp import EnvDpGroup
        from fkat.pytorch.schedule import Every

        return [HardwareStats(schedule=Every(n_batches=1)), DpSyncMonitor(EnvDpGroup(1), Every(n_batches=1))]
    return {"empty callback": [lightning.Callback()], "DeviceStatsMonitor": [DeviceStatsMonitor()]}.get(observer, [])


class Timed(Model):
    def on_fit_start(self):
        self.marks = []

    def training_step(self, batch, batch_idx):
        if batch_idx == WARM_UP // 2:
            time.sleep(float(os.environ.get("SETTLE", 0)))  # for the default windows' reports
        if batch_idx >= WARM_UP and batch_idx % BLOCK == 0:
            self.marks.append((time.perf_counter(), time.process_time() - time.thread_time()))
        return self.loss(batch)


torch.set_num_threads(1)
model, data = Timed(), loader(WARM_UP + BLOCK * BLOCKS + 1)
trainer(logger=CSVLogger("csv"), callbacks=callbacks(os.environ["OBSERVER"]), devices=1, strategy="auto").fit(
    model, data
)
walls, background = zip(*model.marks, strict=True)
step = statistics.median(later - earlier for earlier, later in itertools.pairwise(walls)) / BLOCK
with open("result.json", "w") as file:
    json.dump([step * 1e6, (background[-1] - background[0]) / (BLOCK * BLOCKS) * 1e6], file)
