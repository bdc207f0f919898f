"""What ran, and where: enough to run it again."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core import RunFolder

_FRAMEWORKS = (
    "torch",
    "lightning",
    "pytorch-lightning",
    "transformers",
    "accelerate",
    "deepspeed",
    "numpy",
    "fkat-core",
)
_MAX_HOSTS = 8


def command(run: RunFolder, summary: Mapping[str, Any]) -> str:
    """The command that started the job, with its launcher if that was recorded."""
    words = _described(run).get("launched_as")
    if not words or not isinstance(words, list):
        words = summary["command"]
    return shlex.join(map(str, words))


def facts(run: RunFolder, summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    described = _described(run)
    provenance = summary["provenance"] or {}
    packages = provenance.get("packages", {})
    launched_as = command(run, summary)
    script = shlex.join(summary["command"])
    settings = "\n".join(_settings(described))
    if not settings and "settings" in described:
        settings = "the defaults"
    frameworks = [f"{name} {packages[name]}" for name in _FRAMEWORKS if name in packages]
    devices = [str(device) for device in provenance.get("devices", ()) if device]
    rows = {
        "command": launched_as,
        "script": "" if launched_as.endswith(script) else script,
        "in the folder": described.get("cwd"),
        "commit": _commit(provenance),
        "settings": settings,
        "Python": provenance.get("python"),
        "packages": ", ".join(frameworks),
        "devices": ", ".join(dict.fromkeys(devices)),
        "hosts": _hosts(summary),
        "plugins": ", ".join(summary["plugins"]),
        "run folder": summary["folder"],
    }
    return [(name, str(value)) for name, value in rows.items() if value]


def _described(run: RunFolder) -> dict[str, Any]:
    return next((process.info for process in run.ranks.values()), {})


def _commit(provenance: Mapping[str, Any]) -> str:
    if not provenance:
        return "not recorded"
    if not provenance["git_commit"]:
        return "none: the script was in no git checkout, or git could not read it"
    changes = ", with changes that were not committed" if provenance["git_dirty"] else ""
    return f"{provenance['git_commit']}{changes}"


def _settings(described: Mapping[str, Any]) -> Iterator[str]:
    """The settings and plugin options that were given, as lines of a settings file."""
    options = described.get("options")
    tables = {"": described.get("settings")}
    if isinstance(options, dict):
        tables |= {f"{plugin}.": table for plugin, table in options.items()}
    for prefix, table in tables.items():
        if isinstance(table, dict):
            for name, value in table.items():
                yield f"{prefix}{name} = {json.dumps(value, ensure_ascii=False)}"


def _hosts(summary: Mapping[str, Any]) -> str:
    hosts = list(dict.fromkeys(rank["host"] for rank in summary["ranks"]))
    more = f" and {len(hosts) - _MAX_HOSTS:,} more" if len(hosts) > _MAX_HOSTS else ""
    return ", ".join(hosts[:_MAX_HOSTS]) + more
