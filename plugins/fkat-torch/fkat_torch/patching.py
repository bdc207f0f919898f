"""Hearing of the calls of torch's functions, unseen by `torch.compile`."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from fkat_core.toolkit import WRAPPER_FUNCTIONS, never_compiled
from fkat_core.toolkit import wrap as wrap_any
from fkat_torch._twins import is_twin, twin_of

# We do not use wrapt. Under its wrappers, a compiled function that calls `model.train()` fails with "Guard failed on
# the same frame it was created", `Class.method is Class.method` is false, and a warning's location moves.

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def wrap(
    owner: object,
    name: str,
    before: Callable[[Args, Kwargs], Any] | None = None,
    after: Callable[[Any, Any], object] | None = None,
    *,
    in_subclasses: bool = True,
    is_traced: bool = False,
    when_traced: Callable[[], None] = lambda: None,
) -> contextlib.ExitStack:
    """As `toolkit.wrap`, but Dynamo neither compiles `before` and `after` nor calls them while it traces.

    Set `is_traced` for a method that Dynamo can take into a graph whole, as it can `Module.train`: its guards accept
    only a real function. If this is the method's first wrapper, Dynamo then traces `when_traced` after the method, so
    the compiled code also stores any constant that `when_traced` stores.

    Clear `in_subclasses` for a method that pybind11 lets subclasses override: pybind11 would take the wrapper for their
    override, and the two would call each other for ever.
    """

    @never_compiled
    def begin(args: Args, kwargs: Kwargs) -> Any:
        if is_compiling():
            return None
        if isinstance(owner, type) and not args:  # with no `self`, the call is about to fail
            return None
        return args if before is None else before(args, kwargs)

    @never_compiled
    def end(token: Any, outcome: Any) -> object:
        return after(token, outcome) if after else None

    _keep_dynamo_off_the_wrapper()
    disguise = functools.partial(twin_of, when_traced=when_traced) if is_traced else None
    return wrap_any(
        owner,
        name,
        begin,
        end if after else None,
        in_subclasses=in_subclasses,
        disguise=disguise,
    )


def wrap_operator(
    owner: object,
    name: str,
    before: Callable[[Args, Kwargs], Any],
    after: Callable[[Any, Any], object],
) -> contextlib.ExitStack:
    """As `wrap`, for one of the operators that torch has in C++, which TorchScript knows by their identity."""
    known = torch.jit._builtins._get_builtin_table()
    symbol = known[id(getattr(owner, name))]
    undo = wrap(owner, name, before, after)
    wrapper = id(getattr(owner, name))
    if wrapper not in known:
        known[wrapper] = symbol
        undo.callback(known.pop, wrapper)
    return undo


def has_raised(outcome: object) -> bool:
    """For `after`: whether the call ended in an exception. Unlike `isinstance`, it asks nothing of a result."""
    return issubclass(type(outcome), BaseException)


def caller() -> types.FrameType:
    """From `before` or `after`: the frame that called the wrapped function."""
    frame = sys._getframe()
    while frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if not (module.startswith("fkat_") or is_twin(frame.f_code)):
            break
        frame = frame.f_back
    return frame


@functools.cache
def _keep_dynamo_off_the_wrapper() -> None:
    """Keep Dynamo from compiling the wrapper itself. What the wrapper calls is the job's, and may be compiled."""
    for function in WRAPPER_FUNCTIONS:
        never_compiled(function, callees=False)
