"""Where in the job's code its loops lie, so that a stack shows whether training has been left."""

import inspect
import sys
from collections import deque
from collections.abc import Callable
from itertools import dropwhile
from types import CodeType, FrameType
from typing import TYPE_CHECKING, NamedTuple

from fkat_torch.flow import loop_around, outwards

if TYPE_CHECKING:
    from fkat_core import Frame

_LOOPS_KEPT = 16
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Loop(NamedTuple):
    """A loop in the job's code: its function, and the `offsets` of its instructions."""

    code: CodeType
    offsets: frozenset[int]
    depth: int
    """How many calls lay between its frame and `Extent.note`."""


class Extent:
    """The loops that have trained, or have read a loader. It keeps no frame, and so none of the job's variables.

    Of loops inside each other the outermost counts, as rollouts and epochs lie between the steps of the inner one.
    But one that makes a new optimizer each time round is a sweep, or a notebook running its cells, and not training.
    """

    def __init__(self) -> None:
        self.on_new_loop: Callable[[], None] = lambda: None
        self._loops: deque[_Loop] = deque(maxlen=_LOOPS_KEPT)
        # Where the latest optimizer was made: the offset in each calling function, by the id of its code.
        self._making_of_optimizer: dict[int, int] = {}

    def note_new_optimizer(self) -> None:
        callers = outwards(sys._getframe(1))
        self._making_of_optimizer = {id(frame.f_code): frame.f_lasti for frame in callers}

    def note(self) -> None:
        """Note the loop in which the caller works on a batch.

        Every step pays for this, so a known loop costs a look at one frame.
        """
        for code, offsets, depth in self._loops:
            try:
                frame = sys._getframe(depth)
            except ValueError as error:  # the stack is not so deep
                from fkat_core.toolkit import reraise_if_from_handler

                reraise_if_from_handler(error)
                continue
            if frame.f_code is code and frame.f_lasti in offsets:
                return
        stack = _stack_of_the_job(sys._getframe(1))
        loop = self._outermost_loop(stack) or _innermost_loop(stack)
        if loop:
            self._loops.appendleft(loop)
            self.on_new_loop()

    def lines(self) -> "set[Frame]":
        """Return the lines of all the loops. There are none if one is in a coroutine, which waits on no stack."""
        from fkat_core import Frame

        loops = list(self._loops)
        if any(loop.code.co_flags & _AWAITS for loop in loops):
            return set()
        lines = set()
        for code, offsets, _ in loops:
            for start, end, line in code.co_lines():
                if line and not offsets.isdisjoint(range(start, end)):
                    lines.add(Frame(code.co_filename, line, code.co_name))
        return lines

    def is_left_by(self, thread: int) -> bool:
        """Whether that thread is outside all the loops. It is False if `lines` is empty. Another thread calls this."""
        from fkat_core import stack_of

        lines = self.lines()
        return bool(lines) and lines.isdisjoint(stack_of(thread))

    def _outermost_loop(self, stack: list[tuple[int, FrameType]]) -> _Loop | None:
        for depth, frame in stack:
            code = frame.f_code
            making_of_optimizer = self._making_of_optimizer.get(id(code))
            offsets = loop_around(code, frame.f_lasti, avoiding=making_of_optimizer)
            if offsets:
                return _Loop(code, offsets, depth)
        return None


def _innermost_loop(stack: list[tuple[int, FrameType]]) -> _Loop | None:
    """Return the loops of the innermost frame that is in any. This serves a job that makes an optimizer every step."""
    for depth, frame in reversed(stack):
        offsets = loop_around(frame.f_code, frame.f_lasti)
        if offsets:
            return _Loop(frame.f_code, offsets, depth)
    return None


def _stack_of_the_job(innermost: FrameType) -> list[tuple[int, FrameType]]:
    """Return each frame with its depth, outermost first. Frames outside the job's code, as a pool's, are left out."""
    stack = list(enumerate(outwards(innermost), start=1))
    return list(dropwhile(lambda entry: _is_a_frameworks(entry[1]), reversed(stack)))


def _is_a_frameworks(frame: FrameType) -> bool:
    from fkat_core import Frame, user_frame

    return user_frame([Frame(frame.f_code.co_filename, 0, "")]) is None
