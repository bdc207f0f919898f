"""The object that takes the place of a wrapped callable, and cannot be told from it.

This file's name matters. When `warnings` and `logging` look for a caller, they pass over frames whose file has both
"importlib" and "_bootstrap" in its name. So a warning from a wrapped function still points at the job's line.
"""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_own_attribute = object.__getattribute__
_NOT_PASSED_ON = frozenset(["__call__", "__get__", "__reduce_ex__"])


class Result(NamedTuple):
    """Returned by the `after` of `wrap`, to have the call return this `value` in place of its own.

    A call that has raised still does, unless `handles_error` is set.
    """

    value: Any
    handles_error: bool = False


class Subscriber(NamedTuple):
    """The two functions that one caller of `wrap` has given."""

    before: Callable[[Args, Kwargs], Any] | None
    after: Callable[[Any, Any], object] | None


class Target:
    """A callable that is wrapped, and those who hear of its calls."""

    def __init__(self, original: Any, exact_class: type | None) -> None:
        self.original = original
        self.exact_class = exact_class
        """If it is set, instances of subclasses get the original."""
        self.subscribers: tuple[Subscriber, ...] = ()
        self.patches = contextlib.ExitStack()


class StandIn:
    """Tells a target's subscribers of each call. Every attribute, `__class__` included, is the original's."""

    __slots__ = ("__weakref__", "target")

    def __init__(self, target: Target) -> None:
        object.__setattr__(self, "target", target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = _own_attribute(self, "target")
        waiting = []
        try:
            for before, after in target.subscribers:
                token = args if before is None else before(args, kwargs)
                if after is not None and token is not None:
                    waiting.append((after, token))
            result = target.original(*args, **kwargs)
        except BaseException as error:
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # leave this frame out
            replacement = _conclude(waiting, error) if waiting else None
            if replacement is None or not replacement.handles_error:
                raise
            return replacement.value
        replacement = _conclude(waiting, result) if waiting else None
        return result if replacement is None else replacement.value

    def __getattribute__(self, name: str) -> Any:
        if name in _NOT_PASSED_ON:
            return _own_attribute(self, name)
        return getattr(target_of(self).original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(target_of(self).original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(target_of(self).original, name)

    def __dir__(self) -> list[str]:
        return dir(target_of(self).original)

    def __repr__(self) -> str:
        return repr(target_of(self).original)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(target_of(self).original == other)

    def __hash__(self) -> int:
        return hash(target_of(self).original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        original = target_of(self).original
        if inspect.isfunction(original):  # which is pickled by its name, and copied as itself
            return original.__qualname__
        return original.__reduce_ex__(protocol)


class MethodStandIn(StandIn):
    """For a callable that becomes a method when it is read from an instance."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        target = _own_attribute(self, "target")
        if target.exact_class is not None and type(instance) is not target.exact_class:
            return types.MethodType(target.original, instance)
        return types.MethodType(self, instance)


def target_of(stand_in: StandIn) -> Target:
    target: Target = _own_attribute(stand_in, "target")
    return target


def _conclude(
    waiting: list[tuple[Callable[[Any, Any], object], Any]],
    outcome: object,
) -> Result | None:
    """Call the waiting `after` functions, last first, and return the first `Result` that one gives.

    All are called, even if one of them raises.
    """
    after, token = waiting.pop()
    try:
        answer = after(token, outcome)
    finally:
        outer_answer = _conclude(waiting, outcome) if waiting else None
    return answer if type(answer) is Result else outer_answer


WRAPPER_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    StandIn.__call__,
    StandIn.__getattribute__,
    MethodStandIn.__get__,
    _conclude,
)
"""The functions of `wrap` that run inside the job's calls, for keeping a compiler off them."""
