"""Sharing Python's profile hook with torch's profiler, which takes it to record stacks. It imports no torch."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from fkat_core import Run, StandAside, Window
from fkat_core.toolkit import wrap
from fkat_torch import versions


def stand_aside_if_unsafe(run: Run, window: Window) -> None:
    """Skip a window that nobody asked for, if holding the hook could make the job's own profiler fail."""
    if window.is_asked_for or "torch" not in sys.modules:
        return
    if versions.profiler_bears_a_stray_return():
        return
    run.budget.leave_out(
        f"its default window, which on this torch could break the job's own profiler. "
        f"`fkat profile {window.plugin}` records one."
    )
    raise StandAside("")


def before_torch_takes_it(
    function: Callable[[], object],
) -> contextlib.AbstractContextManager[object]:
    """Return a context in which `function` is called just before torch's profiler takes Python's profile hook."""
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler is None:
        return contextlib.nullcontext()

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and args[0].with_stack:
            function()

    return wrap(profiler.profile, "_start_trace", before)
