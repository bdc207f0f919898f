"""What changed between two runs, and whether it is more than noise."""

import math
import operator
import statistics
from array import array
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fkat_core import PHASES, RunFolder, RunFolderError, format_bytes, format_seconds, printable, summarize
from fkat_report._series import lead_processes

_JOBS_PHASES = [phase for phase in PHASES if phase != "fkat"]
_ON_DEVICE = [f"device {phase}" for phase in (*_JOBS_PHASES, "idle")]
_PARTS_OF_A_STEP = (*PHASES, *_ON_DEVICE)
_BLOCKS = 15
_FEWEST_STEPS = 5
_NOISE_FLOOR = 0.02  # two runs of one job differ by more than the spread within either suggests


class Estimate(NamedTuple):
    value: float
    error: float = 0.0


def compare(a: Path, b: Path, threshold: float | None) -> dict[str, Any]:
    (before, about_a), (after, about_b) = _measure(a), _measure(b)
    changes = {}
    for name in [name for name in before if name in after]:
        old, new = before[name], after[name]
        whole = before["step"].value if name in _PARTS_OF_A_STEP else old.value
        noise = max(3 * math.hypot(old.error, new.error), _NOISE_FLOOR * whole)
        changes[name] = {
            "a": old.value,
            "b": new.value,
            "change": new.value / old.value - 1 if old.value else None,
            "noise": noise,
            "significant": abs(new.value - old.value) > noise,
        }
    regressions = [
        name
        for name, row in changes.items()
        if name not in _PARTS_OF_A_STEP and row["significant"]
        if threshold is not None and (row["change"] or 0) > threshold
    ]
    return {"a": about_a, "b": about_b, "threshold": threshold, "changes": changes, "regressions": regressions}


def _measure(folder: Path) -> tuple[dict[str, Estimate], dict[str, Any]]:
    run = RunFolder(folder)
    summary = summarize(run)
    stage = max(
        summary["batches"], key=lambda stage: (stage == "train" and summary["steps"] > 0, summary["batches"][stage])
    )
    columns: dict[str, array[float]] = {name: array("f") for name in ("step", *_JOBS_PHASES)}
    peak = max((float(rank["peak_rss"]) for rank in summary["ranks"]), default=0.0)
    for process in lead_processes(run):
        warming_up = 1
        for table in process.steps(stage):
            usable = [not profiled for profiled in table.column("profiled")]
            usable[:warming_up], warming_up = [False] * warming_up, 0
            own = map(operator.sub, table.column("seconds"), table.column("fkat"))
            columns["step"].extend(compress(own, usable))
            for phase in _JOBS_PHASES:
                columns[phase].extend(compress(table.column(phase), usable))
            peak = max([peak, *compress(table.column("rss"), usable)])
    if len(columns["step"]) < _FEWEST_STEPS:
        raise RunFolderError(
            f"{folder} has {len(columns['step'])} steps after warm-up and outside profile windows, "
            f"and a comparison needs {_FEWEST_STEPS}."
        )
    estimates = {name: _typical(column) for name, column in columns.items()}
    for move in summary["time_moved"] if stage == "train" else ():
        if (source := move["from"]) in _JOBS_PHASES and (target := move["to"]) in _JOBS_PHASES:
            moved = _typical(columns[source]).value * move["share"]
            estimates[source] = estimates[source]._replace(value=estimates[source].value - moved)
            error = math.hypot(estimates[target].error, estimates[source].error)
            estimates[target] = Estimate(estimates[target].value + moved, error)
    if device := summary.get("device") if stage == "train" else None:
        estimates |= _on_device(device)
    estimates["host memory"] = Estimate(peak)
    if isinstance(gpu := summary["metrics"].get("hardware/gpu_peak_bytes"), float):
        estimates["GPU memory"] = Estimate(gpu)
    about = {name: summary[name] for name in ("id", "status", "steps", "world_size")}
    return estimates, about | {"device_busy_share": device["busy_share"] if device else None}


def _on_device(device: dict[str, Any]) -> dict[str, Estimate]:
    """The host's steps may be far shorter than the device's, for as long as it can run ahead."""
    parts = {phase: device["phases"].get(phase, 0.0) for phase in _JOBS_PHASES} | {"idle": sum(device["idle"].values())}
    step = Estimate(sum(parts.values()), device["step_error"])
    return {"step": step} | {f"device {name}": step._replace(value=seconds) for name, seconds in parts.items()}


def _typical(values: "array[float]") -> Estimate:
    """Neighbouring steps are alike, so the spread is taken between blocks. The median shrugs off a pause."""
    count = min(_BLOCKS, len(values))
    blocks = [values[len(values) * i // count : len(values) * (i + 1) // count] for i in range(count)]
    means = [sum(block) / len(block) for block in blocks]
    middle = statistics.median(means)
    deviation = 1.4826 * statistics.median(abs(mean - middle) for mean in means)
    return Estimate(middle, 1.2533 * deviation / math.sqrt(count))


def show(result: dict[str, Any]) -> None:
    console, changes = Console(highlight=False), result["changes"]
    console.print(Text(_verdict(changes), style="bold"), end="\n\n")
    for side in "ab":
        run = result[side]
        ranks = f" on {run['world_size']} ranks" if run["world_size"] > 1 else ""
        busy = "" if run["device_busy_share"] is None else f", device {run['device_busy_share']:.0%} busy"
        line = f"  {side.upper()}  {run['id']}: {run['status']}, {run['steps']:,} steps{ranks}{busy}"
        console.print(Text(printable(line)))
    host = "host " if any(result[side]["device_busy_share"] is not None for side in "ab") else ""
    table = Table("", "A", "B", "change", "", box=box.SIMPLE_HEAD)
    for column in table.columns[1:4]:
        column.justify = "right"
    for name, row in changes.items():
        if row["a"] or row["b"]:
            unit = format_bytes if "memory" in name else format_seconds
            table.add_row(
                f"  {host}{name}" if name in PHASES else f"  {name}" if name in _ON_DEVICE else name,
                unit(row["a"]),
                unit(row["b"]),
                "new" if row["change"] is None else f"{row['change']:+.1%}",
                "" if row["significant"] else "within noise",
                style=("red" if row["b"] > row["a"] else "green") if row["significant"] else "dim",
            )
    console.print(table)
    if result["threshold"] is not None:
        worse = " and ".join(name.replace("step", "step time") for name in result["regressions"])
        console.print(
            f"{f'FAIL: {worse} grew' if worse else 'PASS: nothing grew'} by more than {result['threshold']:.1%}."
        )


def _verdict(changes: dict[str, Any]) -> str:
    step = changes["step"]
    sentence = "Step time is the same, within noise."
    if step["significant"] and step["change"] is not None:
        sign = math.copysign(1, step["change"])
        parts = _ON_DEVICE if "device idle" in changes else _JOBS_PHASES
        phase = max(parts, key=lambda part: sign * (changes[part]["b"] - changes[part]["a"])).replace(
            "idle", "idleness"
        )
        sentence = f"B's steps take {abs(step['change']):.0%} {'more' if sign > 0 else 'less'} time, mostly in {phase}."
    for name, row in changes.items():
        if "memory" in name and row["significant"]:
            sentence += (
                f" Peak {name} {'rose' if row['b'] > row['a'] else 'fell'} by {format_bytes(abs(row['b'] - row['a']))}."
            )
    return sentence
