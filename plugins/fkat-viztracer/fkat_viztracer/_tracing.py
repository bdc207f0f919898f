"""Starts and stops a VizTracer so that nothing of it stays active in between."""

import builtins
import contextlib
import re
import sys
import threading
from pathlib import Path
from typing import Any

import viztracer

from fkat_core.toolkit import move_redacted, start_thread
from fkat_viztracer import _giving_way

_GLOBAL = "__viz_tracer__"  # where viztracer.get_tracer looks
# Most events are calls with nothing but a function's name, and searching them for secrets would be slow.
_PLAIN_CALL = re.compile(rb'\{"pid":\d++,"tid":\d++,"ts":[\d.]++,"ph":"X","cat":"fee","dur":[\d.]++,"name":"[^"]*+"\}')

# A tracer is reused and never freed. Each takes one of a process's 1,024 pthread keys for good, threads that it has
# seen write into it when they end, and freeing it clears the threading module's profile hook, whoever's that is.
_tracers: list[tuple[dict[str, Any], Any]] = []


class _Tracer(viztracer.VizTracer):  # type: ignore[misc]
    """A VizTracer that removes itself if it is installed as a profile hook by `sys.setprofile`."""

    def __call__(self, *_: object) -> None:
        """Remove the hook. Python calls this if a profiler of the job's has put back what `sys.getprofile` gave it."""
        sys.setprofile(None)


def hook_is_taken() -> bool:
    if sys.getprofile() is not None:
        return True
    monitoring = getattr(sys, "monitoring", None)  # which viztracer and cProfile use from Python 3.12 on
    return bool(monitoring and monitoring.get_tool(monitoring.PROFILER_ID))


class Tracing:
    """Records one window's Python calls in a ring, which keeps the newest, and writes them to a file."""

    def __init__(self, arguments: dict[str, Any], threads: bool) -> None:
        self.arguments = arguments
        self._threads = threads and not hasattr(sys, "monitoring")
        self._thread_hook: Any = threading.getprofile()
        self._global = vars(builtins).get(_GLOBAL)
        self._tracer = _tracer(arguments)
        self._patches = contextlib.ExitStack()
        self._has_given_way = False

    @property
    def base_time(self) -> int:
        return int(self._tracer.get_base_time())

    def start(self) -> None:
        tracer = self._tracer
        self.forget()
        tracer.log_gc = bool(self.arguments.get("log_gc"))
        if self.arguments.get("register_global", True):
            tracer.register_global()
        if self._threads:
            threading.setprofile(tracer.threadtracefunc)
        self._patches = _giving_way.when_another_starts(tracer, self._give_way)
        if not tracer.log_sparse:
            tracer.start()

    def stop(self) -> bool:
        """Stop tracing. Return False if another profiler has taken the hook meanwhile."""
        if self._has_given_way:
            return False
        self._patches.close()
        tracer = self._tracer
        hook = sys.getprofile()
        is_ours = hook is tracer or hasattr(sys, "monitoring") or not tracer.enable
        if is_ours or hook is None or tracer.log_torch:
            tracer.stop("flush_as_finish")
        else:
            # Stopping clears the calling thread's hook, which is now the other profiler's.
            start_thread("viztracer", tracer.stop, "flush_as_finish").join()
        _giving_way.forget_callbacks()
        tracer.log_gc = False
        if self._threads:
            threading.setprofile(self._thread_hook)
        if vars(builtins).get(_GLOBAL) is tracer:
            del vars(builtins)[_GLOBAL]
            if self._global is not None:
                vars(builtins)[_GLOBAL] = self._global
        return bool(is_ours)

    def _give_way(self) -> None:
        self.stop()
        self._has_given_way = True

    def forget(self) -> None:
        self._tracer.clear()
        self._tracer.reset_stack()

    def leave_torch_to_the_parent(self) -> None:
        """Let go of the torch profiler of `log_torch` in a forked child, where stopping it would crash."""
        tracer = self._tracer
        if tracer.torch_profile is not None:
            self._inherited = tracer.torch_profile  # so that it is not freed
            tracer.torch_profile = None
            tracer.log_torch = False
            sys.modules["torch"].autograd._enable_record_function(False)

    def dump(self, path: Path, torch_path: Path | None = None) -> None:
        """Write the ring without secrets, and empty it."""
        tracer = self._tracer
        raw = path.with_name(f".{path.stem}.raw")
        profile = tracer.torch_profile
        tracer.torch_profile = None
        if profile is not None and torch_path:
            profile.export_chrome_trace(str(torch_path))
            move_redacted(torch_path.rename(raw), torch_path)
        if self.arguments.get("plugins"):  # they expect parsed data
            tracer.parsed = False
            with raw.open("w", encoding="utf-8") as file:
                tracer.save(file, file_info=False)
            tracer.data = {}
        else:
            tracer.dump(str(raw), sanitize_function_name=True)
        move_redacted(raw, path, skip=_PLAIN_CALL)


def _tracer(arguments: dict[str, Any]) -> Any:
    for known, tracer in _tracers:
        if known == arguments:
            return tracer
    thread_hook: Any = threading.getprofile()
    try:
        tracer = _Tracer(**{**arguments, "register_global": False, "log_gc": False})
    finally:  # merely making one installs both hooks
        sys.setprofile(None)
        threading.setprofile(thread_hook)
    _tracers.append((arguments, tracer))
    return tracer
