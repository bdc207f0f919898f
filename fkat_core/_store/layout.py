"""Names and encodings in the run folder. docs/run-folder.md describes them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

FORMAT = 1

RUN_FILE = "run.json"
ARTIFACTS = "artifacts"
RANKS = "ranks"
SUBPROCESSES = "subprocesses"
REQUESTS = ".requests"

# In each process's folder. Names with a leading dot are fkat's working files, and are never mirrored.
PROCESS_FILE = "process.json"
STATE_FILE = "state.json"
EVENTS_FILE = "events.jsonl"
STACKS_FILE = "stacks.txt"
EVIDENCE_SUFFIX = ".evidence"
METRICS = "metrics"
BETWEEN = "between"
CAPTURES = ".captures"
DELIVERED = ".delivered"
RESERVE = ".reserve"
LOOP_LINES = ".loops"

MAX_LINE_BYTES = 8_000_000


def segment_name(series: str, index: int) -> str:
    suffix = "jsonl" if series == METRICS else "steps"
    return f"{series}-{index:06}.{suffix}"


def evidence_name(plugin: str) -> str:
    return f"{plugin}{EVIDENCE_SUFFIX}"


def segment_index(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def is_segment(name: str, series: str) -> bool:
    index = name[len(series) + 1 :].partition(".")[0]
    return index.isdecimal() and name == segment_name(series, int(index))


def segments(folder: Path, series: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{series}-*") if is_segment(path.name, series))


def checked_key(key: str) -> str:
    """An artifact's key, which must stay below the artifacts folder."""
    parts = PurePosixPath(key.replace("\\", "/")).parts
    if not parts or PureWindowsPath(key).anchor or "\0" in key or ".." in parts:
        raise ValueError(f"an artifact's key is a relative path without '..', not {key!r}")
    return "/".join(parts)


def json_number(value: float) -> float | str:
    """Strict JSON has no NaN or infinity. These spellings are read back by `float`."""
    if math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode() + b"\n"


def decode(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any] | None, int]]:
    """Each complete line's object, or None if it is damaged, and the offset just past it."""
    with path.open("rb") as file:
        file.seek(offset)
        while line := file.readline(MAX_LINE_BYTES):
            is_unfinished = not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES
            if is_unfinished:
                return
            offset += len(line)
            try:
                if line.strip():
                    yield decode(line), offset
            except ValueError:
                yield None, offset
