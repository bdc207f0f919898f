"""A stop is asked for in step 3, which then runs the model for eight seconds."""

import time

import torch

import fkat_core

model = torch.nn.Linear(2, 2)
with fkat_core.Run(model=model) as run:
    for step in run.steps(range(1, 100)):
        if step == 3:
            run.request_stop("its time limit")
            until = time.monotonic() + 8
            while time.monotonic() < until:
                model(torch.ones(2))
                time.sleep(0.01)
        if run.should_stop:
            print("saving")
