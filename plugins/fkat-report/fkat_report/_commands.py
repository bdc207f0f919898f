"""`fkat report`, `timeline`, `export`, `watch` and `compare`. Their libraries are imported only when they are run."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fkat_core import RunFolderError, find_run, hookimpl, make_reports, printable
from fkat_report._compare.command import add_compare
from fkat_report._table import StepRows

_RUN = "a run folder or its id; by default the latest"
_ENDINGS = (
    ".html",
    ".htm",
    ".zip",
    ".json",
    ".gz",
    ".tgz",
    ".tar",
    ".csv",
    ".txt",
    ".md",
    ".pdf",
    ".png",
    ".svg",
    ".parquet",
    ".feather",
    ".xlsx",
    ".jsonl",
    ".tsv",
)


@hookimpl
def add_commands(commands: Any) -> None:
    _add_report(commands)
    _add_timeline(commands)
    _add_export(commands)
    _add_watch(commands)
    add_compare(commands)


def _add_report(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one HTML file about a run")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "-o",
        "--output",
        type=_name_of("an HTML page", ".html", ".htm", hint=" --bundle writes a zip."),
        metavar="FILE",
        help="by default report.html in the run folder",
    )
    target.add_argument(
        "--bundle",
        type=_name_of("a zip", ".zip", hint=" -o writes the page alone."),
        metavar="FILE.zip",
        help="write a zip of the page and its files",
    )
    parser.set_defaults(handler=_report)


def _add_timeline(commands: Any) -> None:
    parser = commands.add_parser("timeline", help="write all ranks' steps as one trace for Perfetto")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    parser.add_argument(
        "-o",
        "--output",
        type=_name_of("JSON", ".json", ".gz"),
        metavar="FILE",
        help="by default timeline.json in the run folder; .gz compresses",
    )
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="FIRST-LAST",
        help="only these training steps",
    )
    parser.set_defaults(handler=_timeline)


def _add_export(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a table with a row for each training step")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    parser.add_argument(
        "-o",
        "--output",
        type=_name_of("CSV", ".csv"),
        metavar="FILE.csv",
        help="by default steps.csv in the run folder",
    )
    parser.add_argument(
        "--rank",
        type=int,
        metavar="N",
        help="whose steps; by default the first rank's",
    )
    parser.set_defaults(handler=_export)


def _add_watch(commands: Any) -> None:
    parser = commands.add_parser("watch", help="follow a run in the terminal until it ends")
    parser.add_argument("run", nargs="?", metavar="RUN", help=_RUN)
    parser.add_argument("--once", action="store_true", help="show it once, as it stands")
    parser.set_defaults(handler=_watch)


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", text.strip())
    if match:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise argparse.ArgumentTypeError(f"expected steps such as 100-200, not {text!r}")


def _name_of(content: str, *endings: str, hint: str = "") -> Callable[[str], str]:
    """An argparse type for an output file, which refuses a name with the extension of another kind of file."""

    def checked(name: str) -> str:
        is_of_another_kind = name.lower().endswith(_ENDINGS) and not name.lower().endswith(endings)
        if is_of_another_kind and not os.path.isdir(name):
            message = f"this writes {content}, so end its name with {endings[0]}.{hint}"
            raise argparse.ArgumentTypeError(message)
        return name

    return checked


@contextlib.contextmanager
def _writing(place: str | Path, default_name: str, option: str) -> Iterator[Path]:
    """Yield the path to write to, and print it afterwards. If `place` is a folder, the file is `default_name` in it."""
    path = Path(place).expanduser().absolute()
    try:
        if path.is_dir() or str(place).endswith(os.sep):
            path /= default_name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        message = f"cannot write {path} ({error.strerror}). Choose another place with {option}."
        raise RunFolderError(message) from None
    print(printable(path))


def _say(message: str) -> None:
    print(printable(f"fkat: {message}"), file=sys.stderr)


def _report(parsed: argparse.Namespace) -> int:
    from fkat_report._bundle import write_bundle
    from fkat_report._html.page import Page

    folder = find_run(parsed.run)
    page = Page(folder, unmade=make_reports(folder))
    if parsed.bundle:
        with _writing(parsed.bundle, f"{folder.name}.zip", "--bundle") as path:
            left_out = write_bundle(page, path)
            if left_out:
                more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
                _say(f"too large for the bundle: {left_out[0]}{more}.")
            unlisted = sum(kind.unlisted for kind in page.kinds)
            if unlisted:
                _say(f"the bundle has the newest files of each kind, and leaves {unlisted:,} in the run folder.")
    else:
        with _writing(parsed.output or folder, "report.html", "-o") as path:
            path.write_text(page.beside_the_run(path), encoding="utf-8", errors="replace")
    return 0


def _timeline(parsed: argparse.Namespace) -> int:
    from fkat_report._timeline import write_timeline

    folder = find_run(parsed.run)
    with _writing(parsed.output or folder, "timeline.json", "-o") as path:
        width = write_timeline(folder, path, parsed.steps)
        if width > 1:
            _say(f"a slice is up to {width:,} steps, unless one stands out. --steps FIRST-LAST shows fewer in full.")
    return 0


def _export(parsed: argparse.Namespace) -> int:
    folder = find_run(parsed.run)
    table = StepRows(folder, parsed.rank)
    with _writing(parsed.output or folder, "steps.csv", "-o") as path:
        table.write_csv(path)
    if table.run.damaged:
        _say(f"these files are damaged, and the rest was written: {', '.join(table.run.damaged)}")
    return 0


def _watch(parsed: argparse.Namespace) -> int:
    from fkat_report._watch import watch

    watch(find_run(parsed.run), parsed.once)
    return 0
