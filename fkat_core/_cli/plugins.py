"""`fkat plugins` and `fkat config`."""

import argparse
import inspect
import json
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fkat_core._plugins import discovery
from fkat_core._plugins.discovery import Candidate
from fkat_core._plugins.loading import configure, import_selected
from fkat_core._plugins.options import Setting, plain
from fkat_core._plugins.settings import CoreOptions, Settings, load_settings
from fkat_core._text.messages import SettingsError, describe, printable, say
from fkat_core._text.secrets import redact_value


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("plugins", help="list the plugins, or show one's options")
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.set_defaults(handler=lambda parsed: _describe(parsed.name) if parsed.name else _list())

    parser = commands.add_parser("config", help="check the settings, and show each with its source")
    parser.set_defaults(handler=_show_config)


def _list() -> int:
    settings = load_settings()
    if not settings.known:
        print("No plugin is installed. Each is a distribution of its own, such as fkat-memray.")
    width = max(map(len, settings.known), default=0)
    for name, candidate in sorted(settings.known.items()):
        state = _state_of(candidate, settings)
        print(printable(f"{name:{width}}  {state:6}  {_summary_of(candidate)}"))
    return 0


def _state_of(candidate: Candidate, settings: Settings) -> str:
    if candidate.group == discovery.BRIDGES:
        return "bridge"
    if candidate.group == discovery.READERS:
        return "reader"
    return "on" if candidate in settings.selected else "off"


def _summary_of(candidate: Candidate) -> str:
    if candidate.distribution is None:
        return f"local: {candidate.origin}"
    # Parsing the metadata properly would load the email package, which doubles this command's time.
    metadata = candidate.distribution.read_text("METADATA") or ""
    for line in metadata.splitlines():
        if line.startswith("Summary:"):
            return line.removeprefix("Summary:").strip()
    return ""


def _describe(name: str) -> int:
    settings = load_settings()
    name = discovery.plugin_name(name)
    if name not in settings.known:
        raise SettingsError(discovery.no_such_plugin(name, settings.known))
    candidate = settings.known[name]
    print(printable(f"{name}: {_summary_of(candidate)}"))
    if candidate.group != discovery.PLUGINS:
        return 0
    try:
        loaded = configure(name, candidate.load(), {})
    except Exception as error:
        say(f"{name} cannot be imported: {describe(error)}")
        return 1
    about = inspect.getdoc(loaded.target)
    if about:
        print(printable(f"\n{about}"))
    print(f"\nHooks: {', '.join(sorted(loaded.hooks))}")
    for field, value in loaded.fields():
        variable = f"FKAT_{name}_{field.name}".upper()
        explanation = textwrap.fill(field.metadata.get("help", ""), 76)
        print(printable(f"\n{variable}  (default: {_as_toml(value, field.name)})"))
        print(printable(textwrap.indent(explanation, "    ")))
    return 0


def _show_config(_: argparse.Namespace) -> int:
    settings = load_settings()
    loaded, broken = import_selected(settings)
    for message in settings.warnings:
        say(message)
    for name, error in broken.items():
        say(f"{name} cannot be imported: {describe(error)}")
    core = [(field, getattr(settings.core, field.name)) for field in attrs.fields(CoreOptions)]
    _print_table(core, settings.core_given)
    for plugin in loaded:
        print(printable(f"\n[{plugin.name}]"))
        _print_table(plugin.fields(), plugin.given)
    return 0


def _print_table(
    fields: Iterable[tuple["attrs.Attribute[Any]", object]],
    given: Mapping[str, Setting],
) -> None:
    for field, value in fields:
        name = field.name
        line = f"# {name} is not set" if value is None else f"{name} = {_as_toml(value, name)}"
        if name in given:
            line = f"{line:48}  # {given[name].source}"
        print(printable(line))


def _as_toml(value: object, name: str) -> str:
    value = redact_value(plain(value), name)
    if value is None:
        return "none"
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {_as_toml(item, key)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    return "".join(map(_showable, json.dumps(value, ensure_ascii=False)))


def _showable(character: str) -> str:
    """The character, or TOML's escape for it if the terminal lacks it. Python's own escape would not read back."""
    can_show = character.encode(sys.stdout.encoding or "utf-8", "ignore")
    return character if can_show else f"\\U{ord(character):08X}"
