"""What is made of a trace. Each function runs in a process of its own, which does not import torch."""

import gc
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fkat_torchprof import _files, _folded, _table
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
    """The operator table and the folded stacks."""
    gc.disable()
    flops = folder / _files.FLOPS
    trace = Trace(folder / _files.TRACE, json.loads(flops.read_bytes()) if flops.exists() else None, marks, was_paused)
    if sort_by == "auto" or (not trace.kernels and "device_time" in sort_by):
        metric = "self_cpu_time_total" if sort_by == "auto" else sort_by
        sort_by = metric.replace("cpu", "device") if trace.kernels else metric.replace("device", "cpu")
    table = _table.rows(trace, sort_by, by_shape, stack_depth)
    note += _NO_KERNELS if expects_kernels and not trace.kernels else ""
    (folder / _files.TABLE).write_text(_table.as_text(table, trace.phases, sort_by, row_limit) + note, encoding="utf-8")
    _table.write_csv(folder / _files.TABLE_DATA, table)
    cpu_stacks, device_stacks = _folded.fold(trace)
    (folder / _files.STACKS).write_text(cpu_stacks, encoding="utf-8")
    if device_stacks:
        (folder / _files.DEVICE_STACKS).write_text(device_stacks, encoding="utf-8")


def mark_steps(folder: Path, began: float, ends: list[tuple[int, float]], pid: int, tid: int) -> None:
    """Add the `ProfilerStep#N` spans by which trace tools tell steps apart.

    They come from the run's own record of steps, which spares the training thread a hook on every step.
    """
    path, scratch = folder / _files.TRACE, folder / ".marked"
    with path.open("rb") as source, scratch.open("wb") as target:
        head = source.read(_HEAD_SIZE)
        opening = re.search(rb'"traceEvents":\s*\[(?!\s*\])', head)
        base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', head)
        if not opening or head.startswith(_MARK.encode(), opening.end()):  # by an attempt that exit cut short
            return
        offset = int(base[1]) / 1e9 if base else 0
        target.write(head[: opening.end()])
        for number, end in ends:
            span = {"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{number}", "pid": pid}
            times = {"ts": round((began - offset) * 1e6, 3), "dur": round((end - began) * 1e6 - 0.5, 3)}
            target.write(f"\n  {json.dumps({**span, 'tid': tid, **times, 'args': {}})},".encode())
            began = end
        target.write(head[opening.end() :])
        shutil.copyfileobj(source, target)
    scratch.replace(path)
