"""One plugin of a run, behind a guard so that its failures stay its own."""

import contextvars
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import pluggy

from fkat_core import hookspecs
from fkat_core._plugins.loading import Loaded, hook_functions
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._text.messages import NoDestination, StandAside, describe, say, unknown
from fkat_core._window import Window

SINK_HOOKS = frozenset(
    [
        "publish_metrics",
        "publish_artifact",
        "publish_tags",
        "publish_finding",
        "publish_withdrawal",
        "flush_sink",
        "read_tags",
    ]
)
_ON_THE_SINKS_THREAD = SINK_HOOKS | {"on_crash", "on_recover", "on_finish"}

calling: contextvars.ContextVar["Plugin | None"] = contextvars.ContextVar("fkat_plugin", default=None)
"""The plugin whose code is running, to which artifacts and timers are credited."""


class Complaints(Protocol):
    """Where warnings and plugins' errors go. In a run, that is its writer."""

    def warn(self, message: str) -> None: ...

    def blame(self, plugin: str, message: str, error: BaseException | None = None) -> None: ...


class ShownComplaints:
    """Shows the plugins' complaints, where there is no record to keep them in. A failure has this `consequence`."""

    def __init__(self, consequence: str = "") -> None:
        self._consequence = consequence

    def warn(self, message: str) -> None:
        say(message)

    def blame(self, plugin: str, message: str, error: BaseException | None = None) -> None:
        say(f"{plugin}: {message}.{self._consequence}")


class _Hook(NamedTuple):
    """A plugin's implementation of one hook."""

    function: Callable[..., Any]
    arguments: tuple[str, ...]
    marks: pluggy.HookimplOpts


class Plugin:
    """An instance of a plugin. `offered` are the arguments that every call of a hook can have, such as `run`."""

    def __init__(self, loaded: Loaded, complaints: Complaints, offered: Mapping[str, object]) -> None:
        self.name = loaded.name
        self.loaded = loaded
        self.is_sink = bool(loaded.hooks & SINK_HOOKS)
        self.active = True
        self.failed = False
        self.is_dormant = False  # a sink that may yet get a destination
        self._complaints = complaints
        self._offered = offered

        instance = loaded.instantiate()
        exclusive = getattr(instance, "exclusive", None)
        self.exclusive: Iterable[str] | None = [exclusive] if isinstance(exclusive, str) else exclusive
        self.is_tracker = bool(getattr(instance, "is_tracker", False))
        self.has_destination = bool(getattr(instance, "has_destination", True))
        self._hooks = {
            name: _Hook(function, _arguments(name, function, marks), marks)
            for name, (function, marks) in hook_functions(instance).items()
        }

    @property
    def is_profiler(self) -> bool:
        return self.exclusive is not None

    def implements(self, hook: str) -> bool:
        return hook in self._hooks

    def call(self, hook: str, **arguments: object) -> Any:
        """Call a hook with no guard, for callers that deal with failure themselves."""
        if hook not in self._hooks:
            return None
        implementation = self._hooks[hook]
        available = {**self._offered, **arguments}
        token = calling.set(self)
        try:
            return implementation.function(*[available[name] for name in implementation.arguments])
        finally:
            calling.reset(token)

    def guard(self, where: str, function: Callable[..., Any], *arguments: object) -> Any:
        """Run some of this plugin's code. If it raises, the plugin is disabled and the result is None."""
        token = calling.set(self)
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            self.handle(where, error)
            return None
        finally:
            calling.reset(token)

    def handle(self, where: str, error: BaseException) -> None:
        """Deal with what the plugin has raised."""
        if isinstance(error, StandAside):
            self._stand_aside(where, error)
            return
        reraise_if_from_handler(error)
        self.active = False
        self.failed = True
        disable(self._complaints, self.name, error, f"in {where}")

    def _stand_aside(self, where: str, reason: StandAside) -> None:
        if where == "on_start":
            self.active = False
            self.is_dormant = self.is_sink and isinstance(reason, NoDestination)
        if str(reason):
            self._complaints.warn(f"{self.name}: {reason}")

    def open_window(self, window: Window) -> AbstractContextManager[object] | None:
        """Call `on_schedule_fire`. Returns the plugin's context manager, already entered, or None if it gives none."""

        def fire() -> Any:
            context = self.call("on_schedule_fire", window=window)
            if context is not None:
                context.__enter__()
            return context

        context: AbstractContextManager[object] | None = self.guard("on_schedule_fire", fire)
        return context

    def wake(self) -> bool:
        """Call `on_start` again for a sink that had no destination. True if it has started now."""

        def start() -> None:
            self.call("on_start")
            self.active = True

        self.is_dormant = False
        self.guard("on_start", start)
        return self.active

    def bound(self, hook: str, offered: tuple[str, ...]) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
        """The hook's function, and one that picks a tuple of its arguments from all of the hook's."""
        implementation = self._hooks[hook]
        places = [offered.index(name) for name in implementation.arguments]
        if len(places) > 1:
            return implementation.function, operator.itemgetter(*places)
        # Given one index, itemgetter would return no tuple.
        part = slice(places[0], places[0] + 1) if places else slice(0)
        return implementation.function, operator.itemgetter(part)

    def guarded_hooks(self, relay: pluggy.HookRelay) -> types.ModuleType:
        """What pluggy calls in this plugin's place: the same hooks, unable to raise."""
        specs = {name: caller.spec for name, caller in vars(relay).items() if caller.spec}
        guarded = types.ModuleType(self.name)
        for name, implementation in self._hooks.items():
            if name not in specs:
                if implementation.marks.get("optionalhook"):
                    continue
                raise ValueError(unknown("hook", name, specs))
            spec = specs[name]
            for argument in implementation.arguments:
                if argument not in spec.argnames:
                    raise ValueError(f"{name}: {unknown('argument', argument, spec.argnames)}")
            if not (self.is_sink and name in _ON_THE_SINKS_THREAD):
                setattr(guarded, name, self._guarded(name, spec.function, spec.argnames))
        return guarded

    def _guarded(self, hook: str, spec: Callable[..., Any], offered: tuple[str, ...]) -> Callable[..., Any]:
        function, pick = self.bound(hook, offered)
        marks = self._hooks[hook].marks

        @hookspecs.hookimpl(tryfirst=marks["tryfirst"], trylast=marks["trylast"])
        @functools.wraps(spec)  # so that pluggy passes all of the hook's arguments
        def guarded(*arguments: object) -> Any:
            # A plugin that failed still gets to remove what it has installed.
            if self.active or (self.failed and hook == "on_finish"):
                return self.guard(hook, function, *pick(arguments))
            return None

        return guarded


def caller_of(service: str) -> Plugin:
    """The plugin that is calling this method of `Run`."""
    plugin = calling.get()
    if plugin is None:
        raise RuntimeError(f"run.{service} is for plugins, and is called from one of their hooks")
    return plugin


def behind_callers_guard(service: str, function: Callable[[], object]) -> Callable[[], None]:
    """Wrap a function to run later behind the calling plugin's guard. It is skipped once that plugin is inactive."""
    plugin = caller_of(service)

    def guarded() -> None:
        if plugin.active:
            plugin.guard(f"run.{service}", function)

    return guarded


def disable(complaints: Complaints, name: str, error: BaseException, when: str) -> None:
    complaints.blame(name, f"disabled after an error {when}: {describe(error)}", error)


def _arguments(hook: str, function: Callable[..., Any], marks: pluggy.HookimplOpts) -> tuple[str, ...]:
    """The names of a hook implementation's positional parameters. Raises ValueError for one that we cannot call."""
    if marks.get("wrapper") or marks.get("hookwrapper"):
        raise ValueError(f"{hook} is a hook wrapper, which cannot be isolated from other plugins")
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
        elif parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            raise ValueError(f'{hook} must not take "{parameter.name}" by keyword only')
    return tuple(names)
