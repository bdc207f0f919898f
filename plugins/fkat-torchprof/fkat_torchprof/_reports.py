"""Makes the reports on a trace. Each function runs in a process of its own, which does not import torch."""

import gc
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fkat_torchprof import _files, _folded, _table, _table_text
from fkat_torchprof._phases import Mark
from fkat_torchprof._trace import Trace

_NO_KERNELS = "No kernel was recorded. If some ran, KINETO_LOG_LEVEL=2 shows what CUPTI objects to.\n"
_MARK = '\n  {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#'
_HEAD_SIZE = 64_000_000  # process groups are listed before the events, and may have thousands of ranks


def summarize_trace(
    folder: Path,
    sort_by: str,
    row_limit: int,
    by_shape: bool,
    stack_depth: int,
    expects_kernels: bool,
    note: str = "",
    marks: Sequence[Mark] = (),
    was_paused: bool = False,
) -> None:
    """Write the table of operators and the folded stacks."""
    gc.disable()
    flops_path = folder / _files.FLOPS
    flops = json.loads(flops_path.read_bytes()) if flops_path.exists() else None
    trace = Trace(folder / _files.TRACE, flops, marks, was_paused)

    sort_by = _metric_to_sort_by(sort_by, has_kernels=bool(trace.kernels))
    table = _table.rows(trace, sort_by, by_shape, stack_depth)
    text = _table_text.as_text(table, trace.phases, sort_by, row_limit) + note
    if expects_kernels and not trace.kernels:
        text += _NO_KERNELS
    (folder / _files.TABLE).write_text(text, encoding="utf-8")
    _table.write_csv(folder / _files.TABLE_DATA, table)

    cpu_stacks, device_stacks = _folded.fold(trace)
    (folder / _files.STACKS).write_text(cpu_stacks, encoding="utf-8")
    if device_stacks:
        (folder / _files.DEVICE_STACKS).write_text(device_stacks, encoding="utf-8")


def mark_steps(
    folder: Path,
    began: float,
    ends: list[tuple[int, float]],
    pid: int,
    tid: int,
) -> None:
    """Add the `ProfilerStep#N` spans by which trace tools tell steps apart.

    They come from the run's own record of steps, which spares the training thread a hook on every step.
    """
    path = folder / _files.TRACE
    scratch = folder / ".marked"
    with path.open("rb") as source, scratch.open("wb") as target:
        head = source.read(_HEAD_SIZE)
        opening = re.search(rb'"traceEvents":\s*\[(?!\s*\])', head)
        if not opening:
            return
        first_event = opening.end()
        if head.startswith(_MARK.encode(), first_event):  # marked by an attempt that exit cut short
            return
        base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', head)
        offset = int(base[1]) / 1e9 if base else 0

        target.write(head[:first_event])
        for number, end in ends:
            event = {
                "ph": "X",
                "cat": "user_annotation",
                "name": f"ProfilerStep#{number}",
                "pid": pid,
                "tid": tid,
                "ts": round((began - offset) * 1e6, 3),
                "dur": round((end - began) * 1e6 - 0.5, 3),
                "args": {},
            }
            target.write(f"\n  {json.dumps(event)},".encode())
            began = end
        target.write(head[first_event:])
        shutil.copyfileobj(source, target)
    scratch.replace(path)


def _metric_to_sort_by(wanted: str, has_kernels: bool) -> str:
    if wanted == "auto":
        return "self_device_time_total" if has_kernels else "self_cpu_time_total"
    if "device_time" in wanted and not has_kernels:
        return wanted.replace("device", "cpu")
    return wanted
