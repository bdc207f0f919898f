"""`fkat summary`, `fkat diagnose` and `fkat sync`."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from fkat_core._runtime import postmortem
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder
from fkat_core._summary.data import summarize
from fkat_core._summary.diagnosis import diagnose
from fkat_core._summary.lookup import find_run
from fkat_core._summary.status import settled
from fkat_core._summary.text import findings_text, summary_text
from fkat_core._text.messages import printable, say
from fkat_core._text.units import parse_seconds


def add_run_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="a run folder or its id; by default the latest",
    )


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Wrap a parsing function for argparse's `type`, which would otherwise drop the message of a ValueError."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return convert


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("summary", help="say how a run went")
    add_run_argument(parser)
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.set_defaults(handler=_summary)

    parser = commands.add_parser(
        "diagnose",
        help="judge a run's record again, with the installed checks",
    )
    add_run_argument(parser)
    parser.add_argument("--json", action="store_true", help="print a list of findings, as JSON")
    parser.set_defaults(handler=_diagnose)

    parser = commands.add_parser(
        "sync",
        help="make unmade reports, and deliver to the sinks what they have missed",
    )
    add_run_argument(parser)
    parser.add_argument(
        "--deadline",
        type=argument_type(parse_seconds),
        default="10m",
        help="for each process's record (10m)",
    )
    parser.set_defaults(handler=_sync)


def _summary(parsed: argparse.Namespace) -> int:
    summary = summarize(find_run(parsed.run))
    if parsed.json:
        print(json.dumps(summary, indent=2))
    else:
        print(summary_text(summary), end="")
    return 0


def _diagnose(parsed: argparse.Namespace) -> int:
    run = RunFolder(find_run(parsed.run))
    findings = diagnose(run)
    if run.damaged:
        say(f"these files are damaged, and the rest was judged: {', '.join(run.damaged)}")
    if parsed.json:
        print(json.dumps(findings, indent=2))
    else:
        print(findings_text(findings, run.world_size), end="")
    return 0


def _sync(parsed: argparse.Namespace) -> int:
    path = settled(RunFolder(find_run(parsed.run))).path
    postmortem.make_reports(path)

    run = RunFolder(path)
    ended = [process for process in run.processes if not process.alive]
    running = len(run.processes) - len(ended)
    if running:
        say(f"{running} of the run's processes are still running, and deliver for themselves.")

    problems = _deliver(ended, parsed.deadline)
    if ended and not problems:
        say("no sink has a destination. Set one, such as FKAT_FSSPEC_URL; those with credentials are not recorded.")
        return 1
    for sink, problem in problems.items():
        outcome = f"not delivered: {problem}" if problem else "up to date"
        print(printable(f"{sink}: {outcome}"))
    return 1 if any(problems.values()) else 0


def _deliver(processes: list[Process], deadline: float) -> dict[str, str | None]:
    """For each sink that has a destination, the first problem that it had, if any."""
    problems: dict[str, str | None] = {}
    # Rank 0 goes first, as it creates the trackers' runs.
    for process in sorted(processes, key=lambda process: process.rank):
        for sink, problem in postmortem.sync(process, deadline).items():
            problems[sink] = problems.get(sink) or problem
    return problems
