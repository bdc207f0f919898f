"""How often `fkat compare --threshold 10%` passes, fails or is unsure, on seeded runs with a known difference."""

import contextlib
import io
import math
import random
import shutil
import struct
import sys
from collections import Counter

from fkat_core.testing import FakeRun
from fkat_report._compare.gate import compare

STEPS, STEP = 300, 0.1
PAIRS = int(sys.argv[1]) if len(sys.argv) > 1 else 200


def wandering(chance, spread, memory):
    level = chance.gauss(0, spread)
    while True:
        level = memory * level + chance.gauss(0, spread * math.sqrt(1 - memory**2))
        yield math.exp(level)


def quiet(chance):
    return wandering(chance, 0.05, 0.5)


def drifting(chance):
    return wandering(chance, 0.1, 0.95)


def heavy_tailed(chance):
    """One step in fifty stalls, for a time that has no variance."""
    return (one + (chance.random() < 0.02) * chance.paretovariate(1.5) for one in quiet(chance))


def shared(chance):
    """A neighbour comes and goes, for about 20 steps in 100, and slows the job by 80%."""
    is_there = chance.random() < 0.2
    for one in quiet(chance):
        is_there = chance.random() < (0.95 if is_there else 0.0125)
        yield one * (1.8 if is_there else 1)


CHANGES = {
    "the same": lambda step: 0,
    "20% slower": lambda step: 0.2,
    "64% slower": lambda step: 0.64,
    "64%, all in the second half": lambda step: 1.28 * (step > STEPS / 2),
    "30%, in a pause every 60 steps": lambda step: 18 * (step % 60 == 0),
}


def write(run, factors, change):
    """All in one phase, which is the hardest case."""
    with next(run.process_folder.glob("train-*.steps")).open("wb") as file:
        for step, factor in zip(range(1, STEPS + 1), factors, strict=False):
            seconds = STEP * factor * (1 + change(step))
            file.write(struct.pack("<IBBHd10f", step, 0xA5, 0, 1, step, seconds, 0, seconds, *[0] * 6, 1e9))


def learning(name, chance, excess):
    """Each seed has a pace of its own, a batch's loss varies by 30%, and one step in five is kept, and each spike."""
    shutil.rmtree(f"runs/{name}", ignore_errors=True)
    pace = chance.gauss(1, 0.05)
    with contextlib.redirect_stderr(io.StringIO()), FakeRun("runs", run_id=name) as run:
        for step in run.steps(range(1, 1001)):
            run.clock.advance(STEP)
            spike = 5 if chance.random() < 0.01 else 1
            if spike > 1 or chance.random() < 0.2:
                loss = (0.5 + 2 * math.exp(-pace * step / 300)) * chance.lognormvariate(0, 0.3)
                run.log_metrics({"loss": loss * spike * (1 + excess)})
    return run.folder


def report(label, verdicts):
    counts = Counter(verdicts)
    shares = (f"{one} {counts[one] / counts.total():6.1%}" for one in ("pass", "inconclusive", "fail"))
    print(f"{label:<46}", *shares, sep="  ", flush=True)


def verdict_on_times(runs, machine, change, seed):
    chance = random.Random(f"{machine.__name__} {seed}")
    write(runs[0], machine(chance), CHANGES["the same"])
    write(runs[1], machine(chance), change)
    return compare(runs[0].folder, runs[1].folder, 0.1, ignore=["between epochs"])["verdict"]


def verdict_on_loss(excess, seed):
    chance = random.Random(seed)
    return compare(learning("c", chance, 0), learning("d", chance, excess), 0.1, ignore=["host memory"])["verdict"]


runs = []
for name in "ab":
    with FakeRun("runs", run_id=name) as run:
        run.simulate(STEPS)
    runs.append(run)
for machine in (quiet, drifting, heavy_tailed, shared):
    for label, change in CHANGES.items():
        report(f"{machine.__name__}, {label}", (verdict_on_times(runs, machine, change, s) for s in range(PAIRS)))
for excess in (0, 0.5, 1):
    report(f"loss {excess:.0%} higher", (verdict_on_loss(excess, seed) for seed in range(PAIRS // 2)))
