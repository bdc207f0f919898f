"""The arguments and the exit status of `fkat compare`."""

import argparse
import json
import math
from typing import Any

from fkat_core import find_run

_EXIT_STATUS = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


def add_compare(commands: Any) -> None:
    parser = commands.add_parser("compare", help="show what changed from run A to run B, or gate on it")
    parser.add_argument("a", metavar="A", help="the baseline")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "--threshold",
        type=_percentage,
        metavar="PERCENT",
        help="judge B: exit with 1 also if it learns less, has a new finding, or takes this much more time or "
        "memory, and with 3 if the runs cannot tell",
    )
    parser.add_argument(
        "--loss-threshold",
        type=_percentage,
        default=0.1,
        metavar="PERCENT",
        help="for the loss; by default 10%%",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="let this not count: a row such as checkpoint or loss, progress, findings, or a finding's kind",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=_compare)


def _percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage such as 5 or 2.5%, not {text!r}")
    if 0 < percent < 1 and "%" not in text:
        raise argparse.ArgumentTypeError(f"write {percent:g}% or {100 * percent:g}%, as {text} could mean either")
    return percent / 100


def _compare(parsed: argparse.Namespace) -> int:
    from fkat_report._compare.gate import compare
    from fkat_report._compare.text import show

    ignore = [name.strip() for names in parsed.ignore for name in names.split(",")]
    a = find_run(parsed.a)
    b = find_run(parsed.b)
    result = compare(a, b, parsed.threshold, parsed.loss_threshold, ignore)
    if parsed.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    return _EXIT_STATUS[result["verdict"]]
