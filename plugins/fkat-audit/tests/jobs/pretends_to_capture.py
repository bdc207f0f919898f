"""Pretends to capture a CUDA graph in two steps, and prints whether samples were taken meanwhile."""

import json

import torch
from parts import batches, loss_of, network

import fkat_core
from fkat_torch import copies

torch.manual_seed(0)
is_capturing, operations, spread = False, [], copies.spread
torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = lambda: is_capturing, lambda: is_capturing
copies.spread = lambda *arguments: operations.append(is_capturing) or spread(*arguments)
model = network()
with fkat_core.Run() as run:
    for batch in run.steps(batches(12)):
        is_capturing = run.step in (2, 3)
        loss_of(model, batch).backward()
print(json.dumps(sorted(set(operations))))
