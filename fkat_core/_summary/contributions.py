"""What plugins add to the summary: keys of their own, and sections for the text and the report."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from fkat_core._plugins import discovery
from fkat_core._plugins.guard import Plugin, disable
from fkat_core._plugins.loading import Imported, import_plugins, import_selected
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.settings import load_recorded
from fkat_core._store.reader import RunFolder
from fkat_core._text.messages import SettingsError


@attrs.frozen
class _Notes:
    """Takes the plugins' complaints into the summary, as a reader writes nothing to the run folder."""

    summary: dict[str, Any]

    def warn(self, message: str) -> None:
        self.summary["warnings"].append({"message": message, "ranks": []})

    def blame(self, plugin: str, message: str, error: BaseException | None = None) -> None:
        self.summary["plugin_errors"].append({"plugin": plugin, "message": message, "ranks": []})


def load_readers(run: RunFolder, summary: dict[str, Any], arguments: Mapping[str, object]) -> Plugins:
    """Load the plugins that add to the summary. Their warnings and errors go into `summary`."""
    notes = _Notes(summary)
    loaded, broken = import_plugins(discovery.candidates(discovery.READERS), {})
    own = _plugins_of(run, arguments, notes)
    for name, error in (broken | own.broken).items():
        disable(notes, name, error, "while being imported")
    by_name = {plugin.name: plugin for plugin in loaded + own.loaded}
    return Plugins(by_name.values(), notes, {"folder": run, "summary": summary})


def add_contributions(plugins: Plugins, summary: dict[str, Any]) -> dict[str, Any]:
    for plugin in plugins.active():
        plugin.guard("summary_time", _move_time, plugin, summary)
    for plugin in plugins.active():
        plugin.guard("summary_parts", _add_parts, plugin, summary)
    for plugin in plugins.active():
        plugin.guard("summary_sections", _add_sections, plugin, summary)
    return summary


def _plugins_of(run: RunFolder, arguments: Mapping[str, object], notes: _Notes) -> Imported:
    """Import the run's plugins that add to the summary.

    The run folder only names them. What is imported is what is installed or configured here.
    """
    lead = next(iter(run.ranks.values()), None)
    if lead is None:
        return Imported([], {})
    event = lead.last_event("plugins") or {}
    names = event.get("readers")
    if not names or not isinstance(names, list):
        return Imported([], {})
    try:
        settings = load_recorded(lead, arguments, names)
        for name in sorted(set(map(str, names)) - settings.known.keys()):
            notes.warn(f"{name} adds to this summary, and is not installed here.")
        return import_selected(settings)
    except SettingsError as problem:
        notes.warn(f"the plugins' parts of this summary are missing: {problem}")
        return Imported([], {})


def _move_time(plugin: Plugin, summary: dict[str, Any]) -> None:
    """Move shares of the parts of the summary's `time` to other parts, as the plugin says."""
    time = dict(summary["time"])
    moves = []
    shares_by_part = plugin.call("summary_time") or {}
    for part, shares in shares_by_part.items():
        if min(shares.values(), default=0) < 0 or not sum(shares.values()) <= 1 + 1e-9:
            raise ValueError(f'the shares of "{part}" must lie between 0 and 1')
        for name, share in shares.items():
            seconds = float(summary["time"][part]) * share
            left = max(float(time[part]) - seconds, 0)
            gained = float(time.get(name, 0)) + seconds
            time[part] = left
            time[name] = gained
            moves.append({"from": part, "to": name, "share": share, "seconds": seconds})

    # Both are converted first, so that the summary stays as it was if either fails.
    time = _as_json(time)
    moves = _as_json(moves)
    summary["time"] = time
    summary["time_moved"] = summary["time_moved"] + moves


def _add_parts(plugin: Plugin, summary: dict[str, Any]) -> None:
    parts = _as_json(dict(plugin.call("summary_parts") or {}))
    taken = parts.keys() & summary.keys()
    if taken:
        raise ValueError(f'the summary already has the key "{min(taken)}"')
    summary.update(parts)


def _add_sections(plugin: Plugin, summary: dict[str, Any]) -> None:
    sections = plugin.call("summary_sections") or ()
    entries = [{"plugin": plugin.name, **attrs.asdict(section)} for section in sections]
    summary["sections"] += _as_json(entries)


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value), parse_constant=str)
