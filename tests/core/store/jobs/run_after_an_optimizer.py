"""Its optimizer starts a run, which gives way to one of the script's own in another folder."""

import sys
from pathlib import Path

import torch

import fkat_core

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
first = fkat_core.current_run().folder
for name in sys.argv[1:]:
    Path(first, name).write_text("mine")
with fkat_core.Run(run_id="second") as run:
    list(run.steps(range(3)))
