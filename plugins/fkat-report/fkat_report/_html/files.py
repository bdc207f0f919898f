"""The run's artifacts as the page lists them: by kind, with what their plugins say of them."""

import operator
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fkat_core import format_bytes

_MAX_KINDS_OF_A_PLUGIN = 12
_MAX_OF_A_KIND = 8
_OF_A_WINDOW = re.compile(r"-step\d+(?:-last)?/rank\d+\.\d+\.([^/]+)$")
_WHEN = operator.itemgetter("stage", "step", "rank")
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

Artifact = Mapping[str, Any]


class File(NamedTuple):
    """An artifact as the page links to it."""

    path: str
    """Relative to the run folder."""
    label: str
    size: int | None
    """In bytes. None if this copy of the run folder lacks the file."""


class Kind(NamedTuple):
    """Artifacts of one plugin that are alike. `unlisted` counts those that are not among the `files`."""

    plugin: str
    name: str
    description: str
    files: list[File]
    unlisted: int


def listing(folder: Path, summary: Mapping[str, Any], featured: Collection[int]) -> list[Kind]:
    """Every kind, and of each the newest files, those of the `featured` ranks first."""
    described: dict[str, dict[str, str]] = defaultdict(dict)
    for section in summary["sections"]:
        described[section["plugin"]] |= section.get("files", {})
    by_plugin = defaultdict(list)
    for artifact in summary["artifacts"]:
        by_plugin[artifact["plugin"]].append(artifact)
    kinds = []
    for plugin, own in by_plugin.items():
        for name, description, artifacts in _by_kind(own, described[plugin]):
            newest = _newest(artifacts, featured)
            labels = _labels(newest, name, summary)
            files = [
                File(artifact["path"], label, _size(folder, artifact["path"]))
                for artifact, label in zip(newest, labels, strict=True)
            ]
            kinds.append(Kind(plugin, name, description, files, len(artifacts) - len(newest)))
    return sorted(kinds, key=lambda kind: (kind.plugin, not kind.name.endswith(".html")))


def _newest(artifacts: list[Artifact], featured: Collection[int]) -> list[Artifact]:
    def priority(artifact: Artifact) -> tuple[bool, int]:
        return artifact["rank"] not in featured, -artifact["step"]

    chosen = sorted(artifacts, key=priority)[:_MAX_OF_A_KIND]
    return sorted(chosen, key=_WHEN)


def _by_kind(
    artifacts: list[Artifact],
    described: Mapping[str, str],
) -> Iterator[tuple[str, str, list[Artifact]]]:
    """Group one plugin's artifacts, and yield each group's name, description and members.

    They are grouped by the endings that the plugin has `described`, or else by the pattern of their names. If there are
    too many patterns, the rarest are grouped by file type.
    """
    by_ending = defaultdict(list)
    by_pattern = defaultdict(list)
    for artifact in artifacts:
        endings = [ending for ending in described if artifact["path"].endswith(ending)]
        if endings:
            by_ending[max(endings, key=len)].append(artifact)
        else:
            by_pattern[_pattern(artifact)].append(artifact)
    for ending, alike in by_ending.items():
        yield ending, described[ending], alike

    patterns = sorted(by_pattern, key=lambda pattern: -len(by_pattern[pattern]))
    for rare in patterns[_MAX_KINDS_OF_A_PLUGIN:]:
        file_type = posixpath.splitext(rare)[1]
        pattern = f"*{file_type}" if file_type in _BY_TYPE else "*"
        by_pattern[pattern].extend(by_pattern.pop(rare))
    for pattern, alike in by_pattern.items():
        names = set(map(_name, alike))
        name = names.pop() if len(names) == 1 else pattern
        file_type = posixpath.splitext(pattern)[1]
        yield name, _BY_TYPE.get(file_type, ""), alike


def _name(artifact: Artifact) -> str:
    """The artifact's name as its plugin gave it, without the folder and prefix that fkat adds."""
    of_a_window = _OF_A_WINDOW.search(artifact["path"])
    return of_a_window[1] if of_a_window else str(artifact["path"].partition("/")[2])


def _pattern(artifact: Artifact) -> str:
    """The name without the numbers that tell the files of one kind apart."""
    return re.sub(r"\d+(\.\d+)*(-v\d+)?", "*", _name(artifact))


def _labels(artifacts: list[Artifact], kind: str, summary: Mapping[str, Any]) -> list[str]:
    """A label for each artifact: when it was written, and also its name if that is needed to tell them apart."""
    labels = []
    for artifact in artifacts:
        rank = f", rank {artifact['rank']}" if summary["world_size"] > 1 else ""
        labels.append(_moment(artifact, summary) + rank)
    if len(set(labels)) == len(labels) and kind.removeprefix("*") not in ("", *_BY_TYPE):
        return labels
    return [f"{_name(artifact)}, {label}" for artifact, label in zip(artifacts, labels, strict=True)]


def _moment(artifact: Artifact, summary: Mapping[str, Any]) -> str:
    """When the artifact was written, in words.

    Outside training, the files of a profile window or a crash count their stage's batches. All others have the training
    step.
    """
    stage = artifact["stage"]
    step = artifact["step"]
    if stage == "train":
        return f"step {step:,}"
    last = summary["crash"]
    crashes = list(summary["earlier_crashes"])
    if last:
        crashes += [last, *last["victims"]]
    is_of_a_crash = _WHEN(artifact) in map(_WHEN, crashes)
    if is_of_a_crash or _OF_A_WINDOW.search(artifact["path"]):
        return f"{stage} batch {step:,}"
    return f"{stage} at step {step:,}"


def _size(folder: Path, path: str) -> int | None:
    """The file's size, or None if it is missing.

    A link that leads out of the folder counts as missing, or a bundle would send whatever it points to.
    """
    real = Path(os.path.realpath(folder / path))
    is_inside = real.is_relative_to(os.path.realpath(folder / path.partition("/")[0]))
    return real.stat().st_size if is_inside and os.path.isfile(real) else None


def size_text(file: File) -> str:
    return "missing from this copy of the run" if file.size is None else format_bytes(file.size)
