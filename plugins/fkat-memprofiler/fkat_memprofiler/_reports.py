"""The other forms of memory.json. For a window, they are made in another process."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fkat_core import format_bytes

REPORT = "memory.json"
_BYTES_IN = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_COLUMNS = {"saved_bytes": "saved", "own_saved_bytes": "own saved", "rss_diff": "RSS added"}


def convert(folder: Path, formats: list[str], units: str, fsdp_table: bool) -> None:
    report = json.loads((folder / REPORT).read_text())
    if "yaml" in formats:
        import yaml

        (folder / "memory.yaml").write_bytes(yaml.safe_dump(report, sort_keys=False, encoding="utf-8"))
    if "pickle" in formats:
        (folder / "memory.pickle").write_bytes(pickle.dumps(report))
    if report["modules"]:
        (folder / "modules.txt").write_text("\n".join(_module_tables(report, units)), encoding="utf-8")
    if report["fsdp"] and fsdp_table:
        (folder / "fsdp.txt").write_text("\n".join(_fsdp_tables(report, units)), encoding="utf-8")
    if "json" not in formats:
        (folder / REPORT).unlink()


def _module_tables(report: dict[str, Any], units: str) -> Iterator[str]:
    for key, modules in report["modules"].items():
        shown = [name for name in _COLUMNS if name in next(iter(modules.values()))]
        rows = [["module", "type", "calls", *(_COLUMNS[name] for name in shown)]]
        for path, row in modules.items():
            rows.append([path, row["type"], str(row["calls"]), *(_size(row[name], units) for name in shown)])
        yield _table(key, rows, text_columns=2)


def _fsdp_tables(report: dict[str, Any], units: str) -> Iterator[str]:
    for key, tracked in report["fsdp"].items():
        moments = [("(all)", "Peak", tracked["peak"])]
        for path, states in tracked["modules"].items():
            moments += [(path, state, snapshot) for state, calls in states.items() for snapshot in calls]
        lines = [
            (path, state, device, sizes) for path, state, snapshot in moments for device, sizes in snapshot.items()
        ]
        kinds = [kind for kind in (lines[0][3] if lines else ()) if any(sizes.get(kind) for *_, sizes in lines)]
        rows = [[*labels, *(_size(sizes.get(kind, 0), units) for kind in kinds)] for *labels, sizes in lines]
        yield _table(key, [["module", "moment", "device", *kinds], *rows], text_columns=3)


def _size(size: int, units: str) -> str:
    if units == "auto":
        return "-" * (size < 0) + format_bytes(abs(size))
    return f"{size / _BYTES_IN[units]:,.{0 if units == 'B' else 2}f} {units}"


def _table(title: str, rows: list[list[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'<' if index < text_columns else '>'}{width}}}" for index, width in enumerate(widths))
    return "\n".join([title, *(layout.format(*row) for row in rows), ""])
