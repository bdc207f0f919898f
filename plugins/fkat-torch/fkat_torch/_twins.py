"""Builds a wrapper that is a real function and looks like the original, for where Dynamo accepts nothing else."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from fkat_core.toolkit import never_compiled

_TEMPLATE = """
def make(_stand_in, _original, _is_compiling, _when_traced, _leave_this_frame_out):
    def twin{parameters}:
        if False:
            {variables} = None
        if _is_compiling():
            return (_original({arguments}), _when_traced())[0]  # with no variable that the original lacks
        try:
            return _stand_in({arguments})
        except BaseException:
            _leave_this_frame_out()
            raise
    return twin
"""
_COPIED = (
    "__module__",
    "__name__",
    "__qualname__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)


def twin_of(
    stand_in: Any,
    original: types.FunctionType,
    when_traced: Callable[[], None],
) -> types.FunctionType:
    """A function that has the original's parameters, variables, file and line, and calls the stand-in."""
    code = original.__code__
    declared = inspect.signature(original, follow_wrapped=False).parameters.values()
    bare = [inspect.Parameter(parameter.name, parameter.kind) for parameter in declared]
    source = _TEMPLATE.format(
        parameters=inspect.Signature(bare),
        variables=" = ".join(code.co_varnames),
        arguments=", ".join(map(_passing_on, bare)),
    )
    namespace: dict[str, Any] = {}
    exec(source, original.__globals__, namespace)
    make = namespace["make"]
    twin: types.FunctionType = make(
        stand_in,
        original,
        is_compiling,
        when_traced,
        _leave_this_frame_out,
    )
    twin.__code__ = twin.__code__.replace(
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_flags=code.co_flags,
    )
    for name in _COPIED:
        setattr(twin, name, getattr(original, name))
    twin.__annotations__ = original.__annotations__
    return never_compiled(twin, callees=False)


def is_twin(code: types.CodeType) -> bool:
    return "_leave_this_frame_out" in code.co_freevars


def _passing_on(parameter: inspect.Parameter) -> str:
    is_by_keyword = parameter.kind is parameter.KEYWORD_ONLY
    return f"{parameter.name}={parameter.name}" if is_by_keyword else str(parameter)


def _leave_this_frame_out() -> None:
    error = sys.exception()
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
