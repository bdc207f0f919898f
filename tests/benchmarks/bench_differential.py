"""Runs each job of tests/differential without fkat and with it, and fails if anything differs."""

import argparse
import contextlib
import fnmatch
import os
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import harness.plugin  # noqa: F401  (the tests' environment: no telemetry, one thread)
from differential.catalogue import cases
from differential.compare import differences, enough_steps, explain, extra_memory, slowdown
from differential.generated.kinds import first_seeds, generated_case
from differential.introspection.rounds import introspect
from differential.sides import Side


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as forks, '*/lightning' or batches-7/loop")
    parser.add_argument(
        "--seeds",
        type=int,
        default=os.environ.get("SEEDS", "20"),
        help="how many jobs of each generated kind a pattern such as 'batches-*' covers (default: $SEEDS, or 20)",
    )
    parser.add_argument("--plugins", help="FKAT_PLUGINS, to find the plugin at fault")
    parser.add_argument("--fresh", action="store_true", help="a new interpreter for each job of one rank, not a fork")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the jobs' folders in this new one")
    parser.add_argument("--parallel", type=int, default=min(4, os.cpu_count()), help="how many jobs run at once")
    options = parser.parse_args()
    options.cases = {}
    known = cases() | {name: generated_case(name) for name in first_seeds(options.seeds)}
    for pattern in options.names:
        if case := generated_case(pattern):  # of any seed, under any bridge
            known[pattern] = case
        if not (names := fnmatch.filter(known, pattern if "/" in pattern else f"{pattern}/*")):
            parser.error(f"There is no job {pattern}. Choose from {', '.join(known)}.")
        options.cases |= {name: known[name] for name in names}
    return options


def main(options, stack):
    began = time.monotonic()
    folder = (options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
    folder.mkdir(exist_ok=True)
    sides = [stack.enter_context(contextlib.closing(Side(folder, observed))) for observed in (False, True)]
    steps = enough_steps(sides[1], folder / "windows")

    def run(case, attempt=""):
        place = folder / f"{case.name}{attempt}"
        if case.function.__name__ == "introspection":
            return case, *introspect(case, sides, steps, place, options.fresh, FKAT_PLUGINS=options.plugins)
        plain = sides[0].run(case, steps, place, options.fresh)
        observed = sides[1].run(case, steps, place, options.fresh, FKAT_PLUGINS=options.plugins)
        return case, plain, observed, differences(case, plain, observed)

    def results():
        """A job that seems slower waits until the others have ended, and is timed again with the machine to itself."""
        doubtful = []
        for case, plain, observed, found in pool.map(run, options.cases.values()):
            if slowdown(plain, observed):
                doubtful.append((case, found))
            else:
                yield case, plain, observed, found
        for case, found_before in doubtful:
            _, plain, observed, found = run(case, attempt="-alone")
            yield case, plain, observed, found_before | found | slowdown(plain, observed)

    print(f"{'job':52} {'steps':>5} {'profiled':>8} {'extra MB':>8} {'extra s':>7}  differences")
    failed, megabytes, seconds = [], {}, {}
    pool = ThreadPoolExecutor(options.parallel)
    stack.callback(pool.shutdown, cancel_futures=True)
    for case, plain, observed, found in results():
        megabytes[case.name] = max(extra_memory(plain, observed).values(), default=0) / 1e6
        seconds[case.name] = observed.seconds - plain.seconds
        recorded = f"{(observed.summary or {}).get('steps') or 0:5} {len(observed.profiled):8}"
        costs = f"{megabytes[case.name]:8.0f} {seconds[case.name]:7.1f}"
        print(f"{case.name:52} {recorded} {costs}  {', '.join(found) or 'none'}", flush=True)
        if found:
            print(textwrap.indent(explain(case, plain, found), "    "))
        failed += [case.name] if found.keys() - set(case.documented) else []

    distinct = len({case.function for case in options.cases.values()})
    print(
        f"\n{distinct} jobs, {len(seconds)} with their bridges, of {steps} steps, in {time.monotonic() - began:.0f} s"
    )
    for unit, extras in (("MB of peak memory", megabytes), ("s of wall time", seconds)):
        print(f"Most added: {max(extras.values()):.1f} {unit}, to {max(extras, key=extras.get)}")
    return f"{len(failed)} differ: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        sys.exit(main(parse(), stack))
