"""The job of bench_step_cost: a tiny Lightning model with a CSV logger, which takes steps when it is told to."""

import os
import socket
import time

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger

from harness.tiny import Model, loader, trainer

COLD_STEPS = 25  # for the caches, and for the doctor, which has taken the wait for a pause


def callbacks(observer):
    if observer == "fkat 0.1.2":
        from fkat.pytorch.callbacks.monitoring import DpSyncMonitor, HardwareStats
        from fkat.pytorch.callbacks.monitoring.dp import EnvDpGroup
        from fkat.pytorch.schedule import Every

        return [HardwareStats(schedule=Every(n_batches=1)), DpSyncMonitor(EnvDpGroup(1), Every(n_batches=1))]
    return {"empty callback": [lightning.Callback()], "DeviceStatsMonitor": [DeviceStatsMonitor()]}.get(observer, [])


class Timed(Model):
    """Each turn is an epoch. It reads how many steps, and answers with the microseconds of one and of other threads."""

    def on_train_epoch_end(self):
        self.steps = int(referee.readline() or 0)
        self.trainer.should_stop = not self.steps

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == COLD_STEPS:
            self.began = clocks()
        elif batch_idx == COLD_STEPS + self.steps:
            spent = [(now - then) / self.steps * 1e6 for now, then in zip(clocks(), self.began, strict=True)]
            print(*spent, file=referee, flush=True)
            return -1
        return None

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def clocks():
    return time.perf_counter(), time.process_time() - time.thread_time()


torch.set_num_threads(1)
referee = socket.create_connection(("127.0.0.1", int(os.environ["REFEREE"]))).makefile("rw")
model, observers = Timed(), callbacks(os.environ["OBSERVER"])
model.steps = int(referee.readline())
trainer(logger=CSVLogger("csv"), callbacks=observers, devices=1, strategy="auto", max_epochs=-1).fit(
    model, loader(6000)
)
