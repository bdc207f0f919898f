"""Keeps out of the way of the job's own torch profiler.

Kineto holds one session. A second cancels the first, and stopping or exporting a cancelled one segfaults.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

from fkat_core.toolkit import wrap
from fkat_torch import patching
from fkat_torch.objects import ByIdentity

_STEP_COUNTER = "ProfilerStep"
# Each of torch's profilers, and emit_nvtx, calls one of these before it touches any state.
_ENTRANCES = (
    ("torch.autograd.profiler", "_prepare_profiler"),
    ("torch.autograd.profiler", "_run_on_profiler_start"),
    ("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)


def is_profiling(may_search: bool) -> bool:
    """Whether a torch profiler is in use, even one that is waiting or warming up, which torch's flags do not show.

    Telling such a profiler from one that has stopped takes a search through all objects. Without `may_search`, both
    count as in use.
    """
    if thread_has_session() or autograd_profiler._is_profiler_enabled:
        return True
    if not _has_step_counter():
        return False
    if not may_search:
        return True
    found = _profilers()
    if not found:
        return gc.get_freeze_count() > 0  # frozen objects cannot be found
    return any(_is_under_way(profiler) for profiler in found)


def thread_has_session() -> bool:
    return torch._C._autograd._profiler_enabled()


def unregistered_profiler(**arguments: Any) -> torch.profiler.profile:
    """A profiler that leaves no step counter behind, so that `is_profiling` need not search for it later."""
    had_counter = _has_step_counter()
    profiler = torch.profiler.profile(**arguments)
    if not had_counter:
        autograd_profiler.KinetoStepTracker.erase_step_count(_STEP_COUNTER)
    return profiler


@contextlib.contextmanager
def on_arrival(give_way: Callable[[], None]) -> Iterator[None]:
    """Inside this block, any profiler that starts calls `give_way` first, on its own thread."""
    with contextlib.ExitStack() as undo:
        for module, name in _ENTRANCES:
            if hasattr(sys.modules.get(module), name):
                undo.enter_context(wrap(sys.modules[module], name, lambda *_: give_way()))
        yield


class Annotations:
    """Follows the `record_function` blocks that begin in our session, so that they can be ended with it.

    A block that begins in one session and ends in another writes to freed memory.
    """

    def __init__(self) -> None:
        self._begun: ByIdentity[None] = ByIdentity()

    def following(self) -> contextlib.ExitStack:
        return patching.wrap(autograd_profiler.record_function, "__enter__", self._note)

    def end_all(self) -> None:
        """End the blocks that began in our session. Ending one twice does no harm, so its owner will not notice."""
        for annotation, _ in self._begun.items():
            if getattr(annotation, "record", None) is not None:
                autograd_profiler.record_function.__exit__(annotation, None, None, None)

    def _note(self, args: patching.Args, kwargs: patching.Kwargs) -> None:
        self._begun.set(args[0], None)


def discard_session() -> None:
    """Drop this thread's recording without a word to Kineto, whose session is no longer ours."""
    options = torch._C._autograd._ProfilerDisableOptions(True, False)  # type: ignore[attr-defined]
    torch.autograd._disable_profiler_legacy(options)  # type: ignore


def _has_step_counter() -> bool:
    """Whether torch has a step counter. Each profiler makes it, and the end of a `with` erases it, unlike `stop`."""
    return _STEP_COUNTER in autograd_profiler.KinetoStepTracker._step_dict


def _is_under_way(profiler: torch.profiler.profile) -> bool:
    session = getattr(profiler, "profiler", None)
    is_prepared = session is not None and session.entered and session.kineto_results is None
    return is_prepared or getattr(profiler, "step_rec_fn", None) is not None


def _profilers() -> list[torch.profiler.profile]:
    classes = (torch.profiler.profile, *torch.profiler.profile.__subclasses__())
    # Not isinstance, which would wake lazy proxies.
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
