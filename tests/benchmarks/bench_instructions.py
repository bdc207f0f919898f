"""The instructions that a tiny step runs on the training thread, and the cache misses that callgrind simulates for it.

Unlike times, they are the same on a busy machine.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from referee import Job

STEPS = 200
CALLGRIND = "valgrind --tool=callgrind --instr-atstart=no --separate-threads=yes --cache-sim=yes --LL=524288,8,64"
ROWS = {
    "nothing": ("nothing", None),
    "an empty callback": ("empty callback", None),
    "the core and the bridge": ("fkat", "none"),
    "every plugin but numerics": ("fkat", "-numerics"),
    "every plugin": ("fkat", "all"),
}


def count(framework, observer, plugins):
    """Instructions, and misses of a cache as large as a core's second level, in one step."""
    variables = {"PYTHONHASHSEED": "0"} | ({"FKAT_PLUGINS": plugins} if plugins else {})
    with Job(framework, observer, [*CALLGRIND.split(), "--callgrind-out-file=counts"], **variables) as job:
        job.order("time", 600)
        job.order("run", 10)
        for words, steps in ((["--instr=on"], 10), (["--zero"], STEPS), (["--dump"], 0), (["--instr=off"], 0)):
            subprocess.run(["callgrind_control", *words, str(job.pid)], check=True, capture_output=True)
            steps and job.order("time", steps - 8)
    totals = next(line for line in Path("counts.1-01").read_text().splitlines() if line.startswith("totals:"))
    numbers = [int(word) / STEPS for word in totals.split()[1:]]
    return numbers[0], sum(numbers[6:9])


if not shutil.which("valgrind"):
    sys.exit("This needs valgrind.")
for framework in sys.argv[1:] or ["lightning"]:
    bare = count(framework, *ROWS["nothing"])
    print(f"{framework}: a step runs {bare[0]:,.0f} instructions, and misses {bare[1]:,.0f} times. Added:")
    for label, row in list(ROWS.items())[1 if framework == "lightning" else 2 :]:
        added = [one - other for one, other in zip(count(framework, *row), bare, strict=True)]
        print(f"  {label:28}{added[0]:9,.0f} instructions, {added[1]:6,.0f} misses")
