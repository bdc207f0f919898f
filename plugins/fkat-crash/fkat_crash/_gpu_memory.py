"""The report on a GPU that has run out of memory. It asks the allocator alone, so the device is never touched."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from fkat_core import Crash, Finding, Frame, Run, format_bytes, user_frame
from fkat_core.toolkit import device_of, reraise_if_from_handler

_Holder = tuple[str, Frame | None]  # what holds memory, and the line that filled it

_LISTED = 20
_IN_MESSAGE = 3
_HOW_TO_RERUN = (
    "These are variables, with the lines that filled them. For the lines that allocated the memory, run again with"
    "\nFKAT_CRASH_ALLOCATION_LINES=1"
)


@contextlib.contextmanager
def allocation_lines(cuda: Any) -> Iterator[None]:
    """Keep the Python stack of each live block, and no history. A recording of the job's own is left as it is."""
    is_ours = not getattr(sys.modules["torch"]._C, "_cuda_isHistoryEnabled", bool)()
    if is_ours:
        cuda.memory._record_memory_history("state", context="state", stacks="python")
    yield
    if is_ours:
        cuda.memory._record_memory_history(None)


def report(run: Run, crash: Crash, cuda: Any) -> tuple[dict[str, Any], Finding | None]:
    """The allocator's state, and a finding on what holds the memory.

    Each part is tried by itself, as the process is in trouble.
    """
    named = re.search(r"\bGPU (\d+)", crash.message)
    device = int(named[1]) if named else _attempt(lambda: device_of(run.bridge.model).index)
    which = () if device is None else (device,)
    state = {
        "summary": _attempt(lambda: cuda.memory_summary(*which)),
        "stats": _attempt(lambda: dict(cuda.memory_stats(*which))),
        "segments": _attempt(lambda: cuda.memory_snapshot()),
    }
    is_about_the_host = not re.search(r"\b(CUDA|HIP)\b", crash.message)
    if device is None or is_about_the_host:
        return state, None
    recorded = _attempt(lambda: _by_line(state["segments"] or [], device))
    by_line, addresses = recorded or (Counter(), set())
    by_variable = _attempt(lambda: _by_variable(run, crash, device, addresses)) or Counter()
    held = by_line + by_variable
    if not held:
        return state, None
    rows = [_row(holder, size) for holder, size in held.most_common(_LISTED)]
    allocated = (state["stats"] or {}).get("allocated_bytes.all.current", 0)
    finding = _finding(crash, device, held, allocated, advice="" if by_line else _HOW_TO_RERUN)
    return {"holders": rows, **state}, finding


def _row(holder: _Holder, size: int) -> dict[str, Any]:
    what, frame = holder
    return {
        "bytes": size,
        "what": what,
        "location": frame.location if frame else None,
        "source": frame.source if frame else None,
    }


def _finding(
    crash: Crash,
    device: int,
    held: Counter[_Holder],
    allocated: int,
    advice: str,
) -> Finding:
    found = held.total()
    allocated = max(allocated, found)
    largest = held.most_common(_LISTED)
    lines = []
    for (what, frame), size in largest:
        where = f" ({frame.location})" if frame else ""
        lines.append(f"{format_bytes(size)} in {what}{where}")
    listed = ", ".join(lines[:_IN_MESSAGE])
    message = f"Tensors took {format_bytes(allocated)} of GPU {device} when it ran out: {listed}."
    if found < 0.9 * allocated:
        message += f" No holder was found for {format_bytes(allocated - found)}."
    (_, top), _ = largest[0]
    return Finding(
        "device_out_of_memory",
        message,
        crash.rank,
        crash.step,
        location=top.location if top else None,
        function=top.function if top else None,
        source=top.source if top else None,
        advice=advice,
        evidence=lines,
        key="holders",
    )


def _by_line(segments: list[dict[str, Any]], device: int) -> tuple[Counter[Any], set[int]]:
    """The bytes that each line has allocated, and their addresses. Blocks have frames only while they are recorded."""
    held: Counter[_Holder] = Counter()
    addresses = set()
    for segment in segments:
        if segment.get("device", device) != device:
            continue
        for block in segment.get("blocks", ()):
            own = _allocated_at(block) if block["state"] == "active_allocated" else None
            if own:
                held[f"tensors made in {own.function}()", own] += block["size"]
                addresses.add(block.get("address", 0))
    return held, addresses


def _allocated_at(block: dict[str, Any]) -> Frame | None:
    outermost_first = reversed(block.get("frames", ()))
    frames = [Frame(frame["filename"], frame["line"], frame["name"]) for frame in outermost_first]
    return user_frame([frame for frame in frames if frame.file.endswith((".py", ">"))])


def _by_variable(run: Run, crash: Crash, device: int, known: set[int]) -> Counter[Any]:
    from fkat_crash import _holders

    others = [("model", run.bridge.model)]
    others += [("optimizer", optimizer) for optimizer in run.bridge.optimizers]
    return _holders.by_variable(_error_of(crash), others, device, known)


def _error_of(crash: Crash) -> BaseException | None:
    """The crash's exception: the one being handled or, at exit, the last that Python has kept.

    Its type has to be named in the crash's message, as Python may have kept an earlier one.
    """
    for error in (sys.exception(), getattr(sys, "last_value", None)):
        if error is not None and type(error).__name__ in crash.message:
            return error
    return None


def _attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        reraise_if_from_handler(error)
        return None
