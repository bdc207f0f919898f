"""Makes the reports from the tracers' raw dumps, in a process of its own."""

import gc
import json
import re
import time
from pathlib import Path
from typing import Any

from fkat_core import Frame, redact, user_frame
from fkat_core.toolkit import copy_atomically, is_alive
from fkat_viztracer._page import write_page

TRACE = "trace.json"
PAGE = "trace.html"
PACKED = "trace.cvf"
TORCH_TRACE = ".torch.json"
CHILDREN = ".children"
SCRIPT = ".script.json"

_DUMP = ".dump.json"
_WAIT_FOR_CHILDREN = 10.0
_OVERFLOW = "Only the newest calls were kept: FKAT_VIZTRACER_ENTRIES keeps more"
_RAW_NAME = re.compile(r'("cat":"fee","dur":[-\d.]+,"name":)"(.*?)"(?=\},\{|,"args":|\}\], )', re.DOTALL)


def make_reports(folder: Path, formats: list[str], with_sources: bool, base_time: int) -> None:
    from viztracer.report_builder import ReportBuilder

    gc.disable()
    dump = folder / _DUMP
    if not dump.exists():  # it is kept, so that an attempt that exit cuts short can be repeated
        copy_atomically(folder / TRACE, dump, link=True)
    parts: list[Any] = [_load(path) for path in [dump, *_childrens_dumps(folder / CHILDREN)]]
    if (folder / TORCH_TRACE).exists():
        parts.append((str(folder / TORCH_TRACE), {"type": "torch", "base_offset": base_time}))
    builder = ReportBuilder(parts, verbose=0, base_time=base_time)
    if with_sources:
        script = json.loads((folder / SCRIPT).read_bytes())
        builder.get_source_from_filename = lambda name: script.get(name) or _source(name)
    scratch = folder / f".{TRACE}"
    builder.save(str(scratch), file_info=with_sources)
    if "html" in formats:
        write_page(builder.combined_json, folder / PAGE)
    if "cvf" in formats:
        from viztracer.vcompressor import VCompressor

        VCompressor().compress(builder.combined_json, str(folder / PACKED))
    if "json" in formats:
        scratch.replace(folder / TRACE)
    else:
        (folder / TRACE).unlink(missing_ok=True)


def _source(name: str) -> str | None:
    """A file's text without secrets. Python's and the frameworks' own files have none, and are not searched."""
    from viztracer.report_builder import ReportBuilder

    text: str | None = ReportBuilder.get_source_from_filename(name)
    return redact(text) if text and user_frame([Frame(name, 1, "")]) else text


def _load(path: Path) -> Any:
    text = path.read_text(encoding="utf-8", errors="replace")
    try:
        trace = json.loads(text, strict=False)
    except ValueError:  # the dump does not escape the names of functions and types
        escaped = _RAW_NAME.sub(lambda match: match[1] + json.dumps(match[2]), text)
        trace = json.loads(escaped, strict=False)
    if trace["viztracer_metadata"].get("overflow"):
        process = trace["traceEvents"][0]
        process["args"]["name"] += f" ({_OVERFLOW})"
    return trace


def _childrens_dumps(folder: Path) -> list[Path]:
    """Wait for the child processes' dumps, and return them. One that is stuck, or has called `exec`, is left out."""
    deadline = time.monotonic() + _WAIT_FOR_CHILDREN
    while _is_any_child_writing(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    return sorted(folder.glob("*.json"))


def _is_any_child_writing(folder: Path) -> bool:
    return any(is_alive(int(path.stem)) for path in folder.glob("*.part"))
