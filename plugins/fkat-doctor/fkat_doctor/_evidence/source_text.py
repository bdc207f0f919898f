"""What the source around a line says about it. A stack that was read from outside has only files and line numbers.

Blocks are found by their indentation, as the parser prints warnings and is not safe beside the job's threads.
"""

import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fkat_core import Frame

_OPENS_BLOCK = re.compile(
    r"\s*(?:async )?(def|class|for|while|if|elif|else|with|try|except|finally|match|case)\b",
)
_SLEEPS = re.compile(r"\s*(time\.)?sleep\(")
_YIELDS = re.compile(r"^[^#\"'\n]*\byield\b", re.MULTILINE)


class Lines(NamedTuple):
    """Consecutive lines of a file, from `first` to `last` inclusive."""

    file: str
    first: int
    last: int

    @property
    def text(self) -> str:
        return "".join(linecache.getlines(self.file)[self.first - 1 : self.last])

    def hold_any(self, frames: Iterable[Frame]) -> bool:
        in_this_file = (frame for frame in frames if frame.file == self.file)
        return any(self.first <= frame.line <= self.last for frame in in_this_file)


def code_at(frame: Frame) -> str:
    """The line, without its comment."""
    return linecache.getline(frame.file, frame.line).partition("#")[0]


@functools.lru_cache(maxsize=1024)
def block_around(frame: Frame, *keywords: str) -> Lines | None:
    """Return the innermost block around the line that begins with one of the keywords, or None.

    The search stops at the frame's own function, unless it is for a `class`.
    """
    lines = linecache.getlines(frame.file)
    for number, keyword in _headers_above(lines, frame.line):
        if keyword in keywords:
            return Lines(frame.file, number, _last_line_of_block(lines, number))
        if keyword == "def" and "class" not in keywords:
            break
    return None


def sleeps(frame: Frame) -> bool:
    return _SLEEPS.match(code_at(frame)) is not None


@functools.lru_cache(maxsize=4096)
def is_in_generator(frame: Frame) -> bool:
    function = block_around(frame, "def")
    return function is not None and _YIELDS.search(function.text) is not None


def _headers_above(lines: list[str], number: int) -> Iterator[tuple[int, str]]:
    """The line and keyword of each block that holds this line, innermost first."""
    if not 0 < number <= len(lines):
        return
    depth = _indentation(lines[number - 1]) + 1
    for above in range(number, 0, -1):
        line = lines[above - 1]
        if _is_code(line) and _indentation(line) < depth:
            depth = _indentation(line)
            header = _OPENS_BLOCK.match(line)
            if header:
                yield above, header[1]


def _last_line_of_block(lines: list[str], header: int) -> int:
    depth = _indentation(lines[header - 1])
    for index in range(header, len(lines)):
        if _is_code(lines[index]) and _indentation(lines[index]) <= depth:
            return index
    return len(lines)


def _is_code(line: str) -> bool:
    """Whether the line can end a block. A closing bracket cannot, though it may stand as far left as its statement."""
    return line.lstrip()[:1] not in ("", "#", ")", "]", "}")


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
