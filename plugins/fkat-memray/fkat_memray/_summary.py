"""The profiler's part of the HTML report: the lines that allocated most, and what its files are."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import Section, format_bytes
from fkat_memray._reports import ALLOCATIONS, CAPTURE

_TITLE, _SHOWN = "The lines that allocated most", 10
_FILES = {
    "flamegraph.html": "A flame graph of host memory. It opens in the browser.",
    ALLOCATIONS: "Bytes by line, at the peak and at the window's end, as JSON.",
    CAPTURE: "Every allocation. Read it with `memray stats FILE` or `memray tree FILE`.",
}


def sections(folder: Path, summary: Mapping[str, Any]) -> list[Section]:
    own = [one for one in summary["artifacts"] if one["plugin"] == "memray"]
    reports = [one for one in own if one["path"].endswith(ALLOCATIONS)]
    if newest := max(reports, key=lambda one: (one["stage"] == "train", -one["rank"], one["step"]), default=None):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # a copy may lack the file
            return [_lines(json.loads((folder / newest["path"]).read_bytes()), newest)]
    return [Section(_TITLE, page_only=True, files=_FILES)] if own else []


def _lines(report: Mapping[str, Any], artifact: Mapping[str, Any]) -> Section:
    kept = {line["location"]: line["bytes"] for line in report["leaked"]}
    rows = [
        (line["location"], format_bytes(line["bytes"]), format_bytes(kept.get(line["location"], 0)), line["source"])
        for line in report["peak"]
        if line["location"]
    ]
    note = "Host memory, from memray on rank {rank}, in the window that ended at {stage} step {step:,}."
    columns = ("line", "at the peak", "at the end", "source")
    return Section(_TITLE, rows[:_SHOWN], columns, note=note.format(**artifact), page_only=True, files=_FILES)
