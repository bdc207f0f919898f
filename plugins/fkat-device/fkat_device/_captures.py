"""Keeps our threads away from the device while the job captures a graph, which one query would break."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

from fkat_torch.patching import Args, Kwargs, has_raised, wrap

_GRAPH_CLASSES = ("CUDAGraph", "XPUGraph")
_PATIENCE = 1.0
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Captures:
    """Knows which graphs are being captured, and makes captures and our queries take turns."""

    def __init__(self, module: Any) -> None:
        self.open: set[int] = set()
        """The ids of the graphs that any thread is capturing."""
        self._querying = threading.Lock()
        self._thread = threading.local()
        self._thread.is_prepared = True  # the job's own thread keeps its capture mode
        self._undo = contextlib.ExitStack()
        for name in _GRAPH_CLASSES:
            graph = getattr(module, name, None)
            if graph is None:
                continue
            self._undo.enter_context(wrap(graph, "capture_begin", self._beginning, self._begun))
            self._undo.enter_context(wrap(graph, "capture_end", after=self._ended))

    def close(self) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def held_off(self) -> Iterator[bool]:
        """Keep graph captures from beginning, and yield whether the device may be queried. For our own threads."""
        if not vars(self._thread):
            self._thread.is_prepared = True
            _spare_native_captures()
        with self._querying:
            yield not self.open

    def _beginning(self, args: Args, kwargs: Kwargs) -> int:
        graph = id(args[0])
        self.open.add(graph)
        if self._querying.acquire(timeout=_PATIENCE):  # a query that is under way ends first
            self._querying.release()
        return graph

    def _begun(self, graph: int, outcome: object) -> None:
        if has_raised(outcome):
            self.open.discard(graph)

    def _ended(self, args: Args, outcome: object) -> None:
        self.open.discard(id(args[0]))


def _spare_native_captures() -> None:
    """Tell CUDA that this thread's calls concern no other thread's capture, as a library may capture without torch."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
