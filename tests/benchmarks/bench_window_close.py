"""How long training pauses when a torchprof window of about 100,000 events closes, against a bare stop and export."""

import gzip
import json
import os
import statistics
import sys
import time

import torch

import fkat_core

TARGET = 1.25
STEPS, LAYERS, ROUNDS = 20, 100, 5

torch.manual_seed(0)
model = torch.nn.Sequential(*(part for _ in range(LAYERS) for part in (torch.nn.Linear(8, 8), torch.nn.SiLU())))
batch = torch.randn(4, 8)


def train():
    model.zero_grad()
    model(batch).sum().backward()


def bare():
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profiler.start()
    for _ in range(STEPS):
        train()
    began = time.perf_counter()
    profiler.stop()
    profiler.export_chrome_trace("bare.json")
    return time.perf_counter() - began


def ours():
    """From the end of the window's last step to the start of the next."""
    with fkat_core.Run(plugins="torchprof", torchprof={"schedule": f"steps 1-{STEPS}"}) as run:
        ended = time.perf_counter()
        for _ in run.steps(range(STEPS + 1)):
            pause = time.perf_counter() - ended
            train()
            ended = time.perf_counter()
    files = {artifact.path.name.split(".", 2)[2]: artifact.path for artifact in run.artifacts}
    assert all(files[name].stat().st_size for name in ("pt.trace.json.gz", "operators.txt", "stacks.folded"))
    return pause, files["pt.trace.json.gz"]


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    train()
    pairs = []
    for _ in range(ROUNDS):
        baseline, (pause, trace) = bare(), ours()
        pairs.append((baseline, pause))
    events = len(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    ratio = statistics.median(pause / baseline for baseline, pause in pairs)
    print(f"A window of {events:,} events, median of {ROUNDS} alternating rounds:")
    print(f"  bare stop and export  {statistics.median(baseline for baseline, _ in pairs):.2f} s")
    print(
        f"  fkat-torchprof        {statistics.median(pause for _, pause in pairs):.2f} s, with trace, table and stacks"
    )
    print(f"  ratio                 {ratio:.2f} (target: at most {TARGET})")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
