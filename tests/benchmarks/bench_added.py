"""What fkat adds to whole programs of the corpus, from launch to exit: time, and CPU with that of its own processes.

Each program runs in its short form, without fkat and under `fkat run`, in alternating order.
"""

import argparse
import contextlib
import ctypes
import operator
import os
import resource
import statistics
import sys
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
    megabytes: float


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EVERY_OTHER_PROGRAM)
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--plugins", help="a value for FKAT_PLUGINS, to see what a part of fkat costs")
    parser.add_argument("--keep", type=Path, default=Path("added-runs"), help="where each program's folder goes")
    parser.set_defaults(short=True, python=bench_corpus.ROOT / ".venv-corpus/bin/python")
    return parser.parse_args()


def adopt_orphans():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def cpu_of_all_descendants():
    """Waits for them, as a process that has left its parent is ours to reap."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(program, options, plain):
    options.plain = plain
    name = program.stem
    folder = options.keep.resolve() / (f"{name}-plain" if plain else name)
    cpu_before = cpu_of_all_descendants()
    selection = {"FKAT_PLUGINS": options.plugins} if options.plugins else {}
    ending = bench_corpus.run(program, folder, options, **selection)
    if ending["exit_code"] != 0:
        sys.exit(f"{name} has failed: see {folder / 'output.txt'}")
    return Cost(ending["seconds"], cpu_of_all_descendants() - cpu_before, ending["peak_megabytes"])


def measure_pairs(program, options):
    """The program's mean cost without fkat, and what fkat added to it in each pair of runs."""
    alone = []
    added = []
    for pair in range(options.pairs):
        order = (False, True) if pair % 2 == 0 else (True, False)
        costs = {plain: measure(program, options, plain) for plain in order}
        alone.append(costs[True])
        added.append(Cost(*map(operator.sub, costs[False], costs[True])))
    return mean_cost(alone), added


def mean_cost(costs):
    return Cost(*map(statistics.mean, zip(*costs, strict=True)))


def admitted_seconds(name, options):
    """What the summary says of the last run: its row `fkat`, and the CPU beside the job."""
    summary = bench_corpus.read_summary(options.keep.resolve() / name, options)
    return summary["time"]["fkat"], summary["own_cpu_seconds"]


def compare(name, options):
    """Prints the program's row, and returns what was added to it."""
    program = bench_corpus.PROGRAMS[name]
    measure(program, options, plain=True)  # for the page cache, and the libraries' bytecode
    alone, added = measure_pairs(program, options)
    seconds, cpu, _ = zip(*added, strict=True)
    admitted = [f"{figure:.1f}" for figure in admitted_seconds(name, options)]
    print(ROW.format(name, f"{alone.seconds:.1f}", mean_of(seconds, 1), mean_of(cpu, 1), *admitted), flush=True)
    return mean_cost(added)


def main(options):
    adopt_orphans()
    print(ROW.format("program, in seconds", "alone", "added", "CPU added", "its row", "beside"), flush=True)
    added = [compare(name, options) for name in options.names]
    for field, label in (("seconds", "Time"), ("cpu", "CPU")):
        values = [getattr(cost, field) for cost in added]
        print(f"{label} added: {statistics.median(values):.1f} s in the median, and {max(values):.1f} s at worst")


if __name__ == "__main__":
    main(parse())
