"""The report on a GPU that has run out of memory. It asks the allocator alone, so the device is never touched."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from fkat_core import Crash, Finding, Frame, Run, format_bytes, user_frame
from fkat_core.toolkit import device_of, reraise_if_from_handler

_LISTED, _IN_MESSAGE = 20, 3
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
    """Each part is tried by itself, as the process is in trouble."""
    named = re.search(r"\bGPU (\d+)", crash.message)
    device = int(named[1]) if named else _attempt(lambda: device_of(run.bridge.model).index)
    which = () if device is None else (device,)
    state = {
        "summary": _attempt(lambda: cuda.memory_summary(*which)),
        "stats": _attempt(lambda: dict(cuda.memory_stats(*which))),
        "segments": _attempt(lambda: cuda.memory_snapshot()),
    }
    if device is None or not re.search(r"\b(CUDA|HIP)\b", crash.message):  # it is the host that has run out
        return state, None
    by_line, addresses = _attempt(lambda: _by_line(state["segments"] or [], device)) or (Counter(), set())
    by_variable = _attempt(lambda: _by_variable(run, crash, device, addresses)) or Counter()
    if not (holders := (by_line + by_variable).most_common(_LISTED)):
        return state, None
    rows = [
        {"bytes": size, "what": what, "location": at and at.location, "source": at and at.source}
        for (what, at), size in holders
    ]
    found = by_line.total() + by_variable.total()
    allocated = max((state["stats"] or {}).get("allocated_bytes.all.current", 0), found)
    lines = [f"{format_bytes(size)} in {what}" + (f" ({at.location})" if at else "") for (what, at), size in holders]
    rest = f" No holder was found for {format_bytes(allocated - found)}." * (found < 0.9 * allocated)
    top = holders[0][0][1]
    return {"holders": rows, **state}, Finding(
        "device_out_of_memory",
        f"Tensors took {format_bytes(allocated)} of GPU {device} when it ran out: "
        f"{', '.join(lines[:_IN_MESSAGE])}.{rest}",
        crash.rank,
        crash.step,
        location=top and top.location,
        function=top and top.function,
        source=top and top.source,
        advice="" if by_line else _HOW_TO_RERUN,
        evidence=lines,
        key="holders",
    )


def _by_line(segments: list[dict[str, Any]], device: int) -> tuple[Counter[Any], set[int]]:
    """Blocks have frames only while the allocator records them."""
    held, addresses = Counter[Any](), set[int]()
    for segment in segments:
        for block in segment.get("blocks", ()) if segment.get("device", device) == device else ():
            frames = [Frame(one["filename"], one["line"], one["name"]) for one in reversed(block.get("frames", ()))]
            in_python = [frame for frame in frames if frame.file.endswith((".py", ">"))]
            if block["state"] == "active_allocated" and (own := user_frame(in_python)):
                held[f"tensors made in {own.function}()", own] += block["size"]
                addresses.add(block.get("address", 0))
    return held, addresses


def _by_variable(run: Run, crash: Crash, device: int, known: set[int]) -> Counter[Any]:
    from fkat_crash import _holders

    # At exit, Python has kept the exception. An earlier one that it has kept is not about this crash.
    errors = (sys.exception(), getattr(sys, "last_value", None))
    error = next((one for one in errors if one is not None and type(one).__name__ in crash.message), None)
    others = [("model", run.bridge.model), *(("optimizer", one) for one in run.bridge.optimizers)]
    return _holders.by_variable(error, others, device, known)


def _attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        reraise_if_from_handler(error)
        return None
