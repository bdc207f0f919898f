"""The ordinary training that each job changes, and the state that it leaves."""

import atexit
import hashlib
import importlib
import json
import os
import random
import re
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 4
current = None  # the models find it here, so that their copies and pickles do not hold it


def digest(value):
    """Equal only for values that are equal bit for bit."""
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        value = value.state_dict()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, torch.Tensor):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        value = value.dequantize() if value.is_quantized else value.detach().to_dense()
        value = value.cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, list | tuple):
        value = "".join(map(digest, value))
    return hashlib.sha256(value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()).hexdigest()[:16]


class Samples(Dataset):
    """Draws from all three random streams, so that a stolen number changes the weights."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.randn(16) + random.random() + numpy.random.rand() + index / self.count
        return {"x": x, "labels": x[:1].sin()}


class Training:
    def __init__(self, bridge, steps):
        global current
        current = self
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(0)
        # A job may replace any of these.
        self.net = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Dropout(0.1), nn.Linear(32, 1))
        self.loss = lambda net, x, y: nn.functional.mse_loss(net(x), y)
        self.make_optimizer = lambda parameters: torch.optim.AdamW(parameters, lr=0.01)
        self.train = importlib.import_module(f"differential.trainers.{bridge}").train
        self.device = "cpu"
        self.accumulate = 1
        self.data = None
        self.loader_options = {}
        self.options = {}  # for Lightning's Trainer, or for TrainingArguments
        self.update = None  # in a plain loop, all that is done with a batch
        self.model = None  # what the framework trains: by default the net, or a wrapper around it
        # These follow the training.
        self.bridge, self.steps, self.step = bridge, steps, 0
        self.optimizer = self.trainer = self.during = None
        self.noted = {}  # more for the state, in a form that JSON can hold
        self._pid, self._states = os.getpid(), Path(os.environ["DIFFERENTIAL_STATES"])
        atexit.register(self.record)

    def loader(self, batches=None):
        data = self.data or Samples((batches or self.steps * self.accumulate) * BATCH_SIZE)
        return DataLoader(data, batch_size=BATCH_SIZE, **self.loader_options)

    def begin(self, step):
        self.step = step
        if self.during:
            self.during()

    def record(self):
        """Called at exit. A job that skips exit handlers calls it itself."""
        from torch._dynamo.utils import counters, guard_failures

        if os.getpid() != self._pid:
            return
        state = {
            "step": self.step,
            "peak": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024,
            "device peak": torch.cuda.max_memory_allocated() if self.device == "cuda" else 0,
            "weights": self.weights(),
            "random streams": {
                "python": digest(repr(random.getstate())),
                "numpy": digest(numpy.random.get_state()),
                "torch": digest(torch.get_rng_state()),
                "cuda": digest(torch.cuda.get_rng_state()) if self.device == "cuda" else None,
            },
            "compilation": {
                "frames": counters["frames"]["total"],
                "graphs": counters["stats"]["unique_graphs"],
                "graph breaks": sum(counters["graph_break"].values()),
                "recompiles": sum(map(len, guard_failures.values())),
            },
        }
        (self._states / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(state | self.noted))

    def weights(self):
        return digest(self.net if self.model is None else self.model)
