"""Lets a profiler of the job's start during our window, as it could if we were not there.

From Python 3.12 on, a profiler has to claim the one profiler's place in `sys.monitoring`, and cProfile raises if
VizTracer has it. And on any Python, only one VizTracer can record at a time.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import viztracer

from fkat_core.toolkit import Result, wrap
from fkat_torch import profile_hook

_TOOL = "viztracer"  # its name in sys.monitoring
_monitoring: Any = getattr(sys, "monitoring", None)


def when_another_starts(tracer: object, give_way: Callable[[], object]) -> contextlib.ExitStack:
    """Until the result is closed, `give_way` is called just before a profiler other than `tracer` starts."""

    def before_start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and args[0] is not tracer:
            give_way()

    undo = wrap(viztracer.VizTracer, "start", before_start)
    if _monitoring is None:
        undo.enter_context(profile_hook.before_torch_takes_it(give_way))
    else:
        undo.enter_context(_offering_our_place(give_way))
    return undo


def forget_callbacks() -> None:
    """Remove the callbacks that VizTracer leaves in `sys.monitoring`, which would get the next profiler's events."""
    if _monitoring is not None and _monitoring.get_tool(_monitoring.PROFILER_ID) is None:
        for event in filter(None, vars(_monitoring.events).values()):
            _monitoring.register_callback(_monitoring.PROFILER_ID, event, None)


def _offering_our_place(give_way: Callable[[], object]) -> contextlib.ExitStack:
    """Make the profiler's place in `sys.monitoring` look free to others, and call `give_way` before one claims it.

    Profilers that are written in C look the two wrapped functions up by name too.
    """

    def before_claiming(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args[:1] == (_monitoring.PROFILER_ID,) and args[1:] != (_TOOL,):
            give_way()

    def unless_viztracer_asks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
        caller = sys._getframe(2)  # beyond the wrapper's own frame
        return None if caller.f_globals.get("__package__") == _TOOL else True

    def call_it_free(_: object, holder: object) -> Result | None:
        return Result(None) if holder == _TOOL else None

    undo = wrap(_monitoring, "use_tool_id", before_claiming)
    undo.enter_context(wrap(_monitoring, "get_tool", unless_viztracer_asks, call_it_free))
    return undo
