"""The part that runs in a DataLoader worker. When asked, it counts the new pages that each line touches in one batch.

That finds the line of a copy on read too, which allocates nothing.
"""

import contextlib
import importlib
import json
import os
import resource
import socket
import sys
from collections import Counter
from types import FrameType
from typing import Any

from fkat_core import Frame, user_frame
from fkat_core.toolkit import wrap

_MOST_LINES_TRACED = 20_000  # some tens of milliseconds
_LINES_REPORTED = 8


def start(channel: socket.socket) -> None:
    """Tell the training process this worker's pid, and listen for its requests. No error reaches the worker."""
    with contextlib.suppress(Exception):
        _send(channel, {"pid": os.getpid()})
        # The worker's loop asks its watchdog before each batch, so nothing of ours is on the stack during one.
        watchdog = importlib.import_module("torch.utils.data._utils.worker").ManagerWatchdog
        wrap(watchdog, "is_alive", after=_PageCounter(channel).between_batches)


class _PageCounter:
    """Traces one batch when the training process asks for it, and sends back the page faults of each line."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._pages: Counter[Frame] | None = None  # while it counts
        self._line: Frame | None = None
        self._faults = 0
        self._lines_left = 0

    def between_batches(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # mostly because nobody has asked
            if self._pages is not None:
                self._report(self._pages)
            elif sys.gettrace() is None and self._channel.recv(1, socket.MSG_DONTWAIT):
                self._pages = Counter()
                self._line = None
                self._lines_left = _MOST_LINES_TRACED
                sys.settrace(self._trace)

    def _report(self, pages: Counter[Frame]) -> None:
        self._stop_tracing()
        self._pages = None
        touched = +pages  # without the lines that have none
        _send(self._channel, {"pages": touched.most_common(_LINES_REPORTED)})

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        """The trace function. Charges page faults to the user's line that ran last, with the libraries it calls."""
        self._lines_left -= 1
        if self._pages is None or self._lines_left < 0:
            self._stop_tracing()
            return None
        line = _users_line(frame)
        if line is None:
            return None
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if self._line:
            self._pages[self._line] += faults - self._faults
        self._faults = faults
        self._line = _users_line(frame.f_back) if event == "return" else line
        return self._trace

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)


def _users_line(frame: FrameType | None) -> Frame | None:
    """The frame's line, or None if it is not the user's. A comprehension or lambda takes its function's name."""
    if frame is None:
        return None
    function = frame.f_code.co_qualname.split(".<")[0].rpartition(".")[2]
    return user_frame([Frame(frame.f_code.co_filename, frame.f_lineno or 0, function)])


def _send(channel: socket.socket, message: dict[str, object]) -> None:
    channel.send(json.dumps(message).encode(), socket.MSG_DONTWAIT)
