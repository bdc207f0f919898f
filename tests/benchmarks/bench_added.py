"""What fkat adds to whole programs of the corpus, from launch to exit: time, and CPU with that of its own processes.

Each program runs in its short form, without fkat and under `fkat run`, in alternating order.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from benchmarks import bench_corpus
from benchmarks.figures import mean_of

PR_SET_CHILD_SUBREAPER = 36
EVERY_OTHER_PROGRAM = list(bench_corpus.PROGRAMS)[::2]
ROW = "{:24} {:>8} {:>12} {:>12} {:>8} {:>8}"


class Cost(NamedTuple):
    seconds: float
    cpu: float


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EVERY_OTHER_PROGRAM)
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("added-runs"), help="where each program's folder goes")
    parser.set_defaults(short=True, python=bench_corpus.ROOT / ".venv-corpus/bin/python")
    return parser.parse_args()


def cpu_of_all_descendants():
    """Waits for them, as a process that has left its parent is ours to reap."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name, options, plain):
    options.plain = plain
    folder = options.keep.resolve() / (f"{name}-plain" if plain else name)
    cpu_before = cpu_of_all_descendants()
    began = time.monotonic()
    bench_corpus.run(bench_corpus.PROGRAMS[name], folder, options)
    seconds = time.monotonic() - began
    if not (folder / "truth.json").exists():
        sys.exit(f"{name} has failed: see {folder / 'output.txt'}")
    return Cost(seconds, cpu_of_all_descendants() - cpu_before)


def admitted_seconds(name, options):
    """What the summary says of the last run: its row `fkat`, and the CPU beside the job."""
    summary = bench_corpus.read_summary(options.keep.resolve() / name, options)
    return Cost(summary["time"]["fkat"], summary["own_cpu_seconds"])


def compare(name, options):
    """Prints the program's row, and returns what was added to it."""
    measure(name, options, plain=True)  # for the page cache, and the libraries' bytecode
    plain = []
    observed = []
    for pair in range(options.pairs):
        for is_plain in (False, True) if pair % 2 == 0 else (True, False):
            (plain if is_plain else observed).append(measure(name, options, is_plain))

    seconds = [ours.seconds - bare.seconds for ours, bare in zip(observed, plain, strict=True)]
    cpu = [ours.cpu - bare.cpu for ours, bare in zip(observed, plain, strict=True)]
    length = statistics.mean(cost.seconds for cost in plain)
    admitted = [f"{figure:.1f}" for figure in admitted_seconds(name, options)]
    print(ROW.format(name, f"{length:.1f}", mean_of(seconds, 1), mean_of(cpu, 1), *admitted), flush=True)
    return Cost(statistics.mean(seconds), statistics.mean(cpu))


def main(options):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print(ROW.format("program, in seconds", "alone", "added", "CPU added", "its row", "beside"), flush=True)
    added = [compare(name, options) for name in options.names]
    for field, label in (("seconds", "Time"), ("cpu", "CPU")):
        values = [getattr(cost, field) for cost in added]
        print(f"{label} added: {statistics.median(values):.1f} s in the median, and {max(values):.1f} s at worst")


if __name__ == "__main__":
    main(parse())
