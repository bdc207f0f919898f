"""Start-up time, memory and disk that fkat adds with every plugin, and how soon a death is reported."""

import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from figures import mean_of

import fkat_core

FKAT = [sys.executable, "-m", "fkat_core"]
FIRST_STEP = """
import sys, time
from harness.tiny import *
class First(Model):
    def at(self, step):
        print(time.perf_counter() - began, flush=True)
        os._exit(0)
model, data = First(), loader()
import torch._dynamo
began = time.perf_counter()
trainer().fit(model, data)
"""
MEMORY = """
import gc, time, psutil
from harness.tiny import *
class Measured(Model):
    def at(self, step):
        if step == 500:
            time.sleep(3)
            gc.collect()
            print(psutil.Process().memory_info().rss)
trainer().fit(Measured(), loader(500))
"""
MILLION = """
import psutil, torch, fkat_core
with fkat_core.Run(run_id="million") as run:
    for step in run.steps(range(1, 1_000_001)):
        if step in (100_000, 1_000_000):
            print(psutil.Process().memory_info().rss)
"""
VICTIM = "import time, fkat_core\nwith fkat_core.Run() as run:\n    for _ in run.steps(range(10**6)): time.sleep(0.01)"


def output(source, **environment):
    Path("job.py").write_text(source)
    done = subprocess.run([sys.executable, "job.py"], env=os.environ | environment, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def seconds(*command):
    def once():
        began = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - began

    return mean_of([once() for _ in range(9)], 2)


def launch():
    began = time.time()
    return float(subprocess.run([*FKAT, "run", "empty.py"], capture_output=True).stdout) - began


def death(trial):
    Path("victim.py").write_text(VICTIM)
    environment = os.environ | {"FKAT_RUN_ID": f"death{trial}"}
    job = subprocess.Popen([sys.executable, "victim.py"], env=environment, stderr=subprocess.DEVNULL)
    time.sleep(5)
    watcher = psutil.Process(fkat_core.RunFolder(f"fkat-runs/death{trial}").ranks[0].last_event("watcher")["pid"])
    rss, began = watcher.memory_info().rss, time.perf_counter()
    job.send_signal(signal.SIGKILL)
    job.wait()
    assert fkat_core.summarize(f"fkat-runs/death{trial}")["crash"]["signal"] == "SIGKILL"
    return time.perf_counter() - began, rss


print(f"fkat --help {seconds(*FKAT, '--help')} s; fkat plugins {seconds(*FKAT, 'plugins')} s")
Path("empty.py").write_text("import os, time\nos.write(1, str(time.time()).encode())")
print(f"fkat run starts its script after {mean_of([launch() for _ in range(9)], 2)} s")
pairs = [[output(FIRST_STEP, FKAT_PLUGINS=plugins)[0] for plugins in ("", "all")] for _ in range(5)]
print(f"start-up added to a Lightning job: {mean_of([observed - plain for plain, observed in pairs], 2)} s")

plain = statistics.mean(output(MEMORY)[0] for _ in range(2))
never = {f"FKAT_{name}_SCHEDULE": "never" for name in ("FLOPS", "MEMPROFILER", "MEMRAY", "TORCHPROF", "VIZTRACER")}
for label, environment in (("before any window", never), ("after the default windows", {})):
    added = [(output(MEMORY, FKAT_PLUGINS="all", **environment)[0] - plain) / 1e6 for _ in range(3)]
    print(f"memory added {label}: {mean_of(added, 1)} MB")
early, late = output(MILLION)
print(f"from step 100,000 to step 1,000,000 it grows by {(late - early) / 1e6:.1f} MB")
size = sum(path.stat().st_size for path in Path("fkat-runs/million/ranks").rglob("*") if path.is_file())
print(f"the run folder without artifacts: {size / 1e6:.1f} bytes a step")

delays, sizes = zip(*map(death, range(5)), strict=True)
print(f"a SIGKILL is in the summary after {mean_of(delays, 2)} s; the watcher takes {max(sizes) / 1e6:.0f} MB")
