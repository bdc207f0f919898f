"""The instructions that a tiny step runs on the training thread, and the cache misses that callgrind simulates for it.

Unlike times, they hardly depend on the machine. The doctor is left out, as it would look into such slow steps.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from referee import Job

STEPS = 100
CALLGRIND = "valgrind --tool=callgrind --instr-atstart=no --separate-threads=yes --cache-sim=yes --LL=524288,8,64"
ROWS = {
    "nothing": ("nothing", None),
    "the core and the bridge": ("fkat", "loop"),
    "with all but numerics": ("fkat", "-doctor,-numerics"),
    "with numerics too": ("fkat", "-doctor"),
}


def count(framework, observer, plugins):
    """Instructions, and misses of a cache as large as a core's second level, in one step."""
    variables = {"PYTHONHASHSEED": "0", "FKAT_NUMERICS_BUDGET": "0.0001"}  # as steps are a hundred times slower
    variables |= {"FKAT_PLUGINS": plugins} if plugins else {}
    with Job(
        framework, observer, [*CALLGRIND.split(), f"--callgrind-out-file={framework}-{plugins}"], **variables
    ) as job:
        job.order("time", 600)
        for words, steps in ((["--instr=on"], 10), (["--zero"], STEPS), (["--dump"], 0), (["--instr=off"], 0)):
            subprocess.run(["callgrind_control", *words, str(job.pid)], check=True, capture_output=True)
            steps and job.order("time", steps - 8)
    lines = Path(f"{framework}-{plugins}.1-01").read_text().splitlines()  # the first dump, of the first thread
    totals = next(line for line in lines if line.startswith("totals:"))
    numbers = [int(word) / STEPS for word in totals.split()[1:]]
    return numbers[0], sum(numbers[6:9])


if not shutil.which("valgrind"):
    sys.exit("This needs valgrind.")
for framework in sys.argv[1:] or ["lightning"]:
    with ThreadPoolExecutor() as pool:
        bare, *others = pool.map(lambda row: count(framework, *row), ROWS.values())  # noqa: B023
    print(f"{framework}: a step runs {bare[0]:,.0f} instructions, and misses {bare[1]:,.0f} times. Added:")
    for label, (instructions, misses) in zip(list(ROWS)[1:], others, strict=True):
        print(f"  {label:30}{instructions - bare[0]:9,.0f} instructions, {misses - bare[1]:6,.0f} misses")
