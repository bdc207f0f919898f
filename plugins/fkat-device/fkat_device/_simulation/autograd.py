"""Runs backward passes on a thread of their own, as autograd does for each GPU."""

import _thread
import ctypes
import functools
import queue
from collections.abc import Callable
from typing import Any

import torch

from fkat_device._simulation.model import Machine

_torch: Any = torch._C
_STATE_BYTES = 4096  # several times the size of an `at::ThreadLocalState`


class _TorchState:
    """All that torch keeps for a thread, such as its modes and its profiler. Autograd hands the same to its threads.

    torch exports no destructor, so a few hundred bytes are never freed.
    """

    def __init__(self) -> None:
        self._library = ctypes.PyDLL(_torch.__file__)
        self._memory = ctypes.create_string_buffer(_STATE_BYTES)
        self._library["_ZN2at16ThreadLocalStateC1Ev"](self._memory)

    def take_on(self) -> None:
        self._library["_ZN2at16ThreadLocalState19setThreadLocalStateERKS0_"](self._memory)


class Engine(_torch._ImperativeEngine):  # type: ignore[misc]
    """Stands in for `Variable._execution_engine`. Its thread is unknown to `threading`, as autograd's are."""

    def start(self, machine: Machine) -> None:
        self._machine = machine
        self._passes: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = _thread.start_new_thread(self._serve, ())

    def stop(self) -> None:
        self._passes.put(None)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        backward = functools.partial(super().run_backward, *args, **kwargs)
        if _thread.get_ident() == self._thread or not _torch._is_multithreading_enabled():
            return backward()
        state = _TorchState()
        stream = self._machine.queue()
        results: list[Any] = []
        errors: list[BaseException] = []
        done = _torch.Future([])  # a wait for it runs no signal handler, and nor does autograd's

        def run() -> None:
            unused = _TorchState()
            state.take_on()
            self._machine.select(stream)
            try:
                results.append(backward())
            except BaseException as error:
                errors.append(error)
            unused.take_on()
            done.set_result(None)

        self._passes.put(run)
        done.wait()
        if errors:
            raise errors.pop()
        return results.pop()

    def _serve(self) -> None:
        while (run := self._passes.get()) is not None:
            run()
            del run  # which frees the autograd graph
