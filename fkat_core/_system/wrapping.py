"""Runs callbacks around the calls of a function that is not ours. A function gets one wrapper, which they all share."""

import contextlib
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fkat_core._system.patches import patch
from fkat_core._system.unseen_like_importlib_bootstrap import (
    Args,
    Kwargs,
    MethodStandIn,
    StandIn,
    Subscriber,
    Target,
    target_of,
)

_disguised: weakref.WeakKeyDictionary[types.FunctionType, Target] = weakref.WeakKeyDictionary()


def wrap(
    owner: object,
    name: str,
    before: Callable[[Args, Kwargs], Any] | None = None,
    after: Callable[[Any, Any], object] | None = None,
    *,
    in_subclasses: bool = True,
    disguise: Callable[[Any, Any], types.FunctionType] | None = None,
) -> contextlib.ExitStack:
    """Hear of each call of a module's function, a class's method or an object's, until the result is closed.

    `before(args, kwargs)` comes first. Unless it returns None, `after` follows, with what it returned and the call's
    result or exception. Without `before`, `after` gets the `args`. What either raises, the caller gets.
    The latest listener hears first of a call and last of its end, and they may leave in any order.
    To `inspect`, pickle and warnings, the callable stays as it was.
    For torch's functions use `fkat_torch.patching.wrap`, which explains the last two arguments.
    """
    target = _target_behind(vars(owner).get(name))
    if target is None:
        target = _install(owner, name, in_subclasses, disguise)
    subscriber = Subscriber(before, after)
    target.subscribers = (subscriber, *target.subscribers)
    undo = contextlib.ExitStack()
    undo.callback(_unsubscribe, target, subscriber)
    return undo


def around_teardown(
    surround: Callable[[], AbstractContextManager[object]],
) -> AbstractContextManager[object]:
    """Until the result is closed, `destroy_process_group` drops the default process group inside `surround()`."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(module, "_update_default_pg"):
        return contextlib.nullcontext()

    def enter(args: Args, kwargs: Kwargs) -> contextlib.ExitStack | None:
        if args != (None,):  # a group is being made
            return None
        entered = contextlib.ExitStack()
        entered.enter_context(surround())
        return entered

    return wrap(module, "_update_default_pg", enter, lambda entered, _: entered.close())


def _target_behind(value: object) -> Target | None:
    if issubclass(type(value), StandIn):
        return target_of(value)  # type: ignore[arg-type]
    return _disguised.get(value) if type(value) is types.FunctionType else None


def _install(
    owner: object,
    name: str,
    in_subclasses: bool,
    disguise: Callable[[Any, Any], types.FunctionType] | None,
) -> Target:
    original = getattr(owner, name)
    is_on_a_class = isinstance(owner, type)
    if is_on_a_class:
        as_declared = inspect.getattr_static(owner, name)
        if isinstance(as_declared, staticmethod | classmethod):
            raise TypeError(f"{name} is a static or class method, which cannot be wrapped")
    target = Target(original, None if in_subclasses else owner)  # type: ignore[arg-type]
    becomes_a_method = is_on_a_class or inspect.isfunction(original)
    replacement: Any = MethodStandIn(target) if becomes_a_method else StandIn(target)
    if disguise is not None:
        replacement = disguise(replacement, original)
        _disguised[replacement] = target
    target.patches.enter_context(patch(owner, name, replacement))
    if inspect.ismodule(owner):
        for module, alias in _aliases(owner, original):
            target.patches.enter_context(patch(module, alias, replacement))
    return target


def _aliases(module: types.ModuleType, function: Any) -> list[tuple[types.ModuleType, str]]:
    """The function's names in this module, and its own name in related modules, as (module, name) pairs.

    All are patched, because pickle must find the same `torch.save` in `torch.serialization`.
    """
    package = module.__name__.partition(".")[0]
    home = getattr(function, "__module__", None)
    name = getattr(function, "__name__", "")
    found = [(module, alias) for alias, value in vars(module).copy().items() if value is function]
    relatives = {home, *_modules_with(name, package, len(sys.modules))}
    for other in map(sys.modules.get, relatives):  # type: ignore[arg-type]
        if other is not module and type(other) is types.ModuleType and vars(other).get(name) is function:
            found.append((other, name))
    return found


# A job has thousands of modules, so these two go through them again only after an import.


@functools.lru_cache(maxsize=64)
def _modules_with(attribute: str, package: str, modules_in_all: int) -> list[str]:
    modules = {name: sys.modules.get(name) for name in _modules_of(package, modules_in_all)}
    return [name for name, module in modules.items() if type(module) is types.ModuleType and attribute in vars(module)]


@functools.lru_cache(maxsize=8)
def _modules_of(package: str, _modules_in_all: int) -> list[str]:
    prefix = f"{package}."
    return [package, *(name for name in list(sys.modules) if name.startswith(prefix))]


def _unsubscribe(target: Target, leaving: Subscriber) -> None:
    target.subscribers = tuple(other for other in target.subscribers if other is not leaving)
    if not target.subscribers:
        target.patches.close()
