"""The longest step around the close of a torchprof window of about 100,000 events, against a bare stop and export.

Each round has a new process for each, as a first window costs more than later ones.
"""

import gzip
import itertools
import json
import statistics
import subprocess
import sys
import time

from figures import mean_of

TARGET = 1.1
FIRST, LAST, STEPS, LAYERS, ROUNDS = 11, 30, 80, 100, 7


def longest_step(is_ours):
    import torch

    import fkat_core

    layers = (part for _ in range(LAYERS) for part in (torch.nn.Linear(8, 8), torch.nn.SiLU()))
    model, batch, ends = torch.nn.Sequential(*layers), torch.randn(4, 8), []

    def train(steps):
        for _ in steps:
            model.zero_grad()
            model(batch).sum().backward()
            ends.append(time.perf_counter())

    if is_ours:
        with fkat_core.Run(plugins="torchprof", torchprof={"schedule": f"steps {FIRST}-{LAST}"}) as run:
            train(run.steps(range(STEPS)))
        files = {artifact.path.name.split(".", 2)[2]: artifact.path for artifact in run.artifacts}
        assert all(files[name].stat().st_size for name in ("operators.txt", "stacks.folded"))
        assert len(json.loads(gzip.decompress(files["pt.trace.json.gz"].read_bytes()))["traceEvents"]) > 100_000
    else:
        train(range(FIRST - 1))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            train(range(LAST - FIRST + 1))
        profiler.export_chrome_trace("bare.json")  # and it is kept, which spares this step the freeing of its events
        train(range(STEPS - LAST))
    return max(later - earlier for earlier, later in itertools.pairwise(ends[FIRST:]))


def measured(kind):
    return float(subprocess.check_output([sys.executable, __file__, kind], stderr=subprocess.DEVNULL))


if sys.argv[1:]:
    print(longest_step(sys.argv[1] == "ours"))
else:
    bare, ours = zip(*((measured("bare"), measured("ours")) for _ in range(ROUNDS)), strict=True)
    ratios = [one / other for one, other in zip(ours, bare, strict=True)]
    print(f"bare stop and export {mean_of(bare, 2)} s, fkat-torchprof {mean_of(ours, 2)} s")
    print(f"ratio {mean_of(ratios, 2)}, median {statistics.median(ratios):.2f} (target: at most {TARGET})")
