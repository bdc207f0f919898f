"""The profiler's part of the HTML report: the modules that save most for backward, and what its files are."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fkat_core import Section, format_bytes
from fkat_memprofiler._reports import REPORT

_TITLE, _SHOWN = "The modules that save most for backward", 10
_FILES = {
    "modules.txt": "What each module saves for backward, as text.",
    "fsdp.txt": "FSDP2's memory by module and moment, as text.",
    REPORT: "Snapshots of memory and each module's figures, in bytes, as JSON.",
    "memory.yaml": "Snapshots of memory and each module's figures, as YAML.",
    "memory.pickle": "Snapshots of memory and each module's figures, for `pickle.load`.",
    "allocator.pickle": "The CUDA allocator's history. Open it in PyTorch's viewer (pytorch.org/memory_viz).",
}


def sections(folder: Path, summary: Mapping[str, Any]) -> list[Section]:
    own = [one for one in summary["artifacts"] if one["plugin"] == "memprofiler"]
    reports = [one for one in own if one["path"].endswith(REPORT) and "/between-steps/" not in one["path"]]
    if newest := max(reports, key=lambda one: (one["stage"] == "train", -one["rank"], one["step"]), default=None):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # a copy may lack the file
            return [_modules(json.loads((folder / newest["path"]).read_bytes()), newest)]
    return [Section(_TITLE, page_only=True, files=_FILES)] if own else []


def _modules(report: Mapping[str, Any], artifact: Mapping[str, Any]) -> Section:
    modules: dict[str, Any] = next(iter(report["modules"].values()), {})
    sizes = {path: size for path, module in modules.items() if (size := module.get("own_saved_bytes"))}
    total = sum(sizes.values())
    rows = [
        (path, modules[path]["type"], format_bytes(sizes[path]), f"{sizes[path] / total:.1%}")
        for path in sorted(sizes, key=lambda path: -sizes[path])[:_SHOWN]
    ]
    where = "on rank {rank}, at {stage} step {step:,}".format(**artifact)
    note = f"One batch saved {format_bytes(total)} {where}. A module's figure is without its children's."
    return Section(_TITLE, rows, ("module", "type", "saved", "share"), note=note, page_only=True, files=_FILES)
