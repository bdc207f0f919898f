"""The run's artifacts as the page lists them: by kind, with what their plugins say of them."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core import format_bytes

_MAX_KINDS, _MAX_OF_A_KIND = 100, 8
_BY_TYPE = {
    ".html": "A page. It opens in the browser.",
    ".json": "JSON. It opens in the browser or an editor.",
    ".txt": "Text. It opens in the browser.",
    ".csv": "A table, for a spreadsheet.",
    ".gz": "Compressed. `gunzip FILE` unpacks it.",
    ".png": "A picture. It opens in the browser.",
    **dict.fromkeys((".ckpt", ".pt", ".pth"), "A checkpoint or other tensors, for `torch.load`."),
    ".safetensors": "Weights, for `safetensors.torch.load_file`.",
}


class File(NamedTuple):
    path: str
    """Below the run folder."""
    label: str
    size: int | None
    """None if this copy of the folder lacks it."""


class Kind(NamedTuple):
    plugin: str
    name: str
    description: str
    files: list[File]
    unlisted: int


def listing(folder: Path, summary: Mapping[str, Any], featured: Collection[int]) -> list[Kind]:
    """Of each kind the newest files, those of the `featured` ranks first."""
    described: dict[str, dict[str, str]] = defaultdict(dict)
    for section in summary["sections"]:
        described[section["plugin"]] |= section.get("files", {})
    groups = defaultdict(list)
    for artifact in summary["artifacts"]:
        name, known = posixpath.basename(artifact["path"]), described[artifact["plugin"]]
        ending = max((ending for ending in known if name.endswith(ending)), key=len, default=None)
        text = known[ending] if ending else _BY_TYPE.get(posixpath.splitext(name)[1], "")
        groups[artifact["plugin"], ending or _kind(artifact["path"]), text].append(artifact)
    kinds = []
    for (plugin, name, text), artifacts in list(groups.items())[:_MAX_KINDS]:
        shown = sorted(artifacts, key=lambda one: (one["rank"] not in featured, -one["step"]))[:_MAX_OF_A_KIND]
        files = [
            File(one["path"], _label(one, summary["world_size"]), _size(folder, one["path"]))
            for one in sorted(shown, key=lambda one: (one["stage"], one["step"], one["rank"]))
        ]
        kinds.append(Kind(plugin, name, text, files, len(artifacts) - len(shown)))
    return sorted(kinds, key=lambda kind: (kind.plugin, not kind.name.endswith(".html")))


def _kind(path: str) -> str:
    """The name without the rank, step and time that tell the files of one kind apart."""
    if of_a_window := re.search(r"/rank\d+\.\d+\.([^/]+)$", path):
        return of_a_window[1]
    return re.sub(r"rank\d+(-step\d+-\d+)?", "*", path.partition("/")[2])


def _label(artifact: Mapping[str, Any], world_size: int) -> str:
    unit = "step" if artifact["stage"] == "train" else f"{artifact['stage']} batch"
    return f"{unit} {artifact['step']:,}" + f", rank {artifact['rank']}" * (world_size > 1)


def _size(folder: Path, path: str) -> int | None:
    """A link that leads out of the folder counts as missing, or a bundle would send whatever it points to."""
    real = Path(os.path.realpath(folder / path))
    is_inside = real.is_relative_to(os.path.realpath(folder / path.partition("/")[0]))
    return real.stat().st_size if is_inside and os.path.isfile(real) else None


def size_text(file: File) -> str:
    return "missing from this copy of the run" if file.size is None else format_bytes(file.size)
