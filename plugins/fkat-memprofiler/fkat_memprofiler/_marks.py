"""How a script names the functions and blocks that get snapshots."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast, overload

F = TypeVar("F", bound=Callable[..., Any])

listeners: list[Callable[[str], contextlib.AbstractContextManager[object]]] = []
"""A function from each open run's plugin, which takes snapshots around a named block. Only the last is called."""
_entered = threading.local()


class Mark:
    """A name for some code. It is used as a decorator or in a `with` statement."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if not _is_compiling():
            block = listeners[-1](self._name) if listeners else contextlib.nullcontext()
            block.__enter__()
            vars(_entered).setdefault("blocks", []).append(block)

    def __exit__(
        self,
        kind: object,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if _is_compiling():
            return
        blocks = vars(_entered).get("blocks")
        if blocks:
            blocks.pop().__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        name = self._name

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or not listeners:
                return function(*args, **kwargs)
            with listeners[-1](name):
                return function(*args, **kwargs)

        return cast(F, marked)


@overload
def profiled(target: str) -> Mark: ...
@overload
def profiled(target: F) -> F: ...
def profiled(target: str | F) -> Mark | F:
    """Take memory snapshots around a function or a block. It does nothing while the plugin is off.

    Write `@profiled`, `@profiled("name")` or `with profiled("name"):`.
    """
    if isinstance(target, str):
        return Mark(target)
    if not callable(target):
        raise TypeError(f"profiled takes a function or a name, not {target!r}")
    return Mark(getattr(target, "__name__", type(target).__name__))(target)


def _is_compiling() -> bool:
    """Whether Dynamo is tracing. Callers check it first, so that Dynamo neither traces our state nor guards on it."""
    return "torch.compiler" in sys.modules and bool(sys.modules["torch.compiler"].is_compiling())
