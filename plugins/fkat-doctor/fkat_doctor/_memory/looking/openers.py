"""Which files are being left open, and the line that opens them. It listens only while their number is growing."""

import builtins
import contextlib
import io
import os
import socket
import sys
from collections import Counter
from typing import Any

from fkat_core import Frame, frames_of, user_frame
from fkat_core.toolkit import kind_of_file, open_files, reraise_if_from_handler, wrap
from fkat_doctor._memory.facts import Line, OpenFiles
from fkat_doctor._memory.looking.own_code import OwnCode

_ENOUGH = 8  # files that one line has left open
_MOST_CALLS = 20_000
_OPENS_IN_NATIVE_CODE = r"\.(File|open|connect)\(|\b(OpenSlide|VideoCapture|VideoReader)\("
_OPENING_FUNCTIONS = (
    (builtins, "open"),
    (io, "open"),
    (os, "open"),
    (os, "pipe"),
    (socket.socket, "__init__"),
)


class Openers:
    """Wraps the functions that open files, and notes the user's line for each new descriptor."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._calls = 0
        self._opened: dict[int, tuple[str, Frame]] = {}  # by descriptor
        self._last_line: dict[str, Frame] = {}  # by kind of file
        self._at_first = open_files()
        self._line: Frame | None = None
        listen: Any = wrap
        if hasattr(sys.modules.get("torch"), "compile"):
            from fkat_torch import patching

            listen = patching.wrap
        for owner, name in _OPENING_FUNCTIONS:
            self._undo.enter_context(listen(owner, name, after=self._note))

    def look(self, code: OwnCode) -> OpenFiles | None:
        """The kind of open file that has grown most since listening began, with the line that opens it."""
        now = open_files()
        if not now:
            return None
        grown = now - self._at_first
        kind, growth = (grown or now).most_common(1)[0]
        left_open: Counter[Frame] = Counter()
        for descriptor, (its_kind, opened_at) in self._opened.copy().items():
            if its_kind == kind and kind_of_file(descriptor) == kind:
                left_open[opened_at] += 1
        if left_open:
            self._line, count = left_open.most_common(1)[0]
            if count >= _ENOUGH:
                self.close()
        # A mapped file lives on under another descriptor, so its kind's last line has to do.
        line = self._line or self._last_line.get(kind)
        if line is None and growth >= _ENOUGH and "*" in kind:
            line = code.first_match(_OPENS_IN_NATIVE_CODE)
        return OpenFiles(kind, now[kind], Line.of(line) if line else None)

    def close(self) -> None:
        self._undo.close()

    def _note(self, args: tuple[Any, ...], result: Any) -> None:
        """Note the user's line for each descriptor that a call has opened. This runs inside the job's own call."""
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return
        try:
            line = user_frame(frames_of(sys._getframe()))
            if line is None:
                return
            for descriptor in _descriptors(args, result):
                kind = kind_of_file(descriptor)
                if kind:
                    self._opened[descriptor] = (kind, line)
                    self._last_line[kind] = line
        except Exception as error:
            reraise_if_from_handler(error)


def _descriptors(args: tuple[Any, ...], result: Any) -> tuple[int, ...]:
    """The descriptors that a call of one of the opening functions has made."""
    if type(result) is int:
        return (result,)
    if type(result) is tuple:
        return result
    if result is None:
        return (socket.socket.fileno(args[0]),)
    return (result.fileno(),) if type(result).__module__ == "_io" else ()
