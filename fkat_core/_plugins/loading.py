"""From a plugin's entry point to an object with validated options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import pluggy

from fkat_core._builtin import built_in_plugins
from fkat_core._plugins.discovery import Candidate
from fkat_core._plugins.options import Bytes, Ranks, Setting, build, option, plain
from fkat_core._plugins.settings import Given, Settings
from fkat_core._text.messages import SettingsError, unknown
from fkat_core._text.secrets import HIDDEN, redact_value
from fkat_core.schedule import Cycle, Never, Schedule

EARLY_WINDOW = Cycle(wait=1, active=2, repeat=1)


@attrs.frozen
class ScheduleOptions:
    """The options that the core adds to every plugin that implements `on_schedule_fire`."""

    schedule: Schedule = option(EARLY_WINDOW, "When it fires")
    ranks: Ranks = option(None, "The ranks that follow the schedule; by default all")


@attrs.frozen
class WindowOptions(ScheduleOptions):
    """The schedule's options, and those that the core adds to plugins that record windows."""

    continuous: bool = option(False, "Record all the time, and cut a report whenever the schedule fires")
    max_steps: int = option(100, "A window is closed after this many steps", minimum=1)
    max_size: Bytes = option(2_000_000_000, "A window is closed once it has taken this much memory and disk")
    output_dir: Path | None = option(None, "A lasting folder that gets a copy of each report")


@attrs.frozen(eq=False)
class Loaded:
    """A plugin that has been imported and configured, and not yet instantiated."""

    name: str
    target: Any
    hooks: frozenset[str]
    options: Any
    window: WindowOptions | None
    given: Mapping[str, Setting]
    is_built_in: bool = False

    def instantiate(self) -> object:
        if not inspect.isclass(self.target):
            return self.target
        arguments = [] if self.options is None else [self.options]
        return self.target(*arguments)

    def fields(self) -> list[tuple["attrs.Attribute[Any]", object]]:
        """Each option's declaration and value."""
        found = [(field, getattr(self.options, field.name)) for field in _fields(type(self.options))]
        if self.window:
            shown = ScheduleOptions if getattr(self.target, "exclusive", None) is None else WindowOptions
            found += [(field, getattr(self.window, field.name)) for field in _fields(shown)]
        return found

    def recordable(self) -> dict[str, object]:
        """The options that were given, less any that hold a secret, for whoever reopens the run."""
        values = {field.name: plain(value) for field, value in self.fields() if field.name in self.given}
        return {name: value for name, value in values.items() if HIDDEN not in str(redact_value(value, name))}


class Imported(NamedTuple):
    """The plugins that have loaded, and the error of each that has not."""

    loaded: list[Loaded]
    broken: dict[str, BaseException]


def hook_functions(plugin: object) -> dict[str, tuple[Callable[..., Any], pluggy.HookimplOpts]]:
    """The functions marked with `hookimpl` and their marks, by hook name."""
    manager = pluggy.PluginManager("fkat")
    found = {}
    for name, member in inspect.getmembers_static(plugin):
        # Looked up statically first, because a property would run.
        is_function = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
        marks = manager.parse_hookimpl_opts(plugin, name) if is_function else None
        if marks:
            found[marks.get("specname") or name] = (getattr(plugin, name), marks)
    return found


def load_built_in(settings: Settings) -> list[Loaded]:
    plugins = built_in_plugins(settings.core.auto_metrics)
    return [attrs.evolve(configure(name, plugin, {}), is_built_in=True) for name, plugin in plugins.items()]


def import_selected(settings: Settings) -> Imported:
    return import_plugins(settings.selected, settings.given)


def import_plugins(candidates: Iterable[Candidate], given: Mapping[str, Given]) -> Imported:
    """Import and configure the plugins, and collect the errors of any that fail. A bad option raises SettingsError."""
    loaded = []
    broken: dict[str, BaseException] = {}
    for candidate in candidates:
        try:
            loaded.append(configure(candidate.name, candidate.load(), given.get(candidate.name, {})))
        except SettingsError:
            raise
        except (Exception, SystemExit) as error:
            broken[candidate.name] = error
    return Imported(loaded, broken)


def configure(name: str, target: Any, given: Mapping[str, Setting]) -> Loaded:
    """Validate a plugin's options. Raises SettingsError."""
    hooks = frozenset(hook_functions(target))
    options_class = getattr(target, "Options", None)
    is_scheduled = "on_schedule_fire" in hooks

    valid = [field.name for field in _fields(options_class)]
    if is_scheduled:
        valid += [field.name for field in _fields(WindowOptions)]
    for key, setting in given.items():
        if key not in valid:
            raise setting.name_error(unknown("option", key, valid))

    window = _window_options(target, given) if is_scheduled else None
    options = build(options_class, given) if options_class else None
    return Loaded(name, target, hooks, options, window, given)


def _window_options(target: Any, given: Mapping[str, Setting]) -> WindowOptions:
    schedule = getattr(target, "default_schedule", EARLY_WINDOW)
    if isinstance(schedule, str):
        schedule = Schedule.parse(schedule)
    options = build(WindowOptions, given, {"schedule": schedule})
    if options.continuous and "schedule" not in given:
        return attrs.evolve(options, schedule=Never())
    return options


def _fields(cls: object) -> tuple["attrs.Attribute[Any]", ...]:
    return attrs.fields(cls) if isinstance(cls, type) and attrs.has(cls) else ()
