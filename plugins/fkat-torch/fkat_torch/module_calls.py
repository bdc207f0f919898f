"""Hearing of every module's call for a short while, through torch's global hook."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from fkat_core.toolkit import never_compiled, reraise_if_from_handler
from fkat_torch.dynamo import giving_way


class ModuleCalls:
    """Calls `listener` with each module that runs, and its arguments, on the thread that has called `start`.

    Nothing is reported in a job that compiles, during tracing, or while torch's profiler records Python's calls, which
    ours would outnumber. If the listener raises, it is not called again.
    """

    def __init__(self, listener: Callable[[Any, tuple[Any, ...]], object]) -> None:
        self._listener = listener
        self._thread = threading.get_ident()
        self._undo: contextlib.ExitStack | None = None

    def start(self) -> None:
        """Listen until `stop`, or until the job compiles."""
        if self._undo is not None or not may_hook():
            return
        self._thread = threading.get_ident()
        self._undo = contextlib.ExitStack()
        handle = register_module_forward_pre_hook(self._before_forward)
        self._undo.callback(handle.remove)
        self._undo.enter_context(giving_way(handle.remove))

    def stop(self) -> None:
        """Stop listening. The listener itself may call this."""
        undo = self._undo
        self._undo = None
        if undo is not None:
            undo.close()

    @never_compiled
    def _before_forward(self, module: Any, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if torch._C._get_tracing_state():
            return
        if torch.autograd.profiler._is_profiler_enabled and sys.getprofile() is not None:
            return
        try:
            self._listener(module, args)
        except Exception as error:  # this is inside the job's call, where the core catches no error of ours
            reraise_if_from_handler(error)
            self.stop()


def may_hook() -> bool:
    """Whether a global hook on modules is harmless now.

    In a job that compiles it would be traced, and its removal would cost a recompilation. Before Dynamo is imported,
    which every optimizer does, we could not hear of a first compilation.
    """
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and not any(dynamo.eval_frame.cached_backends.values())
