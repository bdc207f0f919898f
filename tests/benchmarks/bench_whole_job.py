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


def so_far(job, observer):
    return job.beside(), job.order("threads", 0) if observer == "fkat" else {}


def run(observer, cores, order):
    os.sched_setaffinity(0, cores)  # of this thread, and so of what it starts
    began = time.perf_counter()
    with Job("lightning", observer) as job:
        job.order(*order, STEPS * 2 // 3)
        (before, earlier), steady_at = so_far(job, observer), time.perf_counter()
        job.order(*order, STEPS // 3)
        (after, later), seconds = so_far(job, observer), time.perf_counter() - steady_at
    threads = {name: (spent - earlier.get(name, 0)) / seconds for name, spent in later.items()}
    rates = ((after[key] - before[key]) / seconds for key in ("seconds", "wakeups"))
    return time.perf_counter() - began, *rates, threads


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
    for name in sorted(ours[0][3]):
        print(f"  {name:20}{mean_of([100 * one[3].get(name, 0) for one in ours], 2)} %")
    print(f"  {'other processes':20}{mean_of([100 * (one[1] - sum(one[3].values())) for one in ours], 2)} %")
