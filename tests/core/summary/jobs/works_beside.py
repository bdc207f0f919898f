"""Has a thread and a process of fkat's compute for half a second each, in the first of two runs."""

import sys
import time

import fkat_core
from fkat_core.toolkit import Helper, start_thread

IN_A_PROCESS = """
import time
while time.process_time() < 0.5:
    pass
print(flush=True)
time.sleep(600)
"""


def compute():
    while time.thread_time() < 0.5:
        pass


with fkat_core.Run(run_id="busy") as run:
    helper = Helper([sys.executable, "-c", IN_A_PROCESS], {}, has_pipes=True)
    for _ in run.steps(range(1)):
        start_thread("test", compute).join()
        helper.stdout.readline()
    helper.end()

with fkat_core.Run(run_id="quiet") as run:
    for _ in run.steps(range(1)):
        compute()
