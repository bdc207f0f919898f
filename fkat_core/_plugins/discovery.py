"""Which plugins exist and which are wanted, decided from metadata before any is imported."""

import functools
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fkat_core._plugins.options import normal
from fkat_core._text.messages import unknown

# The groups of entry points.
PLUGINS = "fkat"
BRIDGES = "fkat.bridges"
READERS = "fkat.readers"
ON_IMPORT = "fkat.on_import"


@attrs.frozen
class Candidate:
    """A plugin, bridge or reader that could be imported."""

    name: str
    load: Callable[[], Any] = attrs.field(eq=False)
    """Imports the plugin and returns its class, module or instance."""
    origin: object
    group: str = PLUGINS
    distribution: importlib.metadata.Distribution | None = attrs.field(default=None, eq=False)


def plugin_name(text: object) -> str:
    return normal(text).removeprefix("fkat_")


def entry_points(group: str) -> list[importlib.metadata.EntryPoint]:
    return [entry for entry in _scan(tuple(sys.path)) if entry.group == group]


@functools.lru_cache(maxsize=1)
def _scan(_search_path: tuple[str, ...]) -> list[importlib.metadata.EntryPoint]:
    # importlib.metadata.entry_points() parses every distribution's table, which takes 3 times as long.
    found: dict[tuple[str, str, str], importlib.metadata.EntryPoint] = {}
    for distribution in importlib.metadata.distributions():
        try:
            if "[fkat" in (distribution.read_text("entry_points.txt") or ""):
                for entry in distribution.entry_points:
                    # Several packages may want to hear of one module's import.
                    target = entry.value if entry.group == ON_IMPORT else ""
                    found.setdefault((entry.group, entry.name, target), entry)
        except (OSError, ValueError, TypeError):
            continue  # a stranger's broken metadata is not our job's problem
    return [found[key] for key in sorted(found)]


def installed() -> dict[str, Candidate]:
    return {found.name: found for group in (READERS, BRIDGES, PLUGINS) for found in candidates(group)}


def candidates(group: str) -> list[Candidate]:
    return [
        Candidate(plugin_name(entry.name), entry.load, entry.value, group, entry.dist) for entry in entry_points(group)
    ]


def has_command(name: str) -> bool:
    """Whether an installed reader provides this command. A reader's entry point is named after its main command."""
    return any(entry.name == name for entry in entry_points(READERS))


def local(name: str, target: object, base: Path | None) -> Candidate:
    """A plugin with no packaging: an object, `module:Class` or `path/to/file.py:Class`."""
    if not isinstance(target, str):
        return Candidate(plugin_name(name), lambda: target, id(target))
    where, _, attribute = target.strip().partition(":")
    path = (base or Path.cwd()) / Path(where).expanduser() if where.endswith(".py") else None
    if path and not path.is_file():
        raise ValueError(f"there is no file {path}")

    def load() -> Any:
        module = import_file(path, f"_fkat_local_{plugin_name(name)}") if path else importlib.import_module(where)
        return getattr(module, attribute) if attribute else module

    return Candidate(plugin_name(name), load, target)


def import_file(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def select(wanted: Iterable[str], known: Mapping[str, Candidate]) -> list[Candidate]:
    """The plugins that a setting such as `all`, `none`, `memray,crash` or `-memray` selects. Raises ValueError."""
    added = set()
    removed = set()
    for word in _words(wanted):
        if word.startswith("-"):
            removed.add(plugin_name(word[1:]))
        else:
            added.add(plugin_name(word.lstrip("+")))

    for name in sorted((added - {"all", "none"}) | removed):
        # It does no harm to leave out one of ours that is not installed.
        if name not in known and (name in added or name not in first_party()):
            raise ValueError(no_such_plugin(name, [*known, "all", "none"]))
    if "none" in added and len(added) > 1:
        raise ValueError('"none" contradicts the rest of the list')
    if added & removed:
        raise ValueError(f'"{min(added & removed)}" is both asked for and left out')

    wants_all = "all" in added or not added
    names = set(known) if wants_all else added & set(known)
    return [known[name] for name in sorted(names - removed) if known[name].group == PLUGINS]


def _words(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        joined = re.sub(r"^-\s+", "-", text)
        yield from re.findall(r"[^\s;]+", joined)


def no_such_plugin(name: str, known: Iterable[str]) -> str:
    if name in first_party():
        return f'the plugin "{name}" is not installed. Install fkat-{name}.'
    return unknown("plugin", name, known)


def first_party(extra: str = "all") -> set[str]:
    """The plugins that `fkat-core[extra]` installs, so that a missing one is not taken for a typo."""
    requirements: list[str] = []
    for core in importlib.metadata.distributions(name="fkat-core"):
        requirements += core.requires or []
    return set(re.findall(rf"^fkat-(\w+).*extra == .{extra}.$", "\n".join(requirements), re.MULTILINE))


def missing(extra: str) -> str:
    """The plugins of `fkat-core[extra]` that are not installed, as a list for a message."""
    return ", ".join(f"fkat-{name}" for name in sorted(first_party(extra) - installed().keys()))
