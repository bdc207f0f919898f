"""What fkat adds to jobs that are large in one way: in tensors, in weights, in trials or in validations.

Each job runs without fkat and under `fkat run`, in alternating order. The last columns have the CPU that commands take
to read its run. `fkat report` also makes the reports of the default windows, which a short run has left for it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from benchmarks import bench_added, bench_corpus
from benchmarks.figures import mean_of

FOLDER = Path(__file__).resolve().parent / "large"
JOBS = [
    "many_tensors",
    "billion_weights",
    "trials_loop",
    "trials_lightning",
    "validations_loop",
    "validations_lightning",
    "validations_transformers",
]
READERS = ["summary", "report", "timeline"]
ROW = "{:26} {:>6} {:>10} {:>12} {:>12} {:>14} {:>8} {:>8} {:>8}"


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=JOBS)
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("large-runs"), help="where each job's folder goes")
    parser.set_defaults(short=False, python=sys.executable)
    return parser.parse_args()


def cpu_of(arguments, folder, options):
    command = [*bench_corpus.fkat_command(options), *arguments]
    environment = bench_corpus.environment_for(folder, options)
    before = bench_added.cpu_of_all_descendants()
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return bench_added.cpu_of_all_descendants() - before


def main(options):
    bench_added.adopt_orphans()
    print(ROW.format("job, in seconds", "alone", "CPU alone", "added", "CPU added", "peak MB added", *READERS))
    for name in options.names:
        alone, added = bench_added.measure_pairs(FOLDER / f"{name}.py", options)
        seconds, cpu, megabytes = zip(*added, strict=True)
        figures = [f"{alone.seconds:.1f}", f"{alone.cpu:.1f}", mean_of(seconds, 1), mean_of(cpu, 1), mean_of(megabytes)]
        for reader in READERS:
            figures.append(f"{cpu_of([reader], options.keep.resolve() / name, options):.2f}")
        print(ROW.format(name, *figures), flush=True)


if __name__ == "__main__":
    main(parse())
