"""CUPTI's life around a window: warm before it, and gone after it.

While CUPTI stays attached every kernel launch is slower. Kineto detaches it only if TEARDOWN_CUPTI is 1, and
then from inside some later CUDA call; a session that starts, or a process that exits, before that may crash.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import torch

_VARIABLE = "TEARDOWN_CUPTI"
_SAFE_FROM = (12, 6)  # earlier versions crash in jobs that use CUDA graphs, which we cannot rule out
_DETACHING_SECONDS = 0.3


class Cupti:
    def __init__(self, may_detach: bool) -> None:
        version = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
        self._may_detach = may_detach and version >= _SAFE_FROM
        self._detached_by: float | None = None

    def warm_up(self) -> None:
        """Between prepare and start, so that the first kernel's set-up and older steps stay out of the trace."""
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def detaching(self) -> Iterator[None]:
        """Around the profiler's stop. A value that the user has set, or torch for CUDA graphs, stands."""
        if not self._may_detach or _VARIABLE in os.environ:
            yield
            return
        os.environ[_VARIABLE] = "1"
        try:
            yield
        finally:
            del os.environ[_VARIABLE]
            self._detached_by = time.monotonic() + _DETACHING_SECONDS

    def settle(self) -> None:
        """Make the CUDA call for which Kineto may still be waiting."""
        if self._detached_by is not None:
            time.sleep(max(self._detached_by - time.monotonic(), 0))
            self._detached_by = None
            with contextlib.suppress(RuntimeError):  # after a crash, CUDA repeats its error
                torch.cuda.current_stream().query()
            time.sleep(0.02)
