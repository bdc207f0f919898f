"""The first rank's metrics as curves, thinned so that spikes and values that are not finite survive."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fkat_core import RunFolder, format_bytes, format_seconds
from fkat_report._series import lead_processes

_MAX_LOSSES = 6
_LOSS_POINTS = 4000
_MAX_OTHERS = 36
_OTHER_POINTS = 400
_MAX_NAMES = 1000
# As in `train/learning_rate`, or Lightning's `lr-AdamW/pg1`, beside which it logs the momentum and the weight decay.
_RATE = re.compile(r"(.*[/_.])?(lr|learning[_ ]rate)([-/_](?!.*(momentum|decay)).*)?", re.IGNORECASE)
_MAX_ATTEMPTS = 50

Point = tuple[int, float]


def curves(run: RunFolder) -> dict[str, Any]:
    """The `losses`, the learning `rate`, and the `others` that have a history, the job's own first."""
    series = _read(run)
    losses = [name for name in series if _is_loss(name)]
    losses.sort(key=lambda name: (name != "loss", "val" not in name, name))
    del losses[_MAX_LOSSES:]
    rates = [name for name in series if _RATE.fullmatch(name) and not _is_loss(name)]
    rate = min(rates, key=lambda name: (not _varies(series[name]), len(name), name), default=None)
    in_the_loss_chart = {*losses, rate} if losses else set()
    others = [name for name in series if name not in in_the_loss_chart and _varies(series[name])]
    others.sort(key=lambda name: (not _is_the_jobs(name), name))
    del others[_MAX_OTHERS:]
    return {
        "losses": [_curve(name, series[name], _LOSS_POINTS) for name in losses],
        "rate": _curve(rate, series[rate], _OTHER_POINTS) if rate else None,
        "others": [_curve(name, series[name], _OTHER_POINTS) for name in others],
    }


def format_rate(curve: Mapping[str, Any]) -> str:
    """The learning rate in words: its one value or, under a schedule, from its peak to its last value.

    If it ends at its peak, as during warm-up, the range begins at its lowest value.
    """
    values = [float(value) for line in curve["lines"] for _, value in line]
    if len(set(values)) == 1:
        return f"{values[0]:.3g}"
    last = values[-1]
    start = min(values) if last == max(values) else max(values)
    return f"{start:.3g} to {last:.3g}"


def format_metric(value: float | str, name: str) -> str:
    number = float(value)
    unit = _unit(name)
    if not math.isfinite(number):
        return _text(number)
    if unit == "B":
        return format_bytes(number)
    if unit == "s":
        return format_seconds(number)
    if 1000 <= abs(number) < 1e15:
        return f"{number:,.0f}{unit}"
    return f"{number:.4g}{unit}"


def _unit(name: str) -> str:
    if "_per_" in name:
        return ""
    endings = {"_bytes": "B", "_s": "s", "_seconds": "s", "_percent": "%"}
    return next((unit for ending, unit in endings.items() if name.endswith(ending)), "")


def _is_loss(name: str) -> bool:
    return "loss" in name.lower() and "scale" not in name.lower()


def _is_the_jobs(name: str) -> bool:
    """Whether the job logged this metric, and not a plugin. Plugins' names have a prefix, never that of a stage."""
    return "/" not in name or name.lower().startswith(("train", "val", "eval", "test"))


def _varies(lines: list[list[Point]]) -> bool:
    values = [repr(value) for line in lines for _, value in line]
    return len(values) > 2 and len(set(values)) > 1


def _read(run: RunFolder) -> dict[str, list[list[Point]]]:
    """The first rank's metrics by name. A new line begins whenever the steps go back, as after a requeue."""
    series: dict[str, list[list[Point]]] = {}
    for process in lead_processes(run):
        for metrics in process.metrics():
            for name, value in metrics.values.items():
                has_room = name in series or len(series) < _MAX_NAMES
                if has_room and not name.startswith("time/"):
                    _add_point(series.setdefault(name, [[]]), name, metrics.step, value)
    return series


def _add_point(lines: list[list[Point]], name: str, step: int, value: float) -> None:
    if lines[-1] and len(lines) < _MAX_ATTEMPTS:
        last_step, _ = lines[-1][-1]
        if step < last_step:
            lines.append([])
    lines[-1].append((step, value))
    most = _LOSS_POINTS if _is_loss(name) else _OTHER_POINTS
    if len(lines[-1]) >= 20 * most:
        lines[-1] = _thinned(lines[-1], 5 * most)


def _curve(name: str, lines: list[list[Point]], most: int) -> dict[str, Any]:
    total = sum(map(len, lines))
    shown = []
    for line in lines:
        share = max(most * len(line) // total, 8)
        shown.append([(step, _for_json(value)) for step, value in _thinned(line, share)])
    return {
        "name": name,
        "unit": _unit(name),
        "is_the_jobs": _is_the_jobs(name),
        "is_thinned": total > most,
        "lines": shown,
    }


def _for_json(value: float) -> float | str:
    return float(f"{value:.5g}") if math.isfinite(value) else _text(value)


def _text(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def _thinned(points: list[Point], most: int) -> list[Point]:
    """About `most` of the points: each stretch's lowest and highest, and its first and last that are not finite."""
    if len(points) <= most:
        return points
    first = min(step for step, _ in points)
    width = (max(step for step, _ in points) - first) // (most // 2) + 1
    stretches: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for index, (step, value) in enumerate(points):
        stretches[(step - first) // width, math.isfinite(value)].append(index)
    kept = {0, len(points) - 1}
    for (_, is_finite), indices in stretches.items():
        if is_finite:
            kept.add(min(indices, key=lambda index: points[index][1]))
            kept.add(max(indices, key=lambda index: points[index][1]))
        else:
            kept.update((indices[0], indices[-1]))
    return [points[index] for index in sorted(kept)]
