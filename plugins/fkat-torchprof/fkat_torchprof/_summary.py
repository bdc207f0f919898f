"""The profiler's part of the HTML report: the costliest operators, and what its files are."""

import contextlib
import csv
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import Section, format_seconds
from fkat_torchprof import _files

_TITLE, _SHOWN = "The operators that took longest", 10
_TRACE = "A timeline of operators and kernels. Open it in Perfetto (ui.perfetto.dev)."
_FILES = {
    _files.TRACE: _TRACE,
    f"{_files.TRACE}.gz": _TRACE,
    _files.TABLE: "The table of operators, as text.",
    _files.TABLE_DATA: "All its rows, for a spreadsheet. Times are microseconds.",
    _files.STACKS: "CPU time by nested operator. speedscope or flamegraph.pl draws it as a flame graph.",
    _files.DEVICE_STACKS: "Kernel time by nested operator. speedscope or flamegraph.pl draws it as a flame graph.",
    _files.TIMELINE: "Parameters, activations and gradients over time. It opens in the browser.",
    _files.TIMELINE_DATA: "The memory timeline's figures, for a spreadsheet.",
    _files.EXECUTION_TRACE: "The graph of operators, as JSON, for Chakra.",
    f"{_files.EXECUTION_TRACE}.gz": "The graph of operators, as gzipped JSON, for Chakra.",
}


def sections(folder: Path, summary: Mapping[str, Any]) -> list[Section]:
    own = [one for one in summary["artifacts"] if one["plugin"] == "torchprof"]
    tables = [one for one in own if one["path"].endswith(_files.TABLE_DATA)]
    if newest := max(tables, key=lambda one: (one["stage"] == "train", -one["rank"], one["step"]), default=None):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, csv.Error):  # a copy may lack the file
            return [_operators(folder / newest["path"], newest)]
    return [Section(_TITLE, page_only=True, files=_FILES)] if own else []


def _operators(path: Path, artifact: Mapping[str, Any]) -> Section:
    with path.open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    # A kernel's time is in its operator's row too. Only operators have CPU time.
    operators = [row for row in table if float(row["cpu_time_total"])]
    on_device = any(float(row["self_device_time_total"]) for row in operators)
    microseconds, calls = Counter[str](), Counter[str]()
    for row in operators:  # a name has a row for each shape and stack
        microseconds[row["name"]] += round(float(row[f"self_{'device' if on_device else 'cpu'}_time_total"]))
        calls[row["name"]] += int(row["count"])
    rows = [
        (
            name,
            format_seconds(time / 1e6),
            f"{time / microseconds.total():.1%}",
            f"{calls[name]:,}" if calls[name] else "",
        )
        for name, time in microseconds.most_common(_SHOWN)
        if time
    ]
    note = "From torch.profiler on rank {rank}, in the window that ended at {stage} step {step:,}.".format(**artifact)
    whole = "that its kernels took" if on_device else "of the recorded steps, without fkat's own work"
    note += f" Shares are of the {format_seconds(microseconds.total() / 1e6)} {whole}."
    columns = ("operator", f"own {'device' if on_device else 'CPU'} time", "share", "calls")
    return Section(_TITLE, rows, columns, note=note, page_only=True, files=_FILES)
