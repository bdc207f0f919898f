"""`fkat report`, `watch` and `compare`. Their libraries are imported only when they are run."""

import argparse
from pathlib import Path
from typing import Any

from fkat_core import RunFolderError, find_run, hookimpl, make_reports, printable
from fkat_report._compare.command import add_compare

_RUN = "a run folder or its id; by default the latest"


@hookimpl
def add_commands(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one HTML file about a run")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default report.html in the run folder")
    parser.set_defaults(handler=_report)

    parser = commands.add_parser("watch", help="follow a run in the terminal until it ends")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    parser.add_argument("--once", action="store_true", help="show it once, as it stands")
    parser.set_defaults(handler=_watch)

    add_compare(commands)


def _report(parsed: argparse.Namespace) -> int:
    from fkat_report._page import render_page

    folder = find_run(parsed.run)
    output: Path = (parsed.output or folder).expanduser().absolute()
    if output.is_dir():
        output /= "report.html"
    make_reports(folder)
    page = render_page(folder, output.parent)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise RunFolderError(f"cannot write {output} ({error.strerror}). Choose another place with -o.") from None
    print(printable(output))
    return 0


def _watch(parsed: argparse.Namespace) -> int:
    from fkat_report._watch import watch

    watch(find_run(parsed.run), parsed.once)
    return 0
