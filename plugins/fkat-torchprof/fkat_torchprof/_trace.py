"""Reads an exported trace into a tree of operators, by the rules that torch's `key_averages` follows.

Unlike torch, it leaves out fkat's own work, and keeps an optimizer's annotation to the update itself.
"""

import bisect
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fkat_torchprof._phases import OWN_WORK, Mark, Phases, Stretch

_OPERATORS = {"cpu_op", "user_annotation"}
_DRIVER_CALLS = {
    "cuda_runtime",
    "cuda_driver",
    "xpu_runtime",
    "mtia_runtime",
    "privateuse1_runtime",
}
_KERNELS = {"kernel", "gpu_memcpy", "gpu_memset"}
_BOOKKEEPING = {
    "aten::_version",
    "aten::is_leaf",
    "aten::output_nr",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
}
_UPDATE = "Optimizer.step#"
_COLLECTIVE = re.compile(r"(gloo|nccl|mpi|ucc|xccl):\w")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_HOST_DEVICE_TYPES = {0, 2, 5}  # c10's CPU, MKLDNN and IDEEP


@attrs.define(eq=False)
class Span:
    """An operator, a Python call or a kernel. Times are nanoseconds."""

    name: str
    start: int
    end: int
    shapes: str = ""
    sequence: int | None = None
    is_backward: bool = False
    is_async: bool = False
    is_annotation: bool = False
    is_continuation: bool = False
    """The span is a later piece of an annotation that was cut up, and does not count as another call."""
    parent: "Span | None" = None
    children: list["Span"] = attrs.field(factory=list)
    caller: "Span | None" = None
    """The innermost Python call inside which the span ran."""
    kernels: list["Span"] = attrs.field(factory=list)
    flops: int = 0

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def self_time(self) -> int:
        if self.is_async:
            return 0
        return self.duration - sum(child.duration for child in self.children)

    def callers(self) -> Iterator["Span"]:
        """The Python calls inside which the span ran, innermost first."""
        call = self.caller
        while call:
            yield call
            call = call.caller


class Allocation(NamedTuple):
    """A tensor's allocation or release."""

    time: int
    size: int
    """Negative for a release."""
    on_host: bool
    total: int


class NetBytes(NamedTuple):
    """What was allocated less what was released."""

    host: int
    device: int


class Trace:
    """The operators, kernels and allocations in a trace file.

    `was_paused` says that recording stopped at the last operator, and not when the window closed.
    """

    def __init__(
        self,
        path: Path,
        flops: dict[str, int] | None = None,
        marks: Sequence[Mark] = (),
        was_paused: bool = False,
    ) -> None:
        events = _Events(flops or {})
        header = events.read(path)
        end = events.last_operator_end
        if not was_paused:
            end = max(end, events.window_end)
        self.phases = Phases(marks, header.get("baseTimeNanoseconds", 0), end)
        self.kernels = events.kernels

        self.operators: list[Span] = []
        """Parents come before their children."""
        for thread, recorded in events.operators.items():
            self.operators += _tree(recorded, events.calls[thread], self.phases)

        self.allocations = sorted(events.allocations, key=lambda allocation: allocation.time)
        self._times = [allocation.time for allocation in self.allocations]
        self._host_sums = _running_sums(self.allocations, on_host=True)
        self._device_sums = _running_sums(self.allocations, on_host=False)

    def time_outside_operators(self) -> Counter[str]:
        """The time of each phase in which no operator ran, under the name of its row in the table."""
        outermost = [span for span in self.operators if not (span.parent or span.is_async)]
        busy = [(span.start, span.end) for span in outermost]
        spent: Counter[str] = Counter()
        for start, end, phase in self.phases.outside(busy):
            spent[f"[{phase}, outside operators]"] += end - start
        return spent

    def allocations_during(self, span: Span) -> range:
        """The indices in `allocations` of those that fall within the span."""
        start = bisect.bisect_left(self._times, span.start)
        stop = bisect.bisect_right(self._times, span.end)
        return range(start, stop)

    def net_bytes(self, span: Span) -> NetBytes:
        indices = self.allocations_during(span)
        host = self._host_sums[indices.stop] - self._host_sums[indices.start]
        device = self._device_sums[indices.stop] - self._device_sums[indices.start]
        return NetBytes(host, device)


class _Events:
    """Parses a trace file, and sorts its events by kind and by thread."""

    def __init__(self, flops: dict[str, int]) -> None:
        self.operators: dict[object, list[Span]] = defaultdict(list)
        self.calls: dict[object, list[Span]] = defaultdict(list)
        self.kernels: list[Span] = []
        self.allocations: list[Allocation] = []
        self.last_operator_end = 0
        self.window_end = 0
        self._flops = flops
        self._operators_by_id: dict[int, Span] = {}
        self._kernels_by_id: dict[int, list[Span]] = defaultdict(list)

    def read(self, path: Path) -> dict[str, Any]:
        """Take in the file's events, and return the rest of it."""
        # Each event is boiled down as soon as it is parsed, or a large trace would take ten times its size.
        text = path.read_text(encoding="utf-8", errors="replace")
        header: dict[str, Any] = json.loads(
            text,
            object_hook=self._take,
            parse_float=Decimal,
            strict=False,
        )
        for external_id, kernels in self._kernels_by_id.items():
            if external_id in self._operators_by_id:
                self._operators_by_id[external_id].kernels = kernels
        return header

    def _take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        """Called with each JSON object. Those that are no events are passed through."""
        if "ph" not in event or "ts" not in event:
            return event
        name = event.get("name", "")
        arguments = event.get("args", {})
        start = int(event["ts"] * 1000)
        if name == "[memory]":
            on_host = arguments.get("Device Type") in _HOST_DEVICE_TYPES
            total = arguments.get("Total Allocated", 0)
            self.allocations.append(Allocation(start, arguments["Bytes"], on_host, total))
        if event["ph"] == "X" and name not in _BOOKKEEPING:
            span = Span(name, start, start + int(event["dur"] * 1000))
            self._add_span(span, event.get("cat"), event.get("tid"), arguments)
        return None

    def _add_span(self, span: Span, category: object, thread: object, arguments: Any) -> None:
        if category == "python_function":
            span.name = _ADDRESS.sub("", span.name)
            self.calls[thread].append(span)
        elif category == "Trace":
            self.window_end = span.end
        elif category in _KERNELS:
            self.kernels.append(span)
            self._kernels_by_id[arguments.get("External id")].append(span)
        elif category in _DRIVER_CALLS:
            self.operators[thread].append(span)
        elif category in _OPERATORS:
            span.is_annotation = category == "user_annotation"
            self._add_operator(span, thread, arguments)

    def _add_operator(self, span: Span, thread: object, arguments: dict[str, Any]) -> None:
        external_id = arguments.get("External id")
        if span.name.startswith("ProfilerStep#"):
            span.name = "ProfilerStep*"
        span.shapes = _shapes(arguments.get("Input Dims", []))
        span.sequence = arguments.get("Sequence number")
        span.is_backward = bool(arguments.get("Fwd thread id"))
        span.is_async = bool(_COLLECTIVE.match(span.name))
        span.flops = self._flops.get(str(external_id), 0)
        self.operators[thread].append(span)
        if external_id is not None:
            self._operators_by_id[external_id] = span
        if not span.is_annotation:
            self.last_operator_end = max(self.last_operator_end, span.end)


def _running_sums(allocations: list[Allocation], on_host: bool) -> list[int]:
    """The net bytes on the host or on the device before each allocation, and after the last."""
    sizes = (allocation.size if allocation.on_host == on_host else 0 for allocation in allocations)
    return list(itertools.accumulate(sizes, initial=0))


def _tree(recorded: list[Span], calls: list[Span], phases: Phases) -> list[Span]:
    """One thread's operators, linked to their parents, children and callers."""
    operators = []
    for span in recorded:
        operators += _jobs_part(span, phases)
    operators.sort(key=_outermost_first)
    _find_callers(operators, calls)
    _nest(operators)
    return list(_without_redispatches(operators))


def _jobs_part(span: Span, phases: Phases) -> list[Span]:
    """The pieces of a span that are the job's own.

    An annotation lasts while its block does, whatever that calls: a closure with the whole step, or our hooks.
    """
    parts = phases.during(span.start, span.end)
    if span.is_async or not parts:
        return [span]
    kept = [part for part in parts if part.phase != OWN_WORK]
    if span.name.startswith(_UPDATE):  # a bridge that does not mark the update leaves it whole
        kept = [part for part in kept if part.phase == "optimizer"] or kept
    if not span.is_annotation:
        return [span] if kept else []
    return _cut_into(span, kept)


def _cut_into(span: Span, parts: list[Stretch]) -> list[Span]:
    """Cut the span down to these parts, joining those that touch. The first piece has the kernels and is the call."""
    pieces: list[Span] = []
    for part in parts:
        if pieces and pieces[-1].end == part.start:
            pieces[-1].end = part.end
        else:
            kernels = [] if pieces else span.kernels
            piece = attrs.evolve(span, start=part.start, end=part.end, children=[], kernels=kernels)
            piece.is_continuation = bool(pieces)
            pieces.append(piece)
    return pieces


def _shapes(inputs: list[list[Any]]) -> str:
    """The inputs' shapes as text. A list of tensors, which may be all of a model's parameters, gets an empty shape."""
    return str([[] if shape and isinstance(shape[0], list) else shape for shape in inputs])


def _outermost_first(span: Span) -> tuple[int, int]:
    return span.start, -span.end


def _nest(operators: list[Span]) -> None:
    open_spans: list[Span] = []
    for span in operators:
        if span.is_async:
            continue
        while open_spans and (span.start >= open_spans[-1].end or span.end > open_spans[-1].end):
            open_spans.pop()
        if open_spans:
            span.parent = open_spans[-1]
            span.parent.children.append(span)
        open_spans.append(span)


def _find_callers(operators: list[Span], calls: list[Span]) -> None:
    """Link each operator and Python call to the innermost Python call around it.

    This is done apart from nesting, as an annotation begins inside `__enter__` and outlives that call.
    """
    python_calls = set(calls)
    innermost: Span | None = None
    for span in sorted(calls + operators, key=_outermost_first):
        while innermost and innermost.end <= span.start:
            innermost = innermost.caller
        span.caller = innermost
        while span.caller and span.caller.end < span.end:
            span.caller = span.caller.caller
        if span in python_calls:
            innermost = span


def _without_redispatches(operators: list[Span]) -> Iterator[Span]:
    """The operators, with an only child that has its parent's name merged into that parent."""
    for span in operators:
        parent = span.parent
        if parent and parent.name == span.name and len(parent.children) == 1:
            parent.children = span.children
            parent.kernels += span.kernels
            for child in span.children:
                child.parent = parent
        else:
            yield span
