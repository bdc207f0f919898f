"""Lets a profiler of the job's start during our window, as it could if we were not there.

From Python 3.12 on, a profiler has to claim the one profiler's place in `sys.monitoring`, and cProfile raises if
VizTracer has it. And on any Python, only one VizTracer can record at a time.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import viztracer

from fkat_core.toolkit import patch

_TOOL = "viztracer"  # its name in sys.monitoring
_monitoring: Any = getattr(sys, "monitoring", None)


def when_another_starts(tracer: object, give_way: Callable[[], object]) -> contextlib.ExitStack:
    """Until the result is closed, `give_way` is called just before a profiler other than `tracer` starts."""
    start = viztracer.VizTracer.start

    @functools.wraps(start)
    def start_alone(self: object) -> None:
        if self is not tracer:
            give_way()
        start(self)

    undo = patch(viztracer.VizTracer, "start", start_alone)
    if _monitoring is not None:
        undo.enter_context(_offering_our_place(give_way))
    return undo


def forget_callbacks() -> None:
    """VizTracer leaves its callbacks in `sys.monitoring`, where the next profiler's events would reach them."""
    if _monitoring is not None and _monitoring.get_tool(_monitoring.PROFILER_ID) is None:
        for event in filter(None, vars(_monitoring.events).values()):
            _monitoring.register_callback(_monitoring.PROFILER_ID, event, None)


def _offering_our_place(give_way: Callable[[], object]) -> contextlib.ExitStack:
    """Profilers that are written in C look these two functions up by name too."""
    real_use_tool_id = _monitoring.use_tool_id
    real_get_tool = _monitoring.get_tool

    @functools.wraps(real_use_tool_id)
    def use_tool_id(tool_id: int, name: str, /) -> None:
        if tool_id == _monitoring.PROFILER_ID and name != _TOOL:
            give_way()
        real_use_tool_id(tool_id, name)

    @functools.wraps(real_get_tool)
    def get_tool(tool_id: int, /) -> object:
        name = real_get_tool(tool_id)
        viztracer_asks = sys._getframe(1).f_globals.get("__package__") == _TOOL
        return None if name == _TOOL and not viztracer_asks else name

    undo = patch(_monitoring, "use_tool_id", use_tool_id)
    undo.enter_context(patch(_monitoring, "get_tool", get_tool))
    return undo
