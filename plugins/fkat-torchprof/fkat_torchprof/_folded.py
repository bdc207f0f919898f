"""Folded stacks, the input of flame graph tools: `outer;inner;operator microseconds` on each line."""

import itertools
import sys
from collections import Counter

from fkat_torchprof._trace import Span, Trace

_SEPARATORS = str.maketrans(" ;\t\r\n", "_____")


def fold(trace: Trace) -> tuple[str, str]:
    """Self time on the CPU, and kernel time under the operators that launched the kernels."""
    paths: dict[Span, str] = {}
    cpu: Counter[str] = Counter()
    device: Counter[str] = Counter()
    for span in trace.operators:
        names = [span.name, *(call.name for call in _calls_since_parent(span))]
        own = ";".join(name.translate(_SEPARATORS) for name in reversed(names))
        path = paths[span] = sys.intern(f"{paths[span.parent]};{own}" if span.parent else own)
        cpu[path] += span.self_time
        for kernel in span.kernels:
            device[f"{path};{kernel.name.translate(_SEPARATORS)}"] += kernel.duration
    for name, time in trace.time_outside_operators().items():
        cpu[name.translate(_SEPARATORS)] += time
    placed = {kernel for span in trace.operators for kernel in span.kernels}
    for kernel in trace.kernels:
        if kernel not in placed:
            device[kernel.name.translate(_SEPARATORS)] += kernel.duration
    return _text(cpu), _text(device)


def _calls_since_parent(span: Span) -> list[Span]:
    since = span.parent.start if span.parent else -1
    return list(itertools.takewhile(lambda call: call.start > since, span.callers()))


def _text(nanoseconds: Counter[str]) -> str:
    return "".join(f"{path} {count}\n" for path, time in sorted(nanoseconds.items()) if (count := round(time / 1000)))
