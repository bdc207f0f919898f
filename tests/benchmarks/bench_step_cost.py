"""Time added to a tiny Lightning step by fkat with every plugin, beside its peers.

A shared machine's speed drifts by more than the observers cost. So each has a process of its own, all alive at
once, and they take turns of forty steps. A figure is the median difference from the unobserved process's turn,
plus the CPU time of the process's other threads while it runs freely.
"""

import contextlib
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness.jobs import free_port

JOB = Path(__file__).with_name("tiny_fit.py")
PEERS = Path(__file__).parents[2] / ".venv-peers/bin"
ROUNDS, TURNS = int(os.environ.get("ROUNDS", 5)), 50


def command(observer):
    if observer == "TraceML":
        loopback = [f"--{flag}=127.0.0.1" for flag in ("master-addr", "aggregator-host", "aggregator-bind-host")]
        ports = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}"]
        return [PEERS / "traceml", "run", *loopback, *ports, JOB]
    if observer == "fkat":
        return [sys.executable, "-m", "fkat_core", "run", JOB]
    return [PEERS / "python" if observer == "fkat 0.1.2" else sys.executable, JOB]


@contextlib.contextmanager
def started(observer):
    """Gives a function that has the job take some steps."""
    with socket.create_server(("127.0.0.1", 0)) as server, open(f"{observer}.log", "w") as log:
        environment = os.environ | {"OBSERVER": observer, "REFEREE": str(server.getsockname()[1])}
        environment |= dict.fromkeys(["MLFLOW_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED", "DO_NOT_TRACK"], "true")
        server.settimeout(120)
        with (
            subprocess.Popen(command(observer), env=environment, stdout=log, stderr=log),
            server.accept()[0] as connection,
            connection.makefile("rw") as job,
        ):

            def take(steps):
                print(steps, file=job, flush=True)
                answer = job.readline() or sys.exit(f"{observer} failed:\n{Path(log.name).read_text()[-2000:]}")
                return [float(word) for word in answer.split()]

            take(300)
            yield take


def measure(observers):
    """An unobserved step, and what each observer adds on the training thread and beside it."""
    with contextlib.ExitStack() as stack:
        jobs = {observer: stack.enter_context(started(observer)) for observer in ["nothing", *observers]}
        time.sleep(8)  # for the reports of fkat's default windows
        beside = {observer: take(3000)[1] for observer, take in jobs.items()}
        turns = [{name: jobs[name](40)[0] for name in random.sample(list(jobs), len(jobs))} for _ in range(TURNS)]
    added = {name: (statistics.median(turn[name] - turn["nothing"] for turn in turns), beside[name]) for name in jobs}
    return statistics.median(turn["nothing"] for turn in turns), added


observers = sys.argv[1:] or ["empty callback", "fkat", "DeviceStatsMonitor", "TraceML", "fkat 0.1.2"]
steps, rounds = zip(*(measure(observers) for _ in range(ROUNDS)), strict=True)
print(f"a step takes {statistics.median(steps):.0f} µs")
added = {}
for observer in observers:
    totals = [sum(found[observer]) for found in rounds]
    added[observer], beside = statistics.median(totals), statistics.median(found[observer][1] for found in rounds)
    spread = f"rounds: {min(totals):.0f} to {max(totals):.0f}"
    print(f"{observer:20} adds {added[observer]:5.0f} µs, {beside:.0f} of them on other threads ({spread})")
if {"fkat", "TraceML"} <= added.keys():
    print(f"fkat / TraceML: {added['fkat'] / added['TraceML']:.2f}")
