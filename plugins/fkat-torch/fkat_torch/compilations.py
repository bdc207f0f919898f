"""Reads Dynamo's own records of its compilations. That needs no hook and no import, and works on any thread."""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from fkat_core import Frame, parse_stack
from fkat_torch import versions

_ID = re.compile(r"(\d+)/(\d+)")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")
_LIMIT = re.compile(r"(recompile|cache_size)[ _]limit", re.IGNORECASE)
_PLACE_IN_COMMENT = re.compile(r"  # (\S+):(\d+) in (\S+)")
_LOCAL_OR_GLOBAL = re.compile(r"\b[LG]\['(\w+)'\]")


class Compilation(NamedTuple):
    """One attempt to compile a function, or its backward pass. It `began` at a time since 1970, and took `seconds`."""

    began: float
    seconds: float
    function: Frame | None = None
    """Where the compiled code starts. None for a backward pass, and for other work that Dynamo has put off."""
    code: int = 0
    """A number that is the same for each compilation of that code, until `torch.compiler.reset`."""
    earlier: int = 0
    """How often that code had been compiled before."""
    follows_break: bool = False
    """It is the rest of the function, after a graph break."""
    operations: int = 0
    """The number of operations in its graph."""
    guard: str = ""
    """The condition that no longer held, as in `self.scale == 2`, if it was compiled again."""
    guard_stack: tuple[Frame, ...] = ()
    """The lines that rely on that condition, outermost first, where torch says."""
    is_over_limit: bool = False
    """The code has reached Dynamo's limit of recompilations, and is compiled no more."""
    is_fatal: bool = False
    """Reaching that limit raised an error in the job, as under `fullgraph=True`."""


class GraphBreak(NamedTuple):
    """A place where Dynamo could not go on, with its `reason` and the `stack` within the compiled code."""

    reason: str
    stack: tuple[Frame, ...]
    skips_function: bool = False
    """Dynamo could not resume after the break, as in a loop, so all of the stack's first function runs eagerly."""


class _Code(NamedTuple):
    """A function, or the rest of one after a graph break, that Dynamo has compiled."""

    number: int
    start: Frame
    follows_break: bool


class Reader:
    """Follows Dynamo's records. Dynamo keeps only its last 64 compilations, so read at least once a second."""

    def __init__(self) -> None:
        self._last_metrics: object = None
        self._last_break: object = None
        self._codes: dict[str, _Code] = {}  # by Dynamo's number for it
        self._codes_seen = 0

    def read(self) -> tuple[list[Compilation], list[GraphBreak]]:
        """What is new since the last call."""
        records = sys.modules.get("torch._dynamo.utils")
        new_metrics = _after(self._last_metrics, getattr(records, "_compilation_metrics", ()))
        new_breaks = _after(self._last_break, getattr(records, "graph_break_reasons", ()))
        compilations = []
        breaks = []
        for reason in new_breaks:
            self._last_break = reason
            entries = reason.user_stack or ()
            stack = tuple(_frame(entry.filename, entry.lineno, entry.name) for entry in entries)
            breaks.append(GraphBreak(_headline(reason.reason), stack))
        for metrics in new_metrics:
            self._last_metrics = metrics
            compilation = self._compilation(metrics)
            compilations.append(compilation)
            if compilation.function and _has_skipped_the_function(metrics):
                breaks.append(_skipping_break(compilation.function, metrics))
        return compilations, breaks

    def _compilation(self, metrics: Any) -> Compilation:
        began = (metrics.start_time_us or 0) / 1e6
        seconds = (metrics.duration_us or 0) / 1e6
        timed = Compilation(began, seconds)
        numbers = _ID.fullmatch(str(metrics.compile_id))
        is_over_limit = bool(_LIMIT.search(_headline(metrics.fail_reason or "")))
        is_fatal = metrics.fail_type == "FailOnRecompileLimitHit"
        if numbers is None or not (metrics.co_name or is_over_limit or is_fatal):
            return timed
        code_id = numbers[1]
        earlier = int(numbers[2])
        if metrics.co_name and (not earlier or code_id not in self._codes):
            self._codes[code_id] = self._new_code(metrics)
        code = self._codes.get(code_id)
        if code is None:  # the record of a refusal does not name its function
            return timed
        failure = versions.failed_guard(metrics, f"{code_id}/{earlier - 1}") if earlier else ""
        return timed._replace(
            function=code.start,
            code=code.number,
            earlier=earlier,
            follows_break=code.follows_break,
            operations=metrics.graph_op_count or 0,
            guard=_condition(failure),
            guard_stack=_guard_stack(failure, code.start),
            is_over_limit=is_over_limit or is_fatal,
            is_fatal=is_fatal,
        )

    def _new_code(self, metrics: Any) -> _Code:
        self._codes_seen += 1
        start = _frame(metrics.co_filename, metrics.co_firstlineno, metrics.co_name)
        return _Code(self._codes_seen, start, follows_break=start.function != metrics.co_name)


def latest_start() -> int:
    """When the last finished compilation began, in microseconds since 1970, or 0 if there has been none."""
    records = getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", ())
    if not records:
        return 0
    return records[-1].start_time_us or 0


def _after(last: object, records: Sequence[Any]) -> list[Any]:
    """The records after `last`, or all if it is not among them, as after a reset. Dynamo may add more meanwhile."""
    if not records:
        return []
    new = []
    for record in reversed(list(records)):
        if record is last:
            break
        new.append(record)
    return new[::-1]


def _frame(file: str, line: int | None, name: str) -> Frame:
    """A frame under the name that the job gave the function, and not the one that Dynamo resumes it under."""
    resumed = _RESUMED.fullmatch(name)
    return Frame(file, line or 0, resumed[1] if resumed else name)


def _headline(message: str) -> str:
    """The first line, and the second if that says what exactly is meant."""
    first, _, rest = str(message).strip().partition("\n")
    second = rest.partition("\n")[0].strip()
    if second.startswith("Explanation:"):
        return f"{first.rstrip('.')}:{second.removeprefix('Explanation:')}"
    return first


def _has_skipped_the_function(metrics: Any) -> bool:
    return metrics.fail_type == "Unsupported" and bool(metrics.fail_user_frame_filename)


def _skipping_break(function: Frame, metrics: Any) -> GraphBreak:
    """The break that made Dynamo skip a function. Dynamo gives its innermost line, but no function name for that."""
    innermost = Frame(metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno or 0, "")
    return GraphBreak(_headline(metrics.fail_reason), (function, innermost), skips_function=True)


def _condition(failure: str) -> str:
    """`self.scale == 2`, out of `0/1: L['self'].scale == 2  # x = x * self.scale  # train.py:9 in forward`."""
    first_line = failure.partition("\n")[0]
    without_id = first_line.partition(": ")[2]
    condition = without_id.partition("  #")[0]
    return _LOCAL_OR_GLOBAL.sub(r"\1", condition).strip()


def _guard_stack(failure: str, function: Frame) -> tuple[Frame, ...]:
    """The lines that rely on a guard. Instead of a stack there may be a comment, whose path has lost its beginning."""
    stack = parse_stack(failure)
    if not stack:
        stack = [
            Frame(function.file, int(line), name)
            for file, line, name in _PLACE_IN_COMMENT.findall(failure)
            if function.file.endswith(file)
        ]
    return tuple(_frame(*frame) for frame in stack)
