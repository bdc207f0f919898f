"""Hears on which threads a model is called, however short and rare the calls are."""

import contextlib
import sys
from collections.abc import Callable
from threading import get_ident

import torch

from fkat_core.toolkit import never_compiled, patch
from fkat_torch.dynamo import has_compiled_code
from fkat_torch.patching import wrap

_ASKED_BY_COMPILED_CODE = "_is_skip_guard_eval_unsafe_stance"  # at each call, before anything is compiled


class CallListener:
    """Patches each way of calling a model, to note the calling thread.

    Compiled code may notice the patch on `Module`, so that patch is left out in a job that has any.
    """

    def __init__(self) -> None:
        self._callers: set[int] = set()
        self._on_modules = contextlib.ExitStack()
        self._on_functions = wrap(torch.autograd, "_engine_run_backward", self._backward_begins)
        self._hears_compiled_code = False
        self._listen_to_compiled_code()
        if not has_compiled_code():
            stand_in = _NoneThatNotifies(self._note_caller)
            self._on_modules = patch(torch.nn.Module, "_compiled_call_impl", stand_in)

    def take_callers(self) -> set[int]:
        """The threads that have called a model since this was last asked."""
        self._listen_to_compiled_code()
        callers = set(self._callers)
        self._callers -= callers
        return callers

    def close(self) -> None:
        self._on_modules.close()
        self._on_functions.close()

    def _listen_to_compiled_code(self) -> None:
        """Patch Dynamo to notice calls of compiled code, as soon as the job has imported it."""
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        if not self._hears_compiled_code and hasattr(dynamo, _ASKED_BY_COMPILED_CODE):
            self._hears_compiled_code = True
            wrapped = wrap(dynamo, _ASKED_BY_COMPILED_CODE, self._compiled_code_begins)
            self._on_functions.enter_context(wrapped)

    def _backward_begins(self, args: object, kwargs: object) -> None:
        self._note_caller()

    def _compiled_code_begins(self, args: object, kwargs: object) -> None:
        self._on_modules.close()
        self._note_caller()

    def _note_caller(self) -> None:
        self._callers.add(get_ident())


class _NoneThatNotifies:
    """Replaces an attribute that each call of a module reads first. It still reads as None, and calls `notify`."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify

    @never_compiled
    def __get__(self, module: object, owner: type | None = None) -> None:
        if module is not None:
            self._notify()
