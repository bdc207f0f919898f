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
PARTS = "stop_trace", "export_chrome_trace", "move_redacted"


def timed(owner, name, seconds):
    function = getattr(owner, name)

    def call(*arguments, **keywords):
        began = time.perf_counter()
        function(*arguments, **keywords)
        seconds[name] = time.perf_counter() - began

    setattr(owner, name, call)


def longest_step(is_ours):
    """Its seconds, and those of its parts."""
    import torch

    import fkat_core
    from fkat_torchprof import _capture

    parts = dict.fromkeys(PARTS, 0)
    for owner, name in zip([torch.profiler.profile] * 2 + [_capture], PARTS, strict=True):
        timed(owner, name, parts)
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
    longest = max(later - earlier for earlier, later in itertools.pairwise(ends[FIRST:]))
    return parts | {"the rest": longest - sum(parts.values()), "all": longest}


def measured(kind):
    return json.loads(subprocess.check_output([sys.executable, __file__, kind], stderr=subprocess.DEVNULL))


if sys.argv[1:]:
    print(json.dumps(longest_step(sys.argv[1] == "ours")))
else:
    bare, ours = zip(*((measured("bare"), measured("ours")) for _ in range(ROUNDS)), strict=True)
    ratios = [one["all"] / other["all"] for one, other in zip(ours, bare, strict=True)]
    for part in ours[0]:
        times = (mean_of([1000 * one[part] for one in side]) for side in (bare, ours))
        print("{:20} {} ms bare, {} ms with fkat-torchprof".format(part, *times))
    print(f"ratio {mean_of(ratios, 2)}, median {statistics.median(ratios):.2f} (target: at most {TARGET})")
