"""The HTML report: one file, with its data and its chart library inside."""

import os
import posixpath
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from plotly.offline import get_plotlyjs

from fkat_core import RunFolder, format_bytes, format_seconds, printable, summarize
from fkat_report import _series

_MAX_LINKS, _MAX_STACKS, _MAX_ROWS = 2000, 20, 500


def render_page(folder: Path, page_folder: Path) -> str:
    run = RunFolder(folder)
    summary = summarize(run)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fkat_report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "seconds": lambda value: format_seconds(float(value)),
        "bytes": lambda value: format_bytes(float(value)),
        "text": printable,
        "number": lambda value: f"{value:,.6g}" if isinstance(value, float) else value,
    }
    data = {"times": _series.step_times(run), "ranks": _series.by_rank(run), "metrics": _series.metric_series(run)}
    return templates.get_template("report.html").render(
        summary=summary,
        data=data,
        victims=_victim_groups(summary["crash"]),
        windows=_links(summary["artifacts"][:_MAX_LINKS], folder, page_folder),
        unlisted=max(len(summary["artifacts"]) - _MAX_LINKS, 0),
        max_rows=_MAX_ROWS,
        plotly=get_plotlyjs(),
    )


def _victim_groups(crash: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Ranks that share a stack, as one entry."""
    groups: dict[int, dict[str, Any]] = {}
    for victim in crash["victims"] if crash else []:
        first = victim.get("same_stack_as", victim["rank"])
        groups.setdefault(first, victim | {"ranks": []})["ranks"].append(victim["rank"])
    return list(groups.values())[:_MAX_STACKS]


def _links(artifacts: list[dict[str, Any]], folder: Path, page_folder: Path) -> dict[str, list[dict[str, str]]]:
    windows = defaultdict(list)
    for artifact in artifacts:
        window, name = posixpath.split(artifact["path"])
        relative = os.path.relpath(folder / artifact["path"], page_folder)
        windows[window.removeprefix("artifacts/")].append({"name": name, "href": f"./{quote(os.fsencode(relative))}"})
    return windows
