"""Cuts segments of steps and metrics into smaller ones, for a store that cannot append.

Only the last piece is ever sent again. Where a cut falls depends on the segment's bytes alone, so a watcher or
`fkat sync` makes the same pieces as the job did, and none is ever removed or made shorter.
"""

import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

PIECE_BYTES = 16_800  # 300 step records
_PIECES = 60  # in a segment of 1 MB
_SEGMENT = re.compile(r"([a-z]+)-(\d+)\.(steps|jsonl)")


class Piece(NamedTuple):
    """A file in the mirror, and the bytes of its segment that it holds."""

    name: str
    start: int
    end: int


def is_segment(name: str) -> bool:
    return _SEGMENT.fullmatch(name) is not None


def cut(segment: Path, size: int) -> list[Piece]:
    """The pieces of the segment's first `size` bytes."""
    match = _SEGMENT.fullmatch(segment.name)
    assert match
    kind, number, extension = match.groups()
    starts = list(range(0, size, PIECE_BYTES))[:_PIECES]
    if extension == "jsonl":
        starts[1:] = _next_line_starts(segment, starts[1:], size)
    bounds = itertools.pairwise([*starts, size])
    return [
        Piece(f"{kind}-{index:06}.{extension}", start, end)
        for index, (start, end) in enumerate(bounds, _first_piece(int(number)))
        if start < end
    ]


def _next_line_starts(segment: Path, offsets: list[int], size: int) -> list[int]:
    """For each offset, the start of the first line at or after it."""
    starts = []
    with segment.open("rb") as file:
        for offset in offsets:
            file.seek(offset - 1)
            file.readline()
            starts.append(min(file.tell(), size))
    return starts


def renumber_state(text: str) -> str:
    """Rewrite state.json's pointer into the metrics, so that it names a piece and not a segment.

    It may then point to an earlier line, from which a reader gets the same last values.
    """
    state = json.loads(text)
    index, offset = state["read_on"]
    if index:
        state["read_on"] = [_first_piece(index), offset if offset <= PIECE_BYTES else 0]
    return json.dumps(state, separators=(",", ":")) + "\n"


def _first_piece(index: int) -> int:
    return (index - 1) * _PIECES + 1
