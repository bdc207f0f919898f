"""What `fkat run` with every plugin at its defaults adds to a job's peak memory and to its length, and what a frozen
run folder does to its steps. The last needs root, FUSE and bindfs.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from figures import mean_of

from fkat_core import summarize
from harness.jobs import wait_until
from harness.machine import CAN_LIMIT_MEMORY, CAN_MOUNT, Mount, memory_limit

OBSERVED = [sys.executable, "-m", "fkat_core", "run", sys.executable]
FINETUNE = Path(__file__).parents[2] / "docs/examples/finetune.py"
FREEZE = 40

PEAK = """
import atexit
atexit.register(lambda: print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6))
"""
ACCUMULATING = """
import torch
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 12)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10):
    for batch in range(32):
        model(torch.randn(1, 8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
FINETUNING = f"""
import runpy, sys
sys.argv = ["finetune.py", "--steps=12"]
runpy.run_path({str(FINETUNE)!r}, run_name="__main__")
"""
SMALL = """
import torch
model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(20)])
optimizer = torch.optim.Adam(model.parameters())
for step in range(30):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""
STEADY = """
import os, time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
ends = [time.time()]
while not os.path.exists("end"):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
    ends.append(time.time())
print(*ends)
"""


def output(launcher, script):
    Path("job.py").write_text(script)
    return subprocess.run([*map(str, launcher), "job.py"], capture_output=True, text=True, check=True).stdout


def peak_memory():
    for name, script in {"32 accumulated batches": ACCUMULATING, "distilgpt2": FINETUNING}.items():
        without, with_us = (
            [float(output(launcher, PEAK + script).split()[-1]) for _ in range(3)]
            for launcher in ([sys.executable], OBSERVED)
        )
        added = [ours - bare for ours, bare in zip(with_us, without, strict=True)]
        print(f"peak memory, {name}: {mean_of(without)} MB without, and {mean_of(added)} MB more with")
    if CAN_LIMIT_MEMORY:
        with memory_limit(600) as limited:
            output([*limited, *OBSERVED], ACCUMULATING)
        print("the accumulating job survives a limit of 600 MB")


def length():
    def seconds(launcher):
        began = time.monotonic()
        output(launcher, SMALL)
        return time.monotonic() - began

    added = [seconds(OBSERVED) - seconds([sys.executable]) for _ in range(5)]
    print(f"a small job ends {mean_of(added, 1)} s later")


def frozen_folder():
    with contextlib.closing(Mount(Path.cwd())) as mount:
        Path("job.py").write_text(STEADY)
        environment = os.environ | {"FKAT_DIR": str(mount.path), "FKAT_RUN_ID": "run"}
        job = subprocess.Popen(
            [*OBSERVED, "job.py"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: list(mount.backing.glob("run/ranks/0/*/train-*")))
        time.sleep(15)  # for the default windows and their reports
        frozen_at = time.time()
        mount.freeze()
        time.sleep(FREEZE)
        mount.thaw()
        Path("end").touch()
        ends = list(map(float, job.communicate()[0].split()))
        steps = [end - before for before, end in itertools.pairwise(ends) if end > frozen_at]
        lost = len(ends) - 1 - summarize(mount.backing / "run")["batches"]["train"]
    delay = max(steps) - statistics.median(steps)
    print(
        f"frozen for {FREEZE} s: the slowest of {len(steps):,} steps is delayed {delay * 1000:.0f} ms, {lost} are lost"
    )


if __name__ == "__main__":
    peak_memory()
    length()
    if CAN_MOUNT:
        frozen_folder()
