"""Runs healthy programs on other people's libraries under `fkat run`, and holds what fkat says against their truth.

Any finding that is not listed here is false, and so is any page.
It fails if fkat is wrong about a program, or if a program is broken.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from corpus.support import recordings

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT / "tests/corpus"
PROGRAMS = {path.stem: path for path in sorted(CORPUS.glob("*.py"))}
TRUE_FINDINGS = {"pykeen_graph": ["epoch_start"]}  # the library spends half of each epoch in gc.collect()
ROW = "{:26} {:>7} {:>8} {:>5} {:>13}  {}"


@dataclass
class Verdict:
    """Whether the run's `loss` is right, wrong, not claimed or not comparable, and why."""

    word: str
    reason: str = ""


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all programs")
    parser.add_argument("--short", action="store_true", help="shorten the programs that run for minutes")
    parser.add_argument("--plain", action="store_true", help="run without fkat, to see that the programs work")
    parser.add_argument("--again", action="store_true", help="run nothing, and judge the folders that were kept")
    parser.add_argument("--store", action="store_true", help="renew the recordings that the tests judge")
    parser.add_argument("--keep", type=Path, default=ROOT / ".corpus-runs", help="where each program's folder goes")
    parser.add_argument("--python", type=Path, default=ROOT / ".venv-corpus/bin/python", help="one with the libraries")
    options = parser.parse_args()
    for name in options.names:
        if name not in PROGRAMS:
            parser.error(f"There is no program {name}. Choose from {', '.join(PROGRAMS)}.")
    if not options.python.exists():
        parser.error(f"There is no {options.python}. Run `make .venv-corpus/.corpus`.")
    options.programs = [PROGRAMS[name] for name in options.names or PROGRAMS]
    options.python = options.python.absolute()
    return options


def fkat_command(options):
    return [options.python, "-P", "-m", "fkat_core"]


def environment_for(folder, options):
    """fkat at its defaults, one thread, no network, and a home in which the libraries may leave their settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FKAT_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.short:
        inherited["CORPUS_SHORT"] = "1"
    return inherited | {
        "PYTHONPATH": str(CORPUS.parent),
        "HOME": str(folder.parent / "home"),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "disabled",
    }


def run(program, folder, options, **settings):
    """Leaves the program's output, its truth, its run folder and how it ended in `folder`. Returns the last."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder.parent / "home").mkdir(exist_ok=True)
    launcher = [options.python] if options.plain else [*fkat_command(options), "run"]
    began = time.monotonic()
    with open(folder / "output.txt", "w") as output:
        process = subprocess.Popen(
            [*launcher, program],
            cwd=folder,
            env=environment_for(folder, options) | settings,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    ending = {
        "exit_code": process.returncode,
        "seconds": time.monotonic() - began,
        "peak_megabytes": usage.ru_maxrss * 1024 / 1e6,  # of the largest process
    }
    (folder / "ending.json").write_text(json.dumps(ending))
    return ending


def read_summary(folder, options):
    """Empty if fkat recorded no run."""
    if not any(folder.glob("fkat-runs/*/run.json")):
        return {}
    command = [*fkat_command(options), "summary", "--json"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment_for(folder, options)))


def read_records(folder, pattern):
    for path in sorted(folder.glob(f"fkat-runs/*/ranks/0/*/{pattern}")):
        for line in path.read_text().splitlines():
            yield json.loads(line)


def pages(folder, summary):
    """What would have woken someone. A hang that ended is no longer in the summary, but stays among the events."""
    causes = [event["cause"] for event in read_records(folder, "events.jsonl") if "cause" in event]
    if summary.get("crash"):
        causes.append(summary["crash"]["cause"])
    if summary.get("status", "finished") != "finished":
        causes.append(summary["status"])
    return sorted(set(causes))


def agree(recorded, true):
    return math.isclose(recorded, true, rel_tol=1e-3, abs_tol=1e-7)


def comparisons(curve, reports):
    """The recorded and the true value for each of the library's reports that the curve, which is thinned, covers."""
    for report in reports:
        steps = range(report["first"], report["last"] + 1)
        if report["last"] in curve and agree(curve[report["last"]], report["mean"]):
            yield report, curve[report["last"]]  # the curve may hold the library's own means
        elif all(step in curve for step in steps):
            yield report, statistics.fmean(curve[step] for step in steps)


def judge_curve(curve, name, reports):
    compared = list(comparisons(curve, reports))
    if not compared:
        return Verdict("not comparable", "no step has both a recorded and a true loss")
    misses = [(report, recorded) for report, recorded in compared if not agree(recorded, report["mean"])]
    if not misses:
        return Verdict("right", f"{name} at {len(compared)} points")
    report, recorded = misses[-1]
    place = f"steps {report['first']} to {report['last']}"
    example = f"{recorded:.5g} for {report['mean']:.5g} over {place}"
    return Verdict("wrong", f"{name} at {len(misses)} of {len(compared)} points, such as {example}")


def judge_loss(folder, summary, truth):
    """If the user prints several losses, `loss` has to be one of them throughout."""
    if "loss" not in summary.get("metrics", {}):
        return Verdict("not claimed")
    curve = {}
    if summary["steps"] == truth["steps"]:  # or else the same number means different steps
        for record in read_records(folder, "metrics-*.jsonl"):
            if "loss" in record["values"]:
                curve[record["step"]] = float(record["values"]["loss"])
    curve[truth["steps"]] = float(summary["metrics"]["loss"])
    verdicts = [judge_curve(curve, name, reports) for name, reports in truth["losses"].items()]
    for verdict in verdicts:
        if verdict.word == "right":
            return verdict
    return Verdict(verdicts[0].word, "; ".join(verdict.reason for verdict in verdicts))


def judge(folder, options):
    """Prints the program's row, and returns what is to be counted about it."""
    ending = json.loads((folder / "ending.json").read_text())
    seconds = f"{ending['seconds']:.0f}"
    if ending["exit_code"] != 0:
        print(f"{folder.name:26} exited with {ending['exit_code']}: see {folder / 'output.txt'}")
        return ["broken"]
    truth = json.loads((folder / "truth.json").read_text())
    if not truth["learned"]:
        print(f"{folder.name:26} did not learn: see {folder / 'output.txt'}")
        return ["broken"]
    if options.plain:
        print(ROW.format(folder.name, seconds, "", "", truth["steps"], ""))
        return []

    summary = read_summary(folder, options)
    findings = summary.get("findings", [])
    causes = pages(folder, summary)
    steps = summary.get("steps") or 0
    loss = judge_loss(folder, summary, truth)
    paged = "yes" if causes else "no"
    print(ROW.format(folder.name, seconds, len(findings), paged, f"{steps}/{truth['steps']}", loss.word))
    if not summary:
        print("    no run was recorded")
    for finding in findings:
        print(f"    [{finding['kind']}] {finding['message']} ({finding['location']})")
    if causes:
        print(f"    paged for: {', '.join(causes)}")
    if loss.reason and (loss.word != "right" or len(truth["losses"]) > 1):
        print(f"    loss against {loss.reason}")

    false = [finding for finding in findings if finding["kind"] not in TRUE_FINDINGS.get(folder.name, [])]
    faults = {"false finding": false, "paged": causes, "steps wrong": steps != truth["steps"]}
    return [fault for fault, happened in faults.items() if happened] + [f"loss {loss.word}"]


def main(options):
    print(ROW.format("program", "seconds", "findings", "paged", "steps/true", "loss"), flush=True)
    counts = Counter()
    for program in options.programs:
        folder = options.keep.resolve() / program.stem
        if not options.again:
            run(program, folder, options)
        counts.update(judge(folder, options))
        if options.store:
            recordings.store(folder)
        sys.stdout.flush()

    failures = ["broken", "false finding", "paged", "steps wrong", "loss wrong"]
    print(f"\nOf {len(options.programs)} programs, whose folders are in {options.keep}:")
    for outcome in [*failures, "loss right", "loss not claimed", "loss not comparable"]:
        print(f"{counts[outcome]:4} {outcome}")
    return 1 if any(counts[failure] for failure in failures) else 0


if __name__ == "__main__":
    sys.exit(main(parse()))
