"""The verdict on 1,024 ranks' NCCL-shaped records, from the run folder, and `fkat ls` on 2,000 runs."""

import json
import shutil
import subprocess
import sys
import time

from figures import mean_of

from fkat_core import Crash, Finding, report_crash
from fkat_core.testing import FakeRun
from harness.nccl import Job

RANKS, CULPRIT, RUNS = 1024, 517, 2000


def timed(*arguments):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", "fkat_core", *arguments, "--json"])
        times.append(time.perf_counter() - began)
    return mean_of(times, 2), json.loads(printed)


with FakeRun("hung", {"crash": None}, run_id="run") as run:
    run.simulate(8)
    stack = '  File "/job/train.py", line 9, in train\n    loss.item()\n'
    report_crash(run.process_folder, Crash("hang", 0, 9, "no progress", stack, stuck=True), deliver=False)
    shutil.copytree(run.process_folder, "stuck")
shutil.rmtree(run.process_folder)
description, events = json.load(open("stuck/process.json")), open("stuck/events.jsonl").read()  # noqa: SIM115
for rank, snapshot in Job(RANKS, "barrier", CULPRIT).snapshots().items():
    shutil.copytree("stuck", folder := run.folder / "ranks" / str(rank) / run.process_folder.name)
    (folder / "process.json").write_text(json.dumps(description | {"rank": rank, "world_size": RANKS, "machine": ""}))
    (folder / "events.jsonl").write_text(events.replace('"rank":0', f'"rank":{rank}'))
    (folder / "collectives.json").write_text(snapshot.to_json())
seconds, summary = timed("summary", str(run.folder))
print(f"The summary of {RANKS:,} hung ranks: {seconds} s, right: {summary['crash']['rank'] == CULPRIT}")

with FakeRun("many", run_id="0") as run:
    run.simulate(1000)
    run.add_finding(Finding("input_bound", "The average step waits for its data.", cost=1))
for number in range(1, RUNS):
    shutil.copytree(run.folder, f"many/{number}", ignore=shutil.ignore_patterns(".*"))
seconds, listed = timed("ls", "many")
print(f"fkat ls of {len(listed):,} runs: {seconds} s")
