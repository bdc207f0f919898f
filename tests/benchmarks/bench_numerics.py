"""How much fkat-numerics adds to a step, as a share of it, from the processor's time inside its two calls."""

import tempfile
import time

import torch
from figures import mean_of
from torch import nn

import fkat_core
from fkat_numerics._watch.watch import Watch

torch.set_num_threads(1)


def layers(width, depth):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.LayerNorm(width))))


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)


JOBS = {
    "2 layers of 16": (lambda: layers(16, 2), (4, 16), 2400),
    "2 layers of 384": (lambda: layers(384, 2), (32, 384), 1200),
    "a transformer of 4 layers": (transformer, (4, 64, 256), 24),
    "12 layers of 2048, batches of 4": (lambda: layers(2048, 12), (4, 2048), 24),
}


def timed(method):
    def call(*arguments):
        began = time.thread_time()
        method(*arguments)
        spent.append(time.thread_time() - began)

    return call


spent = []
Watch._scan, Watch.on_batch = timed(Watch._scan), timed(Watch.on_batch)
for name, (make, shape, steps) in JOBS.items():
    model, batch = make(), torch.randn(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with (
        tempfile.TemporaryDirectory() as folder,
        fkat_core.Run(model=model, plugins="loop,numerics", dir=folder) as run,
    ):
        for step, x in enumerate(run.steps([batch] * steps)):
            if step == steps // 2:  # early steps read more
                spent.clear()
                began = time.thread_time()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        whole = (time.thread_time() - began) / (steps // 2)
    ours = [(scan + batch) * 1e6 for scan, batch in zip(spent[::2], spent[1::2], strict=False)]
    count, share = sum(one.numel() for one in model.parameters()), sum(ours) / len(ours) / 1e6 / whole
    print(f"{name:32} {count:>11,} weights {whole * 1e3:7.1f} ms a step, {mean_of(ours)} µs ours: {share:.1%}")
