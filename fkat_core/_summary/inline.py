"""Shows a run's summary and its loss below a notebook's cell."""

import html
import importlib
import math
import sys
from collections import defaultdict
from pathlib import Path

from fkat_core._store.reader import RunFolder
from fkat_core._summary.data import summarize
from fkat_core._summary.text import loss_names, summary_text
from fkat_core._system import cells
from fkat_core._text.messages import describe, printable, say

Curve = list[tuple[int, float]]

_WIDTH = 560
_HEIGHT = 220
_LEFT = 70
_MARGIN = 26
_MOST_POINTS = 1000
_COLOURS = ("#0b62a4", "#b34700", "#1a7f37", "#8250df", "#57606a")


def show_in_notebook(folder: Path, rank: int) -> None:
    """Show the run if this is rank 0 in a notebook's kernel. Elsewhere, as in a child of the kernel, do nothing."""
    if rank == 0 and cells.is_in_kernel() and not _is_multiprocessing_child():
        show(folder)


def _is_multiprocessing_child() -> bool:
    parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    return bool(parent_process and parent_process())


def show(folder: Path) -> None:
    try:
        display = importlib.import_module("IPython.display").display
        run = RunFolder(folder)
        summary = summarize(run)
        display({"text/plain": summary_text(summary)}, raw=True)
        curves = _curves(run, loss_names(summary["metrics"]))
        if curves and cells.is_in_kernel():
            caption = printable(f"{', '.join(curves)} by step")
            display({"image/svg+xml": _chart(curves), "text/plain": caption}, raw=True)
    except Exception as error:  # the cell has done its work, and must not fail for this
        say(f"cannot show the run: {describe(error)}")


def _curves(run: RunFolder, names: list[str]) -> dict[str, Curve]:
    """The finite values of these metrics on the lowest rank. Empty unless some curve has two points to draw."""
    curves: dict[str, Curve] = defaultdict(list)
    for metrics in run.ranks[min(run.ranks)].metrics():
        for name in names:
            if math.isfinite(metrics.values.get(name, math.nan)):
                curves[name].append((metrics.step, metrics.values[name]))
    return curves if any(len(curve) > 1 for curve in curves.values()) else {}


def _chart(curves: dict[str, Curve]) -> str:
    steps = [step for curve in curves.values() for step, _ in curve]
    values = [value for curve in curves.values() for _, value in curve]
    first = min(steps)
    last = max(steps)
    low = min(values)
    high = max(values)
    right = _WIDTH - _MARGIN
    bottom = _HEIGHT - _MARGIN
    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<path d="M{_LEFT} {_MARGIN}V{bottom}H{right}" fill="none" stroke="#999"/>',
        f'<text x="{_LEFT - 6}" y="{_MARGIN + 4}" text-anchor="end">{high:.4g}</text>',
        f'<text x="{_LEFT - 6}" y="{bottom}" text-anchor="end">{low:.4g}</text>',
        f'<text x="{_LEFT}" y="{bottom + 16}">step {first:,}</text>',
        f'<text x="{right}" y="{bottom + 16}" text-anchor="end">{last:,}</text>',
    ]
    legend = []
    for (name, curve), colour in zip(curves.items(), _COLOURS, strict=False):
        points = []
        for step, value in _thinned(curve):
            x = _scaled(step, first, last, _LEFT, right)
            y = _scaled(value, low, high, bottom, _MARGIN)
            points.append(f"{x:.1f} {y:.1f}")
        line = f"M{'L'.join(points)}h0"  # the h0 makes a dot of a single point
        stroke = f'stroke="{colour}" stroke-width="2" stroke-linecap="round"'
        parts.append(f'<path d="{line}" fill="none" {stroke}/>')
        legend.append(f'<tspan dx="12" fill="{colour}">{html.escape(printable(name))}</tspan>')
    parts.append(f'<text x="{_LEFT}" y="16">{"".join(legend)}</text>')
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    font = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _thinned(curve: Curve) -> Curve:
    """At most _MOST_POINTS of the curve's points: the highest of each stretch, so that spikes stay visible."""
    length = math.ceil(len(curve) / _MOST_POINTS)
    stretches = (curve[start : start + length] for start in range(0, len(curve), length))
    return [max(stretch, key=lambda point: point[1]) for stretch in stretches]


def _scaled(value: float, low: float, high: float, start: float, end: float) -> float:
    share = (value - low) / (high - low) if high > low else 0.5
    return start + (end - start) * share
