"""A Lightning job of a minute, from launch to exit, and the CPU that fkat takes beside it once it is steady.

The job runs with and without fkat at once. They share two cores, or each has one for itself and all its helpers.
With PLUGINS=loop, fkat runs with that plugin alone.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from figures import mean_of
from referee import Job

ROUNDS, STEPS, STEP_SECONDS = int(os.environ.get("ROUNDS", 4)), 540, 0.1
OURS = f"fkat with {os.environ['PLUGINS']}" if "PLUGINS" in os.environ else "fkat"


class Measured(NamedTuple):
    """All but `seconds` are of the job's last third."""

    seconds: float
    steady_seconds: float
    cpu_share: float
    wakeups: float
    threads: dict[str, float]


def products_a_step():
    square, began = torch.ones(300, 300), time.perf_counter()
    for _ in range(2000):
        square @ square
    return int(2000 * STEP_SECONDS / (time.perf_counter() - began))


def so_far(job, observer):
    return job.beside(), job.order("threads", 0) if observer == OURS else {}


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
    return Measured(time.perf_counter() - began, seconds, *rates, threads)


first, second = sorted(os.sched_getaffinity(0))[:2]
JOBS = {
    "waits, on two cores": (("sleep", STEP_SECONDS), [{first, second}] * 2),
    "waits, on one core": (("sleep", STEP_SECONDS), [{first}, {second}]),
    "computes, on one core": (("multiply", products_a_step()), [{first}, {second}]),
}
for label, (order, cores) in JOBS.items():
    with ThreadPoolExecutor() as pool:
        turns = [cores[:: (-1) ** number] for number in range(ROUNDS)]
        bare, ours = zip(*([*pool.map(run, ["nothing", OURS], turn, [order] * 2)] for turn in turns), strict=True)
    pairs = list(zip(ours, bare, strict=True))
    longer = [100 * (observed.seconds / alone.seconds - 1) for observed, alone in pairs]
    steady = [100 * (observed.steady_seconds / alone.steady_seconds - 1) for observed, alone in pairs]
    print(
        f"A job of {mean_of([job.seconds for job in bare])} s that {label}: {mean_of(longer, 1)} % longer,",
        f"and its last third {mean_of(steady, 2)} %;",
        f"beside it {mean_of([100 * job.cpu_share for job in ours], 2)} % of a core,",
        f"and {mean_of([job.wakeups for job in ours])} wake-ups a second",
    )
    for name in sorted(ours[0].threads):
        print(f"  {name:20}{mean_of([100 * job.threads.get(name, 0) for job in ours], 2)} %")
    of_processes = [100 * (job.cpu_share - sum(job.threads.values())) for job in ours]
    print(f"  {'other processes':20}{mean_of(of_processes, 2)} %")
