"""The memory timeline, as data and as a page that needs no library to draw or to view."""

import csv
import fcntl
import itertools
import json
from pathlib import Path

from fkat_core import format_bytes
from fkat_torchprof import _files
from fkat_torchprof._trace import Trace

# In the order of torch's columns.
_COLOURS = {
    "parameter": "#0072b2",
    "optimizer_state": "#56b4e9",
    "input": "#222222",
    "temporary": "#cc79a7",
    "activation": "#d55e00",
    "gradient": "#009e73",
    "autograd_detail": "#e69f00",
    "unknown": "#999999",
}
_WIDTH, _HEIGHT = 1000, 400


def collect_categories(folder: Path) -> None:
    """Wait for the child that sorts memory by kind of tensor, and keep its result as CSV."""
    with (folder / _files.CATEGORIES_LOG).open("rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH)
        problem = " ".join(log.read().decode(errors="replace").split())[:200] or "its process was killed"
    if not (folder / _files.CATEGORIES).exists():
        raise SystemExit(f"torch could not sort memory by kind ({problem}), so the timeline shows only the total")
    times, sizes = json.loads((folder / _files.CATEGORIES).read_bytes())
    if times:
        start = min(times)
        _write(folder, list(_COLOURS), [[time - start, *row[1:]] for time, row in zip(times, sizes, strict=True)])


def draw_timeline(folder: Path) -> None:
    if not (folder / _files.TIMELINE_DATA).exists():
        _total_from_trace(folder)
    with (folder / _files.TIMELINE_DATA).open(newline="") as file:
        (_, *kinds), *text = csv.reader(file)
    rows = [[int(cell) for cell in row] for row in text]
    duration = max(row[0] for row in rows) or 1
    peak = max(rows, key=lambda row: sum(row[1:]))
    # One row for each pixel: its highest, so that no spike is lost.
    pixels = itertools.groupby(rows, key=lambda row: row[0] * _WIDTH // duration)
    columns = [(x, max(group := list(found), key=lambda row: sum(row[1:])), group[-1]) for x, found in pixels]
    scale = _HEIGHT / (sum(peak[1:]) or 1)
    areas, legend = [], []
    for index, kind in reversed(list(enumerate(kinds, start=1))):
        heights = ((x, *(_HEIGHT - sum(row[1 : index + 1]) * scale for row in pair)) for x, *pair in columns)
        path = "".join(f"H{x}V{highest:.1f}h1V{last:.1f}" for x, highest, last in heights)
        colour = _COLOURS.get(kind, _COLOURS["unknown"])
        areas.append(f'<path fill="{colour}" d="M0 {_HEIGHT}{path}V{_HEIGHT}Z"><title>{kind}</title></path>')
        legend.append(f'<tr><td style="color:{colour}">&#9632;<td>{kind}<td>{format_bytes(max(peak[index], 0))}')
    top = format_bytes(max(sum(peak[1:]), 0))
    (folder / _files.TIMELINE).write_text(
        f"""<!doctype html>
<meta charset="utf-8"><title>Memory timeline</title>
<style>body {{ font: 14px sans-serif; max-width: 72em; margin: 2em auto }} td {{ padding-right: 1em }}</style>
<h1>Memory timeline</h1>
<svg viewBox="-80 -20 {_WIDTH + 100} {_HEIGHT + 50}" role="img" aria-label="Tensor memory over time">
{"".join(areas)}<path d="M0 0V{_HEIGHT}H{_WIDTH}" fill="none" stroke="black"/>
<g text-anchor="end"><text x="-6" y="5">{top}</text><text x="-6" y="{_HEIGHT}">0</text>
<text x="{_WIDTH}" y="{_HEIGHT + 20}">{duration / 1000:,.1f} ms</text></g></svg>
<h2>At the peak: {top}, after {peak[0] / 1000:,.1f} ms</h2>
<table>{"".join(legend)}</table>
""",
        encoding="utf-8",
    )


def _total_from_trace(folder: Path) -> None:
    allocations = Trace(folder / _files.TRACE).allocations
    allocations = [allocation for allocation in allocations if not allocation.on_host] or allocations
    if not allocations:
        raise SystemExit("the window allocated no tensor, so there is no memory timeline")
    _write(folder, ["total"], [[(a.time - allocations[0].time) // 1000, a.total] for a in allocations])


def _write(folder: Path, kinds: list[str], rows: list[list[int]]) -> None:
    with (folder / _files.TIMELINE_DATA).open("w", newline="") as file:
        csv.writer(file).writerows([["microseconds", *kinds], *rows])
