"""`fkat summary` and `fkat report` on long and on wide runs, simulated by repeating a real process's folder."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import time
import zlib

from figures import mean_of

from fkat_core.testing import FakeRun
from fkat_report._series import RECORD

SLOW_STEP = 7_777


def long_run(name, steps):
    with FakeRun("runs", run_id=name) as run:
        for step in run.steps(range(1, steps + 1)):
            run.clock.advance(5 if step == SLOW_STEP else 0.1 + step % 7 / 1000)
    return run


def wide_run(name, ranks, steps):
    run = long_run(name, steps)
    description = json.loads((run.process_folder / "process.json").read_text())
    journal = run.process_folder / "events.jsonl"  # only the first rank records its provenance, and here none does
    journal.write_text("".join(line for line in journal.read_text().splitlines(True) if '"provenance"' not in line))
    for rank in reversed(range(ranks)):
        folder = run.folder / "ranks" / str(rank) / run.process_folder.name
        if rank:
            shutil.copytree(run.process_folder, folder, copy_function=os.link)
        (folder / "process.json").unlink()
        (folder / "process.json").write_text(json.dumps(description | {"rank": rank, "world_size": ranks}))
    return run


def measure(*arguments, rounds=3):
    # A launcher of its own, as a child's peak memory starts from its parent's.
    code = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    command, times = [sys.executable, "-S", "-c", code, sys.executable, "-m", "fkat_core", *map(str, arguments)], []
    for _ in range(rounds):
        began = time.perf_counter()
        peak = subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]
        times.append(time.perf_counter() - began)
    return f"{mean_of(times, 2)} s, {int(peak) / 1000:.0f} MB"


def slow_steps(page):
    steps = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])["steps"]
    stretches = RECORD.iter_unpack(zlib.decompress(base64.b64decode(steps["records"])))
    return {number for _, number, _, *seconds in stretches if sum(seconds[:8]) > 1}


cases = {
    "1,000,000 steps": lambda: long_run("long", 10**6),
    "1,024 ranks of 10,000 steps": lambda: wide_run("wide", 1024, 10_000),
    "10,000,000 steps": lambda: long_run("longer", 10**7),
    "10,240 ranks of 10,000 steps": lambda: wide_run("wider", 10_240, 10_000),
}
for index, (label, make) in enumerate(cases.items()):
    folder = make().folder
    print(f"{label}: summary {measure('summary', folder)}", end="", flush=True)
    if index < 2:
        cost, page = measure("report", folder), (folder / "report.html").read_text()
        visible = slow_steps(page) == {SLOW_STEP}
        print(f"; report {cost}, a page of {len(page) / 1e6:.1f} MB, slow step shown: {visible}", end="")
    print()
    shutil.rmtree(folder)
