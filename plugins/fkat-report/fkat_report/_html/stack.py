"""A stack's text in blocks, so that the page can show the user's frames and fold the libraries'."""

import re
from itertools import groupby
from typing import Literal, NamedTuple

from fkat_core import Frame, parse_stack, user_frame

_ENTRY = re.compile(r'^([ |]*)File ".*\n(?:\1  .*\n)*|^.*\n', re.MULTILINE)
_LIBRARY = re.compile(r".*(?:site|dist)-packages/([^/]+)|/lib/python\d")
_LONGEST = 50_000


class Block(NamedTuple):
    """Neighbouring lines of a stack. `label` stands for a library's frames while they are folded."""

    kind: Literal["own", "library", "text"]
    text: str
    label: str


class _Entry(NamedTuple):
    """A frame with its source, or any other line of a stack's text."""

    text: str
    frame: Frame | None


def blocks(stack: str, location: str | None) -> list[Block]:
    """Split a stack's text into blocks of the user's frames, libraries' frames and other text."""
    if not stack:
        return []
    entries = _entries(stack)
    culprit_files = {frame.file for _, frame in entries if frame and _is_at(frame, location)}

    def kind_of(entry: _Entry) -> Literal["own", "library", "text"]:
        frame = entry.frame
        if frame is None:
            return "text"
        # The stack may be from another machine, whose Python lies elsewhere.
        is_users = user_frame([frame]) and not _LIBRARY.search(frame.file)
        return "own" if is_users or frame.file in culprit_files else "library"

    found = []
    for kind, group in groupby(entries, key=kind_of):
        texts, frames = zip(*group, strict=True)
        label = _label(frames) if kind == "library" else ""
        found.append(Block(kind, "".join(texts).rstrip(), label))
    return found


def own_location(stack: str) -> str | None:
    """The location of the user's frame in the stack, for a rank that recorded a stack and no location."""
    frame = user_frame([frame for frame in parse_stack(stack) if not _LIBRARY.search(frame.file)])
    return frame.location if frame else None


def line_at(stack: str, location: str | None) -> tuple[str | None, str | None]:
    """The function and the source that the stack has for this location."""
    for text, frame in reversed(_entries(stack)):
        if frame and _is_at(frame, location):
            lines = text.splitlines()
            source = lines[1].strip() if len(lines) > 1 else None
            return frame.function, source
    return None, None


def _entries(stack: str) -> list[_Entry]:
    entries = []
    for match in _ENTRY.finditer(stack[-_LONGEST:].rstrip() + "\n"):
        frames = parse_stack(match[0])
        entries.append(_Entry(match[0], frames[0] if frames else None))
    return entries


def _is_at(frame: Frame, location: str | None) -> bool:
    if location is None:
        return False
    return f"/{frame.file}:{frame.line}".endswith(f"/{location.lstrip('/')}")


def _label(frames: tuple[Frame, ...]) -> str:
    matches = [_LIBRARY.search(frame.file) for frame in frames]
    names = dict.fromkeys(match[1] or "Python" for match in matches if match)
    libraries = ", ".join(names) or "libraries"
    count = f"{len(frames)} frames" if len(frames) > 1 else "1 frame"
    without_our_wrappers = [frame for frame in frames if "/fkat_" not in frame.file]
    last = (without_our_wrappers or frames)[-1]
    file = last.file.rpartition("/")[2]
    return f"{count} in {libraries}, down to {last.function}() in {file}:{last.line}"
