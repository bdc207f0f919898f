"""The counter's part of the HTML report: the operators with the most FLOPs, and what its file is."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import Section

OPERATORS = "operators.json"

_TITLE, _SHOWN = "The operators with the most FLOPs", 5
_FILES = {OPERATORS: "FLOPs and calls by operator, and the operators that were not counted, as JSON."}


def sections(folder: Path, summary: Mapping[str, Any]) -> list[Section]:
    own = [one for one in summary["artifacts"] if one["plugin"] == "flops"]
    if newest := max(own, key=lambda one: (one["stage"] == "train", -one["rank"], one["step"]), default=None):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # a copy may lack the file
            return [_operators(json.loads((folder / newest["path"]).read_bytes()), newest)]
    return [Section(_TITLE, page_only=True, files=_FILES)] if own else []


def _operators(report: Mapping[str, Any], artifact: Mapping[str, Any]) -> Section:
    counted = [(name, one) for name, one in report["counted"].items() if one["flops"]]
    total = sum(one["flops"] for _, one in counted)
    rows = [(name, _flops(one["flops"]), f"{one['flops'] / total:.1%}", f"{one['calls']:,}") for name, one in counted]
    note = "Counted on rank {rank}, in the window that ended at {stage} step {step:,}.".format(**artifact)
    columns = ("operator", "work", "share", "calls")
    return Section(_TITLE, rows[:_SHOWN], columns, note=note, page_only=True, files=_FILES)


def _flops(count: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g} {prefix}FLOP"
        count /= 1000
    return f"{count:,.1f} PFLOP"
