"""Has a plugin that takes as long inside each update as the job's own forward pass does."""

import time

import torch

import fkat_core


class Slow:
    @fkat_core.hookimpl
    def on_update(self):
        time.sleep(0.03)


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with fkat_core.Run(plugins="doctor,loop,slow", local_plugins={"slow": Slow}) as run:
    for batch in run.steps([torch.ones(2, 4)] * 80):
        time.sleep(0.03)
        model(batch).sum().backward()
        optimizer.step()
