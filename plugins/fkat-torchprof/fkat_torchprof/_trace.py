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

from fkat_torchprof._phases import OWN_WORK, Mark, Phases

_OPERATORS = {"cpu_op", "user_annotation"}
_DRIVER_CALLS = {"cuda_runtime", "cuda_driver", "xpu_runtime", "mtia_runtime", "privateuse1_runtime"}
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
    """It is a later piece of an annotation, and no call of its own."""
    parent: "Span | None" = None
    children: list["Span"] = attrs.field(factory=list)
    caller: "Span | None" = None
    """The innermost Python call that holds it."""
    kernels: list["Span"] = attrs.field(factory=list)
    flops: int = 0

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def self_time(self) -> int:
        return 0 if self.is_async else self.duration - sum(child.duration for child in self.children)

    def callers(self) -> Iterator["Span"]:
        """Innermost first."""
        call = self.caller
        while call:
            yield call
            call = call.caller


class Allocation(NamedTuple):
    time: int
    size: int
    """Negative for a release."""
    on_host: bool
    total: int


class Trace:
    """`was_paused` says that recording stopped at the last operator, and not when the window closed."""

    def __init__(
        self, path: Path, flops: dict[str, int] | None = None, marks: Sequence[Mark] = (), was_paused: bool = False
    ) -> None:
        self.kernels: list[Span] = []
        self.allocations: list[Allocation] = []
        self._flops = flops or {}
        self._operators: dict[object, list[Span]] = defaultdict(list)
        self._calls: dict[object, list[Span]] = defaultdict(list)
        self._by_id: dict[int, Span] = {}
        self._launched: dict[int, list[Span]] = defaultdict(list)
        self._last_operator_end = self._window_end = 0
        # Each event is boiled down as soon as it is parsed, or a large trace would take ten times its size.
        text = path.read_text(encoding="utf-8", errors="replace")
        header = json.loads(text, object_hook=self._take, parse_float=Decimal, strict=False)
        end = self._last_operator_end if was_paused else max(self._last_operator_end, self._window_end)
        self.phases = Phases(marks, header.get("baseTimeNanoseconds", 0), end)

        for number, kernels in self._launched.items():
            if operator := self._by_id.get(number):
                operator.kernels = kernels
        self.operators: list[Span] = []
        """Parents come before their children."""
        for thread, recorded in self._operators.items():
            operators = [piece for span in recorded for piece in _jobs_part(span, self.phases)]
            operators.sort(key=_outermost_first)
            _find_callers(operators, self._calls[thread])
            _nest(operators)
            self.operators += _without_redispatches(operators)
        self.allocations.sort(key=lambda allocation: allocation.time)
        self._times = [allocation.time for allocation in self.allocations]
        self._host = [0, *itertools.accumulate(a.size * a.on_host for a in self.allocations)]
        self._device = [0, *itertools.accumulate(a.size * (not a.on_host) for a in self.allocations)]

    def time_outside_operators(self) -> Counter[str]:
        """For each phase, under the name of its row."""
        outermost = [(span.start, span.end) for span in self.operators if not (span.parent or span.is_async)]
        spent: Counter[str] = Counter()
        for start, end, phase in self.phases.outside(outermost):
            spent[f"[{phase}, outside operators]"] += end - start
        return spent

    def allocations_during(self, span: Span) -> range:
        return range(bisect.bisect_left(self._times, span.start), bisect.bisect_right(self._times, span.end))

    def net_bytes(self, span: Span) -> tuple[int, int]:
        """What was allocated less what was released, on the host and on the device."""
        found = self.allocations_during(span)
        return self._host[found.stop] - self._host[found.start], self._device[found.stop] - self._device[found.start]

    def _take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in event or "ts" not in event:
            return event
        name, category, arguments = event.get("name", ""), event.get("cat"), event.get("args", {})
        start, thread = int(event["ts"] * 1000), event.get("tid")
        if name == "[memory]":
            on_host = arguments.get("Device Type") in _HOST_DEVICE_TYPES
            self.allocations.append(Allocation(start, arguments["Bytes"], on_host, arguments.get("Total Allocated", 0)))
        if event["ph"] != "X" or name in _BOOKKEEPING:
            return None
        span, number = Span(name, start, start + int(event["dur"] * 1000)), arguments.get("External id")
        if category == "python_function":
            span.name = _ADDRESS.sub("", name)
            self._calls[thread].append(span)
        elif category == "Trace":
            self._window_end = span.end
        elif category in _KERNELS:
            self.kernels.append(span)
            self._launched[number].append(span)
        elif category in _DRIVER_CALLS:
            self._operators[thread].append(span)
        elif category in _OPERATORS:
            span.name = "ProfilerStep*" if name.startswith("ProfilerStep#") else name
            span.shapes = _shapes(arguments.get("Input Dims", []))
            span.sequence = arguments.get("Sequence number")
            span.is_backward = bool(arguments.get("Fwd thread id"))
            span.is_async = bool(_COLLECTIVE.match(name))
            span.is_annotation = category == "user_annotation"
            if not span.is_annotation:
                self._last_operator_end = max(self._last_operator_end, span.end)
            span.flops = self._flops.get(str(number), 0)
            self._operators[thread].append(span)
            if number is not None:
                self._by_id[number] = span
        return None


def _jobs_part(span: Span, phases: Phases) -> list[Span]:
    """An annotation lasts while its block does, whatever that calls: a closure with the whole step, or our hooks."""
    parts = phases.during(span.start, span.end)
    if span.is_async or not parts:
        return [span]
    kept = [part for part in parts if part.phase != OWN_WORK]
    if span.name.startswith(_UPDATE):  # a bridge that does not mark the update leaves it whole
        kept = [part for part in kept if part.phase == "optimizer"] or kept
    if not span.is_annotation:
        return [span] if kept else []
    pieces: list[Span] = []
    for part in kept:
        if pieces and pieces[-1].end == part.start:
            pieces[-1].end = part.end
        else:
            kernels = [] if pieces else span.kernels
            piece = attrs.evolve(span, start=part.start, end=part.end, children=[], kernels=kernels)
            piece.is_continuation = bool(pieces)
            pieces.append(piece)
    return pieces


def _shapes(inputs: list[list[Any]]) -> str:
    """A list of tensors, which may be all of a model's parameters, counts as having no shape."""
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
    """Apart from nesting, as an annotation begins inside `__enter__` and outlives that call."""
    is_call = set(calls)
    innermost: Span | None = None
    for span in sorted(calls + operators, key=_outermost_first):
        while innermost and innermost.end <= span.start:
            innermost = innermost.caller
        span.caller = innermost
        while span.caller and span.caller.end < span.end:
            span.caller = span.caller.caller
        if span in is_call:
            innermost = span


def _without_redispatches(operators: list[Span]) -> Iterator[Span]:
    """An operator whose only child has its own name counts once."""
    for span in operators:
        parent = span.parent
        if parent and parent.name == span.name and len(parent.children) == 1:
            parent.children = span.children
            parent.kernels += span.kernels
            for child in span.children:
                child.parent = parent
        else:
            yield span
