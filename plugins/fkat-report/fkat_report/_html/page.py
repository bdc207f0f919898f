"""Gathers what the page shows, and fills in its template."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from fkat_core import PHASES, RunFolder, format_bytes, format_seconds, printable, summarize
from fkat_core.toolkit import name_ranks
from fkat_report import _series
from fkat_report._html import cards, files, learning, metrics, origin, verdict

_MAX_CARDS = 50
_MAX_FEATURED = 4
_MAX_ROWS = 500
_FIGURE = re.compile(r"\s*[-+]?[\d.,]+ ?[\w%µ]{0,5}|-?")


class Page:
    """One run's report. `kinds` are the artifacts that it lists, and `unmade` the profilers with reports missing."""

    def __init__(self, folder: Path, unmade: Sequence[str] = ()) -> None:
        self._unmade = unmade
        self.run = RunFolder(folder)
        self.summary = summarize(self.run)
        self._cards = cards.finding_cards(self.summary)
        self._featured = self._featured_ranks()
        self.kinds = files.listing(self.run.path, self.summary, self._featured)

    def beside_the_run(self, path: Path) -> str:
        """The page to be written at `path`, with relative links into the run folder."""
        prefix = os.path.relpath(self.run.path, path.parent)
        listed = [file for kind in self.kinds for file in kind.files]
        present = [file.path for file in listed if file.size is not None]
        return self.render({name: f"{prefix}/{name}" for name in present}, f"{prefix}/run.json")

    def render(self, links: Mapping[str, str], witness: str, is_bundle: bool = False) -> str:
        """The page's HTML. `links` has the address of each artifact, by its path.

        The page tries to load the file `witness`, to learn whether the links work from where it was opened.
        """
        summary = self.summary
        shown_cards = self._cards[:_MAX_CARDS]
        stage = verdict.main_stage(summary)
        is_preempted = verdict.is_preempted(summary["crash"])
        is_clean_stop = summary["stop"] and is_preempted
        has_crashed = summary["crash"] and not is_clean_stop
        first_start = summary["attempts"][0]["started"] if summary["attempts"] else None
        steps = _series.step_series(self.run, stage, self._featured)
        curves = metrics.curves(self.run)
        loss = verdict.broken_loss(curves["losses"])
        data = {
            "unit": "step" if stage == "train" else f"{stage} batch",
            "units": "steps" if stage == "train" else f"{stage} batches",
            "phases": [{"name": phase, "label": verdict.label(phase)} for phase in PHASES],
            "time": self._time_tables(steps.pop("time")),
            "steps": steps,
            "metrics": curves,
            "marks": cards.marks(summary, shown_cards),
            "witness": _href(witness),
        }
        return _template().render(
            summary=summary,
            data=data,
            stage=stage,
            started=summary.get("started") or first_start,
            headline=verdict.headline(summary, len(self._cards), loss),
            badge=verdict.badge(summary, len(self._cards), loss),
            next_step=verdict.next_step(summary, len(self._cards), loss),
            command=origin.command(self.run, summary),
            facts=origin.facts(self.run, summary),
            run=shlex.quote(summary["folder"]),
            unmade=self._unmade,
            crash=cards.crash_card(summary["crash"]) if has_crashed else None,
            is_preempted=is_preempted,
            cards=shown_cards,
            more_cards=len(self._cards) - len(shown_cards),
            sections=_sections(summary),
            kinds=self.kinds,
            links={name: _href(target) for name, target in links.items()},
            is_bundle=is_bundle,
            max_rows=_MAX_ROWS,
            plotly=get_plotlyjs(),
        )

    def _featured_ranks(self) -> list[int]:
        """The ranks that the page shows in most detail: the first few that are blamed, and the first rank."""
        crash = self.summary["crash"]
        blamed = [card["rank"] for card in self._cards]
        if crash and not verdict.is_preempted(crash):
            blamed.insert(0, crash["rank"])
        present = [rank for rank in blamed if rank in self.run.ranks]
        first = list(self.run.ranks)[:1]
        return list(dict.fromkeys(present[: _MAX_FEATURED - 1] + first))

    def _time_tables(self, by_rank: dict[int, dict[str, float]]) -> dict[str, Any]:
        """Each rank's seconds by part. The first rank's are the summary's, which plugins have refined."""
        lead = {name: float(seconds) for name, seconds in self.summary["time"].items()}
        downtime = {"downtime": self.summary["goodput"]["downtime_seconds"]}
        by_rank = by_rank | {min(by_rank, default=0): lead}
        tables = {rank: table | downtime for rank, table in by_rank.items()}
        return {
            "labels": {name: verdict.label(name) for table in tables.values() for name in table},
            "ranks": {rank: _rounded(table) for rank, table in tables.items()},
        }


def _rounded(table: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{seconds:.4g}") for name, seconds in table.items() if 0 < seconds < 1e12}


def _sections(summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [section for section in summary["sections"] if not _repeats_hot_lines(section, summary)]


def _repeats_hot_lines(section: Mapping[str, Any], summary: Mapping[str, Any]) -> bool:
    """Whether a section only repeats the summary's `hotspots`, of which the page has a fuller table."""
    if section.get("page_only") or not section["rows"] or " on rank " in section["title"]:
        return False
    sources = set()
    for spot in summary.get("hotspots") or ():
        sources.add(str(spot["source"]))
        sources.update(str(line["source"]) for line in spot.get("library", ()))
    return all(row and row[-1] in sources for row in section["rows"])


def _href(path: str) -> str:
    return f"./{quote(os.fsencode(path))}"


def _prose(text: object) -> Markup:
    """The text as escaped HTML, with what stands in backticks as code."""
    return Markup(re.sub(r"(`+)([^`\n]+)\1", r"<code>\2</code>", str(escape(printable(text)))))


def _template() -> jinja2.Template:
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
        "count": "{:,}".format,
        "percent": "{:.0%}".format,
        "date": lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
        "command": shlex.join,
        "text": printable,
        "prose": _prose,
        "label": verdict.label,
        "metric": metrics.format_metric,
        "rate": metrics.format_rate,
        "ranks": name_ranks,
        "heat_maps": learning.heat_maps,
        "step_labels": learning.step_labels,
        "size": files.size_text,
    }
    templates.tests["figures"] = lambda cells: all(map(_FIGURE.fullmatch, cells))
    return templates.get_template("report.html")
