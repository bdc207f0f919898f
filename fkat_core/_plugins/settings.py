"""Where settings come from: defaults < file < environment < arguments."""

import codecs
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs

from fkat_core._plugins import discovery
from fkat_core._plugins.discovery import Candidate, plugin_name
from fkat_core._plugins.options import Bytes, Seconds, Setting, build, convert, normal, option, plain
from fkat_core._store.process import Process
from fkat_core._system.launch_folder import launch_folder
from fkat_core._text.ignoring import parse_rule
from fkat_core._text.messages import SettingsError, nearest, unknown

MAX_FILE_BYTES = 1_000_000
_PREFIX = "FKAT_"

Given = dict[str, Setting]


def _absolute(value: object) -> Path:
    path = Path(str(value)).expanduser()
    if not path.is_absolute():  # or a misspelt word would name a folder
        raise ValueError("expected auto, off or an absolute path")
    return path


def _is_folder_name(name: str) -> bool:
    has_bad_character = re.search(r"[/\\\0-\x1f]", name) is not None
    return name not in ("", ".", "..") and len(name) <= 100 and not has_bad_character


@attrs.frozen
class CoreOptions:
    """The settings that belong to no plugin."""

    plugins: tuple[str, ...] = option(("all",), "all, none, a list of names, or -name for all but that one")
    dir: Path = option(Path("fkat-runs"), "The folder that holds the run folders")
    run_id: str | None = option(None, "The run folder's name; by default a fresh one that sorts by time")
    local_plugins: dict[str, Any] = option({}, "Plugins with no packaging, as name=file.py:Class")
    report_deadline: Seconds = option(120.0, "How long exit waits for reports. If it is set, for all of them")
    exit_deadline: Seconds = option(20.0, "How long exit then waits for sinks")
    max_disk: Bytes = option(5_000_000_000, "The most that one process writes to the run folder", minimum=100_000)
    tracker_ranks: Literal["auto", "all"] = option("auto", "Whose metrics trackers get. auto: rank 0 of over 16")
    staging: Literal["auto", "off"] | Annotated[Path, _absolute] = option(
        "auto", "A local folder for the record, from which it is copied"
    )
    auto_metrics: bool = option(True, "Record the loss, the learning rate and what the framework logs")
    ignore: tuple[Annotated[str, parse_rule], ...] = option((), "Findings to keep quiet about: KIND or KIND@FILE:LINE")
    debug: bool = option(False, "Say on standard error what fkat does, with the stack of each plugin's error")

    def __attrs_post_init__(self) -> None:
        if self.run_id is not None and not _is_folder_name(self.run_id):
            raise ValueError("a run_id is one folder's name, with no slash and at most 100 characters")


_CORE_NAMES = tuple(attrs.fields_dict(CoreOptions))


@attrs.frozen
class Settings:
    """All that a run was told, and the plugins that it knows of and has selected."""

    core: CoreOptions
    core_given: Given
    given: dict[str, Given]
    """By plugin. They are validated when that plugin is imported."""
    known: dict[str, Candidate]
    selected: list[Candidate]
    warnings: list[str]


def load_settings(arguments: Mapping[str, object] | None = None, recorded: Mapping[str, Any] | None = None) -> Settings:
    """Gather the settings. `recorded` are the plugins' options from a run folder, which rank lowest."""
    environment = _environment()
    from_arguments = _from_arguments(arguments or {})
    named_file = from_arguments.pop("config", environment.pop("config", None))
    from_file = _read_file(named_file)

    core_given: Given = {}
    for layer in (from_file, environment, from_arguments):
        for name in _CORE_NAMES:
            if name in layer:
                core_given[name] = layer.pop(name)
    core = build(CoreOptions, core_given, {"dir": launch_folder() / "fkat-runs"})
    known = discovery.installed() | _local_plugins(core, core_given)
    try:
        selected = discovery.select(core.plugins, known)
    except ValueError as problem:
        raise core_given["plugins"].error(problem) from None

    given: dict[str, Given] = {name: {} for name in known}
    for name, options in (recorded or {}).items():
        if name in given:
            given[name] = {key: Setting(value, f"the run's {name}.{key}") for key, value in options.items()}
    _add_tables(given, from_file)
    warnings = _add_variables(given, environment, known)
    _add_tables(given, from_arguments)
    return Settings(core, core_given, given, known, selected, warnings)


def load_recorded(process: Process, arguments: Mapping[str, object] | None, only: Collection[str] | None) -> Settings:
    """The settings for acting on a process's record. `only` selects those of these plugins that exist here."""
    recorded = process.info.get("options")
    settings = load_settings(arguments, recorded if isinstance(recorded, dict) else None)
    if only is None:
        return settings
    return attrs.evolve(settings, selected=[found for name, found in settings.known.items() if name in only])


def where_runs_are() -> CoreOptions:
    """The core options with only `dir` and `run_id` read, so that a mistake in another does not stop a reader."""
    return _only(["dir", "run_id"], {})


def ignore_rules(arguments: Mapping[str, object]) -> tuple[str, ...]:
    """The setting `ignore` of whoever reads a run. Its rules apply in addition to those that the run recorded."""
    return _only(["ignore"], arguments).ignore


def _only(names: Collection[str], arguments: Mapping[str, object]) -> CoreOptions:
    given = _environment() | _from_arguments(arguments)
    given = _read_file(given.get("config")) | given
    return build(CoreOptions, {name: given[name] for name in names if name in given})


def _from_arguments(arguments: Mapping[str, object]) -> Given:
    named = {normal(name): value for name, value in arguments.items() if value is not None}
    return {name: Setting(value, f"the argument {name}") for name, value in named.items()}


def _environment() -> Given:
    found = {}
    for variable, value in os.environ.items():
        if not variable.upper().startswith(_PREFIX):
            continue
        value = _unquoted(value.strip("\ufeff \t\r\n"))
        if value:
            found[normal(variable[len(_PREFIX) :])] = Setting(value, variable, launch_folder())
    return found


def _unquoted(value: str) -> str:
    """The value without quotes around it, which Docker's env files and some job templates pass along."""
    quoted = re.fullmatch(r""" "([^"]*)" | '([^']*)' """, value, re.VERBOSE)
    return value[1:-1].strip() if quoted else value


def _find_file(named: Setting | None) -> Path | None:
    if named:
        path: Path = convert(named.value, Path, named.base)
        if not path.is_file():
            raise named.error("there is no such file")
        return path
    own = launch_folder() / "fkat.toml"
    if own.is_file():
        return own
    project = launch_folder() / "pyproject.toml"
    if project.is_file() and b"fkat" in project.read_bytes().lower():
        return project
    return None


def _read_file(named: Setting | None) -> Given:
    path = _find_file(named)
    if path is None:
        return {}
    table = _parse_toml(path)
    tools = table.get("tool")
    if isinstance(tools, dict):
        table = tools.get("fkat", {})
    elif path.name == "pyproject.toml":
        return {}
    if not isinstance(table, dict):
        raise SettingsError(f"{path}: tool.fkat must be a table")

    shown = path.name if path.parent == launch_folder() else path
    values = _by_name(table, shown)
    return {name: Setting(value, f"{shown}: {name}", path.parent) for name, value in values.items()}


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a settings file may have {MAX_FILE_BYTES:,} bytes")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        if re.search(r"^[ \t\[]*(?:[\w\"'-]+ *\. *){64}", text, re.MULTILINE):
            raise RecursionError  # tomllib needs quadratic time and memory for a long dotted key
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
        plain(table)  # which refuses deep nesting
    except UnicodeDecodeError as problem:
        raise SettingsError(f"{path}: byte {problem.start} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise SettingsError(f"{path}: it is nested too deeply") from None
    except (OSError, ValueError) as problem:
        raise SettingsError(f"{path}: {problem}") from None
    return table


def _by_name(table: Mapping[Any, object], source: object) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in table.items():
        if normal(key) in found:
            raise SettingsError(f'{source}: "{key}" is given twice, in different spellings')
        found[normal(key)] = value
    return found


def _local_plugins(core: CoreOptions, core_given: Given) -> dict[str, Candidate]:
    try:
        found = [
            discovery.local(name, target, core_given["local_plugins"].base)
            for name, target in core.local_plugins.items()
        ]
    except ValueError as problem:
        raise core_given["local_plugins"].error(problem) from None
    return {candidate.name: candidate for candidate in found}


def _add_tables(given: dict[str, Given], tables: Given) -> None:
    for key, table in tables.items():
        name = plugin_name(key)
        if name not in given:
            if isinstance(table.value, Mapping) or name in discovery.first_party():
                raise SettingsError(f"{table.source}: {discovery.no_such_plugin(name, given)}")
            raise table.name_error(unknown("option", name, [*_CORE_NAMES, *given]))
        if not isinstance(table.value, Mapping):
            raise table.name_error("expected a table of this plugin's options")
        for option_name, value in _by_name(table.value, table.source).items():
            given[name][option_name] = Setting(value, f"{table.source}.{option_name}", table.base)


def _add_variables(given: dict[str, Given], environment: Given, known: Mapping[str, Candidate]) -> list[str]:
    """Hand each variable to its plugin. Returns a warning for each that is nobody's."""
    warnings = []
    for key, setting in environment.items():
        owners = [name for name in given if key.startswith(f"{name}_")]
        if any(known[name].group == discovery.PLUGINS for name in owners):  # bridges and readers have no options
            owner = max(owners, key=len)
            given[owner][key.removeprefix(f"{owner}_")] = setting
            continue
        _refuse_if_meant_for_us(key, setting, given, names_a_bridge_or_reader=bool(owners))
        # Others use the prefix too: Kubernetes sets FKAT_SERVICE_HOST if it has a service of that name.
        warnings.append(f"{setting.source} is not a setting of fkat or of an installed plugin, and is ignored.")
    return warnings


def _refuse_if_meant_for_us(
    key: str, setting: Setting, plugins: Collection[str], names_a_bridge_or_reader: bool
) -> None:
    if key in plugins:
        raise setting.name_error(f"name an option, as in {setting.source}_SCHEDULE, or select with FKAT_PLUGINS")
    meant = nearest(key, [*_CORE_NAMES, "config"], cutoff=0.75)
    if meant:
        raise setting.name_error(f"unknown variable. Did you mean {_PREFIX}{meant.upper()}?")
    if names_a_bridge_or_reader:
        return

    first_word = key.partition("_")[0]
    alike = [name for name in plugins if name[:1] == first_word[:1]]  # "service" is no slip for "device"
    is_misspelt = nearest(first_word, alike, cutoff=0.7) is not None
    if is_misspelt or first_word in discovery.first_party() or key.endswith("_schedule"):
        raise setting.name_error(discovery.no_such_plugin(first_word, plugins))
