"""A plugin that does the harm which HARM names, to show that the comparison can fail."""

import atexit
import os
import random
import subprocess
from pathlib import Path

import numpy
import torch

from differential import training
from fkat_core import hookimpl


def last_bit(run):
    next(run.bridge.model.parameters()).data.view(torch.int32)[0, 0] ^= 1


HARMS = {
    "last bit": last_bit,
    "python stream": lambda run: random.random(),
    "numpy stream": lambda run: numpy.random.rand(),
    "torch stream": lambda run: torch.rand(1),
    "exit status": lambda run: atexit.register(os._exit, 7),
    "print": lambda run: print("hello"),
    "new file": lambda run: Path("litter").touch(),
    "changed file": lambda run: Path("notes.txt").write_text("other notes"),
    "memory": lambda run: torch.ones(100_000_000, dtype=torch.uint8),
    "compilation": lambda run: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)),
    "process": lambda run: subprocess.Popen(["sleep", "600"], start_new_session=True),
    "error": lambda run: 1 / 0,
}


class Harmful:
    @hookimpl
    def on_step(self, run, step):
        if step.number == int(os.environ["HARM_STEP"]):
            HARMS[os.environ["HARM"]](run)


class Curious:
    """Runs a method of the job's loader, and changes nothing else."""

    @hookimpl
    def on_step(self, run, step):
        repr(training.current.trainer.train_dataloader)
