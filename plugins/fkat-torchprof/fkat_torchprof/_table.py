"""Totals by operator, under the names that torch's `key_averages` gives them."""

import csv
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import attrs

from fkat_core import format_bytes, printable
from fkat_torchprof._phases import Phases
from fkat_torchprof._trace import Span, Trace

_NAME_WIDTH = 60


class Key(NamedTuple):
    name: str
    input_shapes: str = ""
    stack: tuple[str, ...] = ()
    is_kernel: bool = False


@attrs.define
class Totals:
    """Times are nanoseconds."""

    count: int = 0
    self_cpu_time_total: int = 0
    cpu_time_total: int = 0
    self_device_time_total: int = 0
    device_time_total: int = 0
    self_cpu_memory_usage: int = 0
    cpu_memory_usage: int = 0
    self_device_memory_usage: int = 0
    device_memory_usage: int = 0
    flops: int = 0


Row = tuple[Key, Totals]


def rows(trace: Trace, sort_by: str, by_shape: bool, stack_depth: int) -> list[Row]:
    table: dict[Key, Totals] = defaultdict(Totals)
    stacks = _stacks(trace, stack_depth) if stack_depth else {}
    device_time: dict[Span, int] = {}
    for span in reversed(trace.operators):
        totals = table[Key(span.name, span.shapes if by_shape else "", stacks.get(span, ()))]
        own_kernels = 0 if span.is_async else sum(kernel.duration for kernel in span.kernels)
        device_time[span] = own_kernels + sum(device_time[child] for child in span.children)
        totals.count += not span.is_continuation
        totals.flops += span.flops
        totals.cpu_time_total += span.duration
        totals.self_cpu_time_total += span.self_time
        totals.device_time_total += device_time[span]
        totals.self_device_time_total += own_kernels
        if trace.allocations:
            _add_memory(totals, trace, span)
    for kernel in trace.kernels:
        totals = table[Key(kernel.name, is_kernel=True)]
        totals.count += 1
        totals.device_time_total += kernel.duration
        totals.self_device_time_total += kernel.duration
    for name, time in trace.time_outside_operators().items():
        table[Key(name)] = Totals(self_cpu_time_total=time, cpu_time_total=time)
    if outside := _memory_outside_operators(trace):
        table[Key("[memory]")] = outside
    return sorted(table.items(), key=lambda row: (-getattr(row[1], sort_by), row[0]))


def write_csv(path: Path, table: list[Row]) -> None:
    """Times are microseconds, as in torch."""
    names = list(attrs.fields_dict(Totals))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["name", *names, "input_shapes", "stack"])
        for key, totals in table:
            values = [getattr(totals, name) / 1000 if "time" in name else getattr(totals, name) for name in names]
            writer.writerow([key.name, *values, key.input_shapes, ";".join(key.stack)])


def as_text(table: list[Row], phases: Phases, sort_by: str, row_limit: int) -> str:
    cpu_time = sum(totals.self_cpu_time_total for _, totals in table)
    device_time = sum(totals.device_time_total for key, totals in table if key.is_kernel)
    columns: dict[str, Callable[[Totals], str]] = {
        "Self CPU %": lambda totals: f"{totals.self_cpu_time_total / (cpu_time or 1):.2%}",
        "Self CPU": lambda totals: _time(totals.self_cpu_time_total),
        "CPU total": lambda totals: _time(totals.cpu_time_total),
        "CPU avg": lambda totals: _average(totals.cpu_time_total, totals.count),
    }
    if device_time:
        columns |= {
            "Self device %": lambda totals: f"{totals.self_device_time_total / device_time:.2%}",
            "Self device": lambda totals: _time(totals.self_device_time_total),
            "Device total": lambda totals: _time(totals.device_time_total),
            "Device avg": lambda totals: _average(totals.device_time_total, totals.count),
        }
    if any(totals.cpu_memory_usage for _, totals in table):
        columns["Self CPU mem"] = lambda totals: _size(totals.self_cpu_memory_usage)
        columns["CPU mem"] = lambda totals: _size(totals.cpu_memory_usage)
    if any(totals.device_memory_usage for _, totals in table):
        columns["Self device mem"] = lambda totals: _size(totals.self_device_memory_usage)
        columns["Device mem"] = lambda totals: _size(totals.device_memory_usage)
    if any(totals.flops for _, totals in table):
        columns["FLOPs"] = lambda totals: f"{totals.flops:,}" if totals.flops else ""
    columns["Calls"] = lambda totals: f"{totals.count:,}" if totals.count else ""

    shown = table if row_limit < 0 else table[:row_limit]
    heading = ["Name", *columns]
    cells = [[_shortened(key.name), *(cell(totals) for cell in columns.values())] for key, totals in shown]
    widths = [max(map(len, column)) for column in zip(heading, *cells, strict=True)]

    def line(row: list[str], shapes: str) -> str:
        return "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:]), shapes]).rstrip()

    lines = [line(heading, "Input shapes" if any(key.input_shapes for key, _ in table) else "")]
    lines.append("-" * len(lines[0]))
    for (key, _), row in zip(shown, cells, strict=True):
        lines += [line(row, key.input_shapes), *(f"    from {printable(frame)}" for frame in key.stack)]
    lines += ["", f"{len(shown)} of {len(table)} rows, by {sort_by}.", f"Self CPU time total: {_time(cpu_time)}"]
    if device_time:
        lines.append(f"Self device time total: {_time(device_time)}")
    lines.append(f"Shares are of {'these totals' if device_time else 'this total'}.")
    return "\n".join([*lines, *_by_phase(phases)]) + "\n"


def _by_phase(phases: Phases) -> list[str]:
    spent: Counter[str] = Counter()
    for start, end, phase in phases.of_the_job():
        spent[phase] += end - start
    if not spent:
        return []
    shares = ", ".join(f"{phase} {time / spent.total():.1%}" for phase, time in spent.most_common())
    return [f"The recorded steps took {_time(spent.total())}, without fkat's own work: {shares}."]


def _stacks(trace: Trace, depth: int) -> dict[Span, tuple[str, ...]]:
    """Innermost first. Backward operators get the stack of the forward one that they belong to."""
    stacks: dict[Span, tuple[str, ...]] = {}
    forward: dict[int | None, tuple[str, ...]] = {}
    backward: dict[Span | None, int | None] = {}
    for span in trace.operators:
        if span.is_backward or span.parent in backward:
            backward[span] = span.sequence if span.is_backward else backward[span.parent]
            continue
        frames = (call.name for call in span.callers() if not call.name.startswith("<built-in"))
        stacks[span] = tuple(itertools.islice(frames, depth))
        if span.sequence is not None:
            forward[span.sequence] = stacks[span]  # a number is used up by the last operator that has it
    return stacks | {span: forward.get(sequence, ()) for span, sequence in backward.items() if span}


def _add_memory(totals: Totals, trace: Trace, span: Span) -> None:
    host, device = trace.net_bytes(span)
    totals.cpu_memory_usage += host
    totals.device_memory_usage += device
    if not span.is_async:
        inner = [trace.net_bytes(child) for child in span.children]
        totals.self_cpu_memory_usage += host - sum(host for host, _ in inner)
        totals.self_device_memory_usage += device - sum(device for _, device in inner)


def _memory_outside_operators(trace: Trace) -> Totals | None:
    inside = {index for span in trace.operators if not span.parent for index in trace.allocations_during(span)}
    outside = [allocation for index, allocation in enumerate(trace.allocations) if index not in inside]
    host = sum(allocation.size for allocation in outside if allocation.on_host)
    device = sum(allocation.size for allocation in outside) - host
    totals = Totals(len(outside), cpu_memory_usage=host, device_memory_usage=device)
    return attrs.evolve(totals, self_cpu_memory_usage=host, self_device_memory_usage=device) if outside else None


def _shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."


def _time(nanoseconds: float) -> str:
    size, unit = (1e9, "s") if nanoseconds >= 1e9 else (1e6, "ms") if nanoseconds >= 1e6 else (1e3, "us")
    return f"{nanoseconds / size:.3f}{unit}"


def _average(nanoseconds: int, count: int) -> str:
    return _time(nanoseconds / count) if count else ""


def _size(size: int) -> str:
    return "-" * (size < 0) + format_bytes(abs(size))
