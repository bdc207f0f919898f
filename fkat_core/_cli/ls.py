"""`fkat ls`."""

import argparse
import datetime
import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from fkat_core._plugins.settings import ignore_rules, where_runs_are
from fkat_core._store.reader import RunFolderError
from fkat_core._summary.listing import list_runs
from fkat_core._text.messages import printable, say
from fkat_core._text.units import format_date, format_seconds, parse_seconds

_STATUSES = ("running", "finished", "stopped", "failed", "damaged")
_LEAST_COMMAND = 16


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("ls", help="list the runs, newest first")
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER", help="that holds runs; by default FKAT_DIR")
    parser.add_argument("--status", action="append", type=_plain, choices=_STATUSES, help="may be given again")
    parser.add_argument(
        "--since", type=_moment, metavar="WHEN", help="begun since a date, or so long ago: 2027-01-31, 7d"
    )
    parser.add_argument("--until", type=_moment, metavar="WHEN", help="begun before that")
    parser.add_argument("--grep", type=_plain, metavar="TEXT", help="in the id, command, crash or top finding")
    parser.add_argument("-n", "--limit", type=int, metavar="N", help="only the newest")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    parser.set_defaults(handler=_ls)


def _plain(text: str) -> str:
    return text.strip().casefold()


def _moment(text: str) -> float:
    try:
        return datetime.datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        try:
            return time.time() - parse_seconds(text)
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"expected a date or a duration, as 2027-01-31 or 7d, not {text!r}"
            ) from None


def _ls(parsed: argparse.Namespace) -> int:
    folder = (parsed.folder or where_runs_are().dir).expanduser().absolute()
    if parsed.folder and not folder.is_dir():
        raise RunFolderError(f"there is no folder {folder}.")
    found = list_runs(str(folder), ignore_rules({}))
    runs = sorted(found, key=lambda run: (run["started"] or 0, run["id"]), reverse=True)
    chosen = [run for run in runs if _matches(run, parsed)][: parsed.limit and max(parsed.limit, 0)]
    if parsed.json:
        print(json.dumps(chosen))
    elif chosen:
        print(printable(_table(chosen)))
    else:
        say(f"none of the {len(runs):,} runs matches." if runs else f"there is no run in {folder}.")
    return 0


def _matches(run: dict[str, Any], parsed: argparse.Namespace) -> bool:
    started = run["started"] or 0
    texts = [run["id"], *run["command"], *(run["finding"] or {}).values(), *(run["crash"] or {}).values()]
    return (
        run["status"] in (parsed.status or [run["status"]])
        and (parsed.since or 0) <= started < (parsed.until or float("inf"))
        and (not parsed.grep or parsed.grep in " ".join(map(str, texts)).casefold())
    )


def _table(runs: list[dict[str, Any]]) -> str:
    rows = [["began", "run", "status", "steps", "took", "finding", "command"], *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1])
    room = max(room, _LEAST_COMMAND) if sys.stdout.isatty() else widths[-1]
    form = "{:<%d}  {:<%d}  {:<%d}  {:>%d}  {:>%d}  {:<%d}  " % tuple(widths[:-1])  # noqa: UP031
    lines = (form.format(*row) + (row[-1] if len(row[-1]) <= room else f"{row[-1][: room - 3]}...") for row in rows)
    return "\n".join(map(str.rstrip, lines))


def _cells(run: dict[str, Any]) -> list[str]:
    is_known = run["started"] is not None
    what = run["crash"]["cause"] if run["crash"] else run["finding"]["kind"] if run["finding"] else ""
    command = shlex.join([*map(os.path.basename, run["command"][:1]), *run["command"][1:]])
    began, took = (format_date(run["started"]), format_seconds(run["seconds"])) if is_known else ("", "")
    return [
        " ".join(cell.split()) for cell in (began, run["id"], run["status"], f"{run['steps']:,}", took, what, command)
    ]
