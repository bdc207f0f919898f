"""Time added to a tiny Lightning step by fkat with every plugin, beside its peers.

Each observer gets a process of its own, in turns. A figure is the median block of 100 steps in its best round,
plus the CPU time of the process's other threads, less the same for no observer.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.jobs import free_port

JOB = Path(__file__).with_name("tiny_fit.py")
PEERS = Path(__file__).parents[2] / ".venv-peers/bin"
ROUNDS = int(os.environ.get("ROUNDS", 3))


def command(observer):
    if observer == "TraceML":
        loopback = [f"--{flag}=127.0.0.1" for flag in ("master-addr", "aggregator-host", "aggregator-bind-host")]
        ports = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}"]
        return [PEERS / "traceml", "run", *loopback, *ports, JOB]
    if observer == "fkat":
        return [sys.executable, "-m", "fkat_core", "run", JOB]
    return [PEERS / "python" if observer == "fkat 0.1.2" else sys.executable, JOB]


def measure(observer):
    environment = os.environ | {"OBSERVER": observer, "SETTLE": str(8 * (observer == "fkat"))}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "true"}
    done = subprocess.run(command(observer), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{observer} failed:\n{done.stderr[-2000:]}")
    return json.loads(Path("result.json").read_text())


observers = sys.argv[1:] or ["empty callback", "fkat", "DeviceStatsMonitor", "TraceML", "fkat 0.1.2"]
rounds = [{observer: measure(observer) for observer in ["nothing", *observers]} for _ in range(ROUNDS)]
best = {observer: min(found[observer] for found in rounds) for observer in rounds[0]}
added = {observer: sum(best[observer]) - sum(best["nothing"]) for observer in observers}
print(f"a step takes {best['nothing'][0]:.0f} µs")
for observer in observers:
    spread = ", ".join(f"{found[observer][0]:.0f}" for found in rounds)
    beside = best[observer][1]
    print(f"{observer:20} adds {added[observer]:5.0f} µs, {beside:.0f} of them on other threads (steps: {spread})")
if {"fkat", "TraceML"} <= added.keys():
    print(f"fkat / TraceML: {added['fkat'] / added['TraceML']:.2f}")
