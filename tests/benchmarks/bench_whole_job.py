"""A Lightning job of a minute, from launch to exit, and the CPU that fkat takes beside it once it is steady.

The job runs with and without fkat at once. They share two cores, or each has one for itself and all its helpers.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from figures import mean_of
from referee import Job

ROUNDS, STEPS, STEP_SECONDS = int(os.environ.get("ROUNDS", 4)), 540, 0.1


def products_a_step():
    square, began = torch.ones(300, 300), time.perf_counter()
    for _ in range(2000):
        square @ square
    return int(2000 * STEP_SECONDS / (time.perf_counter() - began))


def run(observer, cores, order):
    os.sched_setaffinity(0, cores)  # of this thread, and so of what it starts
    began = time.perf_counter()
    with Job("lightning", observer) as job:
        job.order(*order, STEPS * 2 // 3)
        before, steady_at = job.beside(), time.perf_counter()
        job.order(*order, STEPS // 3)
        after, seconds = job.beside(), time.perf_counter() - steady_at
    return time.perf_counter() - began, *((after[key] - before[key]) / seconds for key in ("seconds", "wakeups"))


first, second = sorted(os.sched_getaffinity(0))[:2]
JOBS = {
    "waits, on two cores": (("sleep", STEP_SECONDS), [{first, second}] * 2),
    "waits, on one core": (("sleep", STEP_SECONDS), [{first}, {second}]),
    "computes, on one core": (("multiply", products_a_step()), [{first}, {second}]),
}
for label, (order, cores) in JOBS.items():
    with ThreadPoolExecutor() as pool:
        turns = [cores[:: (-1) ** number] for number in range(ROUNDS)]
        bare, ours = zip(*([*pool.map(run, ["nothing", "fkat"], turn, [order] * 2)] for turn in turns), strict=True)
    longer = [100 * (one[0] / other[0] - 1) for one, other in zip(ours, bare, strict=True)]
    print(
        f"A job of {mean_of([one[0] for one in bare])} s that {label}: {mean_of(longer, 1)} % longer;",
        f"beside it {mean_of([100 * one[1] for one in ours], 2)} % of a core,",
        f"and {mean_of([one[2] for one in ours])} wake-ups a second",
    )
