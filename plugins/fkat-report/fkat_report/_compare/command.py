"""The arguments and the exit status."""

import argparse
import json
import math
from typing import Any

from fkat_core import find_run


def add_compare(commands: Any) -> None:
    parser = commands.add_parser("compare", help="show what changed in time and memory from run A to run B")
    parser.add_argument("a", metavar="A", help="the baseline")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "--threshold",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 if B's step time or peak memory is worse by more than this, and by more than the noise",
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
    from fkat_report._compare.gate import compare, show

    result = compare(find_run(parsed.a), find_run(parsed.b), parsed.threshold)
    if parsed.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    return int(bool(result["regressions"]))
