"""Warms up CUPTI, NVIDIA's tracing library, before a window, and detaches it afterwards.

While CUPTI stays attached every kernel launch is slower. Kineto detaches it only if TEARDOWN_CUPTI is 1, on a thread
that waits for some later CUDA call. That thread then reads the variable again, and attaches CUPTI anew if it has
gone, which crashes jobs with CUDA graphs. So the variable stays until the thread has ended.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

from fkat_core.toolkit import is_capturing

_VARIABLE = "TEARDOWN_CUPTI"
_SAFE_FROM = (12, 6)  # earlier versions crash in jobs that use CUDA graphs, which we cannot rule out
_PATIENCE = 1.0


class Cupti:
    """Attaches and detaches CUPTI, the NVIDIA library through which torch's profiler sees kernels."""

    def __init__(self, may_detach: bool) -> None:
        version = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
        self._may_detach = may_detach and version >= _SAFE_FROM and bool(_threads())
        self._has_detached = False
        self._is_variable_ours = False
        self._teardown_threads: set[str] = set()  # the threads that appeared during the stop
        self._device: Any = None

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        """Goes around the profiler's preparation. Kineto restores what it has detached only if the variable is set."""
        self.settle()
        if self._has_detached:
            self._set_variable()
        try:
            yield
        finally:
            self._unset_variable()

    def warm_up(self, device: Any) -> None:
        """Run a kernel between prepare and start, so that its set-up and older steps stay out of the trace."""
        torch.zeros(1, device=device or "cuda")
        torch.cuda.synchronize(device)

    @contextlib.contextmanager
    def detaching(self, device: Any) -> Iterator[None]:
        """Goes around the profiler's stop. It awaits the teardown, which must not fall into a CUDA graph's capture."""
        if not (self._may_detach and self._set_variable()):
            yield
            return
        before = _threads()
        try:
            yield
        finally:
            self._has_detached = True
            self._teardown_threads = _threads() - before
            self._device = device
            if self._await_teardown():
                self._unset_variable()

    def settle(self) -> None:
        """Finish a late teardown. Another session, or exit, may crash while Kineto's thread still waits."""
        if not is_capturing():
            self._await_teardown()
            self._teardown_threads = set()  # one that is still there is not Kineto's
            self._unset_variable()

    def _await_teardown(self) -> bool:
        deadline = time.monotonic() + _PATIENCE
        while self._teardown_threads and self._teardown_threads & _threads():
            if time.monotonic() > deadline:
                return False
            with contextlib.suppress(RuntimeError):  # after a crash, CUDA repeats its error
                torch.cuda.current_stream(self._device).query()
            time.sleep(0.005)
        self._teardown_threads = set()
        return True

    def _set_variable(self) -> bool:
        """Set TEARDOWN_CUPTI. Return False, and leave it, if the user has set it or torch has for CUDA graphs."""
        if _VARIABLE not in os.environ:
            os.environ[_VARIABLE] = "1"
            self._is_variable_ours = True
        return self._is_variable_ours

    def _unset_variable(self) -> None:
        if self._is_variable_ours and os.environ.get(_VARIABLE) == "1":
            del os.environ[_VARIABLE]
        self._is_variable_ours = False


def _threads() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()
