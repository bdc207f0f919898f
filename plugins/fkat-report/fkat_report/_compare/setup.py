"""What differs in how two runs were started: their arguments, settings, versions and devices."""

import difflib
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core.toolkit import redact_command
from fkat_report._compare.record import Record
from fkat_report._recording import source

_ABSENT = "none"
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([+~-]{0,2}[A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)

Difference = dict[str, str]
"""A `name`, and what it is in `a` and in `b`."""


def differences(a: Record, b: Record) -> list[Difference]:
    """What differs in the command, commit, devices, options, variables and versions, where both runs recorded it."""
    found = _of_common_names(dict(_setup(a)), dict(_setup(b)))
    if _has_settings(a) and _has_settings(b):
        found += _between(_options(a), _options(b))
    variables_a = a.evidence(source.PLUGIN).get(source.VARIABLES)
    variables_b = b.evidence(source.PLUGIN).get(source.VARIABLES)
    if isinstance(variables_a, dict) and isinstance(variables_b, dict):
        found += _between(variables_a, variables_b)
    if _packages(a) and _packages(b):
        found += _between(_packages(a), _packages(b))
    return found


def changed_arguments(a: Record, b: Record) -> list[Difference]:
    """The arguments that differ. Named ones are matched by name, in any order, and the others by position."""
    if not (a.summary["command"] and b.summary["command"]):
        return []
    named_a, unnamed_a = _parse(_command(a))
    named_b, unnamed_b = _parse(_command(b))
    found = []
    matcher = difflib.SequenceMatcher(None, unnamed_a, unnamed_b)
    for change, start_a, end_a, start_b, end_b in matcher.get_opcodes():
        if change != "equal":
            before = shlex.join(unnamed_a[start_a:end_a]) or _ABSENT
            after = shlex.join(unnamed_b[start_b:end_b]) or _ABSENT
            found.append({"name": "argument" if start_a else "script", "a": before, "b": after})
    return found + _between(named_a, named_b)


def _command(record: Record) -> list[str]:
    """The run's command, redacted again, as the version that recorded it may have known fewer forms of secrets."""
    return redact_command(record.summary["command"])


def _parse(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split a command into its named arguments and its other words.

    `--lr 1`, `--lr=1` and `lr=1` have a name. A flag takes all the words up to the next name.
    """
    named: dict[str, list[str]] = {}
    unnamed: list[str] = []
    taker = unnamed
    for word in command:
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment:
            named.setdefault(assignment[1], []).append(assignment[2])
            taker = unnamed
        elif _FLAG.fullmatch(word):
            taker = named.setdefault(word, [])
        else:
            taker.append(word)
    return {name: shlex.join(values) or "given" for name, values in named.items()}, unnamed


def _setup(record: Record) -> Iterator[tuple[str, str]]:
    known = record.summary.get("provenance") or {}
    if known.get("git_commit"):
        edited = " with edits" if known.get("git_dirty") else ""
        yield "commit", str(known["git_commit"])[:10] + edited
    if record.summary["command"]:
        yield "command", shlex.join(_command(record))
    if known.get("python"):
        yield "python", str(known["python"])
    devices = known.get("devices")
    if not devices and record.device:
        devices = [record.device.get("name")]
    if devices:
        yield "devices", ", ".join(sorted(set(map(str, devices))))


def _has_settings(record: Record) -> bool:
    return bool(record.lead) and isinstance(record.lead[-1].info.get("options"), dict)


def _options(record: Record) -> dict[str, Any]:
    """The options that were given to fkat's plugins, as `PLUGIN.NAME`."""
    by_plugin = record.lead[-1].info["options"]
    return {
        f"{plugin}.{name}": value
        for plugin, options in by_plugin.items()
        if isinstance(options, dict)
        for name, value in options.items()
    }


def _packages(record: Record) -> dict[str, Any]:
    provenance = record.summary.get("provenance") or {}
    packages = provenance.get("packages") or {}
    return dict(sorted(packages.items()))


def _of_common_names(a: Mapping[str, str], b: Mapping[str, str]) -> list[Difference]:
    return [found for found in _between(a, b) if found["name"] in a and found["name"] in b]


def _between(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    return [
        {"name": name, "a": str(a.get(name, _ABSENT)), "b": str(b.get(name, _ABSENT))}
        for name in dict.fromkeys(itertools.chain(a, b))
        if a.get(name) != b.get(name)
    ]
