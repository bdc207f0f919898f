"""What an observer adds to a tiny step: time on the training thread and beside it, calls and wake-ups.

A shared machine's speed drifts by more than observers cost. So each has a process of its own, and on one and the
same core they take turns of twelve steps. A round's figure is the median difference from the unobserved job's turn.
Arguments are a framework and observers, such as `lightning fkat "fkat with -numerics" "fkat in /other/bin/python"`.
"""

import contextlib
import os
import random
import shutil
import statistics
import sys

from figures import mean_of
from referee import Job

ROUNDS, TURNS = int(os.environ.get("ROUNDS", 5)), 120
WARM_UP, FREE_RUN = 8, 6  # seconds
OBSERVERS = {
    "lightning": ["nothing again", "empty callback", "DeviceStatsMonitor", "fkat", "TraceML", "fkat 0.1.2"],
    "loop": ["fkat"],
    "transformers": ["fkat"],
}


def running_freely(job, is_observed):
    """For each step, once the default windows and their reports are over."""
    if not is_observed:
        job.order("time", 400)
        return {"beside": 0, "wakeups": 0}
    job.order("run", WARM_UP)
    before, steps, after = job.beside(), job.order("run", FREE_RUN), job.beside()
    return {
        "beside": (after["seconds"] - before["seconds"]) / steps * 1e6,
        "wakeups": (after["wakeups"] - before["wakeups"]) / FREE_RUN,
    }


def one_round(framework, observers):
    with contextlib.ExitStack() as stack:
        # The doctor would take the waits between turns for pauses, and look into them.
        # Numerics would take them for part of a step, and spend its share of them.
        budgets = {"FKAT_DOCTOR_BUDGET": "0", "FKAT_NUMERICS_BUDGET": str(0.003 / (1 + len(observers)))}
        jobs = {name: Job(framework, name, **budgets) for name in ["nothing", *observers]}
        jobs = {name: stack.enter_context(job) for name, job in jobs.items()}
        found = {}
        for name, job in jobs.items():
            found[name] = running_freely(job, "fkat" in name or name == "TraceML") | {"calls": job.order("count", 500)}
            found[name]["system"] = job.system_calls(500) if shutil.which("strace") else float("nan")
            os.sched_setaffinity(job.pid, {max(os.sched_getaffinity(0))})
        turns = [
            {name: jobs[name].order("time", 12) for name in random.sample([*jobs], len(jobs))} for _ in range(TURNS)
        ]
    bare = dict(found["nothing"])
    for name, figures in found.items():
        figures["thread"] = statistics.median(turn[name] - turn["nothing"] for turn in turns) * 1e6
        figures["total"] = figures["thread"] + figures["beside"]
        figures["calls"] -= bare["calls"]
        figures["system"] -= bare["system"]
    return statistics.median(turn["nothing"] for turn in turns) * 1e6, bare["calls"], found


for framework in sys.argv[1:2] or OBSERVERS:
    observers = sys.argv[2:] or OBSERVERS[framework]
    steps, calls, rounds = zip(*(one_round(framework, observers) for _ in range(ROUNDS)), strict=True)
    print(f"{framework}: a step takes {mean_of(steps)} µs and {calls[0]:.0f} Python calls. Added:")
    for name in observers:
        figures = {key: [found[name][key] for found in rounds] for key in rounds[0][name]}
        print(
            f"  {name:19} {mean_of(figures['total'])} µs, {mean_of(figures['beside'])} of them beside the step;",
            f"{mean_of(figures['calls'], 1)} Python calls, {mean_of(figures['system'], 1)} system calls;",
            f"{mean_of(figures['wakeups'])} wake-ups a second",
        )
    for name in observers:
        if "fkat" in observers and (name == "TraceML" or name.startswith(("fkat in", "fkat with"))):
            print(f"  fkat / {name}: {mean_of([one['fkat']['total'] / one[name]['total'] for one in rounds], 2)}")
