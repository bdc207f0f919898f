"""The other forms of memory.json. For a window, they are made in another process."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core import format_bytes

REPORT = "memory.json"
_BYTES_IN = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_COLUMNS = {"saved_bytes": "saved", "own_saved_bytes": "own saved", "rss_diff": "RSS added"}


class _FsdpLine(NamedTuple):
    """The bytes of each kind that a module had on one device at one moment."""

    module: str
    moment: str
    device: str
    sizes: dict[str, int]


def convert(folder: Path, formats: list[str], units: str, fsdp_table: bool) -> None:
    report = json.loads((folder / REPORT).read_text())
    if "yaml" in formats:
        import yaml

        dumper = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper  # five times as fast
        content = yaml.dump(report, Dumper=dumper, sort_keys=False, encoding="utf-8")
        (folder / "memory.yaml").write_bytes(content)
    if "pickle" in formats:
        (folder / "memory.pickle").write_bytes(pickle.dumps(report))
    if report["modules"]:
        text = "\n".join(_module_tables(report, units))
        (folder / "modules.txt").write_text(text, encoding="utf-8")
    if report["fsdp"] and fsdp_table:
        text = "\n".join(_fsdp_tables(report, units))
        (folder / "fsdp.txt").write_text(text, encoding="utf-8")
    if "json" not in formats:
        (folder / REPORT).unlink()


def _module_tables(report: dict[str, Any], units: str) -> Iterator[str]:
    for key, modules in report["modules"].items():
        first_row = next(iter(modules.values()))
        shown = [name for name in _COLUMNS if name in first_row]
        headings = [_COLUMNS[name] for name in shown]
        rows = [["module", "type", "calls", *headings]]
        for path, row in modules.items():
            sizes = [_size(row[name], units) for name in shown]
            rows.append([path, row["type"], str(row["calls"]), *sizes])
        yield _table(key, rows, text_columns=2)


def _fsdp_tables(report: dict[str, Any], units: str) -> Iterator[str]:
    for key, tracked in report["fsdp"].items():
        lines = list(_fsdp_lines(tracked))
        all_kinds = lines[0].sizes if lines else {}
        kinds = [kind for kind in all_kinds if _is_used(kind, lines)]
        rows = [["module", "moment", "device", *kinds]]
        for line in lines:
            sizes = [_size(line.sizes.get(kind, 0), units) for kind in kinds]
            rows.append([line.module, line.moment, line.device, *sizes])
        yield _table(key, rows, text_columns=3)


def _fsdp_lines(tracked: dict[str, Any]) -> Iterator[_FsdpLine]:
    yield from _line_for_each_device("(all)", "Peak", [tracked["peak"]])
    for module, moments in tracked["modules"].items():
        for moment, snapshots in moments.items():
            yield from _line_for_each_device(module, moment, snapshots)


def _line_for_each_device(module: str, moment: str, snapshots: list[Any]) -> Iterator[_FsdpLine]:
    for snapshot in snapshots:
        for device, sizes in snapshot.items():
            yield _FsdpLine(module, moment, device, sizes)


def _is_used(kind: str, lines: list[_FsdpLine]) -> bool:
    return any(line.sizes.get(kind) for line in lines)


def _size(size: int, units: str) -> str:
    if units == "auto":
        sign = "-" if size < 0 else ""
        return sign + format_bytes(abs(size))
    decimals = 0 if units == "B" else 2
    return f"{size / _BYTES_IN[units]:,.{decimals}f} {units}"


def _table(title: str, rows: list[list[str]], text_columns: int) -> str:
    """Lay out a table. The first `text_columns` columns are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [title]
    for row in rows:
        texts = map(str.ljust, row[:text_columns], widths[:text_columns])
        figures = map(str.rjust, row[text_columns:], widths[text_columns:])
        lines.append("  ".join([*texts, *figures]))
    return "\n".join(lines) + "\n"
