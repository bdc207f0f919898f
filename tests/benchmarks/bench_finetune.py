"""What fkat with every plugin costs a distilgpt2 fine-tune, outside profile windows.

Half a percent is below the noise between two runs. So beside the ratio of step times from fits in turns, this
counts fkat's work itself: its time on the training thread, and the CPU time of its threads and processes.
"""

import contextlib
import io
import itertools
import logging
import runpy
import statistics
import time
from pathlib import Path

import lightning
import torch
from figures import mean_of
from torch.utils.data import DataLoader

import fkat_core
from fkat_core._system.own_cpu import own_cpu
from fkat_numerics._watch.watch import Watch

SKIPPED, STEPS, ROUNDS = 14, 20, 3
example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/finetune.py"))
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Timed(example["LanguageModel"]):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx >= SKIPPED:
            self.marks.append((time.perf_counter(), own_cpu.seconds))


def timed_scan(watch, scan=Watch._scan):
    """Numerics' part of the phase `fkat`."""
    began = time.perf_counter()
    scan(watch)
    scans.append(time.perf_counter() - began)


def fit():
    model.marks = []
    data = DataLoader(torch.randint(50_000, (2 * (SKIPPED + STEPS + 1), 64)), batch_size=2)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, data)
    walls, background = zip(*model.marks, strict=True)
    steps = [later - earlier for earlier, later in itertools.pairwise(walls)]
    return statistics.median(steps), (background[-1] - background[0]) / STEPS


model, ratios, shares, scans = Timed(), [], [], []
Watch._scan = timed_scan
for _ in range(ROUNDS):
    plain, _ = fit()
    with contextlib.redirect_stderr(io.StringIO()), fkat_core.Run() as run:
        observed, background = fit()
    own = [step.phases["fkat"] for table in fkat_core.RunFolder(run.folder).ranks[0].steps() for step in table]
    ratios.append(observed / plain)
    seconds = statistics.mean(own[SKIPPED:]), statistics.median(own[SKIPPED:]), statistics.mean(scans[-STEPS:])
    shares.append([100 * one / plain for one in (*seconds, background)])
print(f"a step takes {plain:.2f} s; observed / plain: {mean_of(ratios, 2)}")
labels = "the phase fkat", "the same in the median step", "of that, numerics", "beside the step, of a core"
for label, column in zip(labels, zip(*shares, strict=True), strict=True):
    print(f"  {label:32}{mean_of(column, 3)} %")
