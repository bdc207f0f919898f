"""Makes the reports on a capture, memray's raw recording. Each function runs in a process of its own."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fkat_core import Frame, format_bytes, user_frame
from fkat_memray import _sources

CAPTURE = "capture.bin"
ALLOCATIONS = "allocations.json"

LINES_KEPT = 30
_LZ4_MAGIC = b"\x04\x22\x4d\x18"
# This banner asks for a flag of memray's own command. The page's help makes the same point about Python's allocator.
_BANNER = re.compile(rb'<div class="alert alert-warning alert-dismissible.*?</div>', re.DOTALL)


def largest_allocations(folder: Path, steps: int, whole_steps: bool, max_size: int) -> None:
    """Write allocations.json: for each of the user's lines, the memory at the peak and what outlived the window."""
    import memray

    folder = folder.absolute()
    _sources.load(folder)
    with memray.FileReader(_readable(folder, max_size)) as reader:
        report = {
            "steps": steps,
            "whole_steps": whole_steps,
            "peak_bytes": reader.metadata.peak_memory,
            "peak": _by_line(reader.get_high_watermark_allocation_records(merge_threads=True)),
            "leaked": _by_line(reader.get_leaked_allocation_records(merge_threads=True)),
        }
    (folder / ALLOCATIONS).write_text(json.dumps(report, indent=1))


def flame_graph(folder: Path, leaks: bool, max_size: int) -> None:
    from memray.commands import main

    folder = folder.absolute()
    _sources.load(folder)
    page = folder / "flamegraph.html"
    arguments = ["flamegraph", "--no-web", "--force", "--output", str(page)]
    if leaks:
        arguments.append("--leaks")
    code = main([*arguments, str(_readable(folder, max_size))])
    if code:
        raise SystemExit(code)
    if leaks:
        page.write_bytes(_BANNER.sub(b"", page.read_bytes(), count=1))


def compress_capture(folder: Path) -> None:
    import lz4.frame

    with (folder / CAPTURE).open("rb") as source:
        if source.read(len(_LZ4_MAGIC)) == _LZ4_MAGIC:  # compressed by an attempt that exit cut short
            return
    scratch = folder / f".{CAPTURE}.lz4"
    with (folder / CAPTURE).open("rb") as source, lz4.frame.open(scratch, "wb") as target:
        shutil.copyfileobj(source, target)
    scratch.replace(folder / CAPTURE)


def _readable(folder: Path, max_size: int) -> Path:
    size = (folder / CAPTURE).stat().st_size
    if size > max_size:
        raise SystemExit(f"the capture has {format_bytes(size)}, more than FKAT_MEMRAY_MAX_REPORT_SIZE")
    return folder / CAPTURE


def _by_line(records: Iterable[Any]) -> list[dict[str, Any]]:
    sizes: Counter[Frame | None] = Counter()
    counts: Counter[Frame | None] = Counter()
    for record in records:
        outermost_first = reversed(record.stack_trace())
        stack = [Frame(file, line, function) for function, file, line in outermost_first]
        frame = _users_line(stack)
        sizes[frame] += record.size
        counts[frame] += record.n_allocations
    return [
        {
            "location": frame.location if frame else None,
            "function": frame.function if frame else None,
            "source": frame.source if frame else None,
            "bytes": size,
            "allocations": counts[frame],
        }
        for frame, size in sizes.most_common(LINES_KEPT)
    ]


def _users_line(stack: list[Frame]) -> Frame | None:
    """The user's line in a stack. None for libraries' threads, and for what fkat allocates when the user calls it."""
    users_frame = user_frame(stack)
    if stack and "fkat_" in stack[-1].file and stack[-1] != users_frame:
        return None
    return users_frame
