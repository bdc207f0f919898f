"""The profiler's part of the HTML report: the lines that allocated most, and what its files are."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import Section, format_bytes
from fkat_memray._reports import ALLOCATIONS, CAPTURE, LINES_KEPT

_TITLE = "The lines that allocated most"
_ROWS_SHOWN = 10
_FILES = {
    "flamegraph.html": "A flame graph of host memory. It opens in the browser.",
    ALLOCATIONS: "Bytes by line, at the peak and at the window's end, as JSON.",
    CAPTURE: "Every allocation. Read it with `memray stats FILE` or `memray tree FILE`.",
}


def sections(folder: Path, summary: Mapping[str, Any]) -> list[Section]:
    artifacts = [artifact for artifact in summary["artifacts"] if artifact["plugin"] == "memray"]
    if not artifacts:
        return []
    reports = [artifact for artifact in artifacts if artifact["path"].endswith(ALLOCATIONS)]
    if reports:
        chosen = max(reports, key=_preference)
        # A copy of the run folder may lack the file.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            report = json.loads((folder / chosen["path"]).read_bytes())
            return [_lines(report, chosen)]
    return [Section(_TITLE, page_only=True, files=_FILES)]


def _preference(artifact: Mapping[str, Any]) -> tuple[bool, int, int]:
    """Training before other stages, then the lowest rank, then the latest step."""
    return artifact["stage"] == "train", -artifact["rank"], artifact["step"]


def _lines(report: Mapping[str, Any], artifact: Mapping[str, Any]) -> Section:
    leaked = {line["location"]: line["bytes"] for line in report["leaked"]}
    is_cut_short = len(report["leaked"]) >= LINES_KEPT
    if_unlisted = f"at most {format_bytes(min(leaked.values()))}" if is_cut_short else format_bytes(0)
    rows = []
    for line in report["peak"]:
        location = line["location"]
        if location:
            at_peak = format_bytes(line["bytes"])
            at_end = format_bytes(leaked[location]) if location in leaked else if_unlisted
            rows.append((location, at_peak, at_end, line["source"]))
    note = (
        f"Host memory, from memray on rank {artifact['rank']}, "
        f"in the window that ended at {artifact['stage']} step {artifact['step']:,}."
    )
    columns = ("line", "at the peak", "at the end", "source")
    return Section(_TITLE, rows[:_ROWS_SHOWN], columns, note=note, page_only=True, files=_FILES)
