"""A trace as one page that needs no network. VizTracer's own page loads its scripts from the internet."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_LINES_SHOWN = 40

_Event = dict[str, Any]


class _Call(NamedTuple):
    """A call as the page's script reads it. Times are microseconds."""

    start: float
    duration: float
    name_number: int


def write_page(trace: Mapping[str, Any], path: Path) -> None:
    names: dict[str, int] = {}
    threads = _threads(trace["traceEvents"], names)
    sources = _sources(trace.get("file_info"), names)
    content = {"names": list(names), "sources": sources, "threads": threads}
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
    path.write_text(template.replace("$data", data), encoding="utf-8")


def _threads(events: list[_Event], names: dict[str, int]) -> list[dict[str, Any]]:
    """Each thread's title and calls. The calls refer to functions by number, and `names` is filled with those."""
    calls: dict[tuple[object, object], list[_Event]] = defaultdict(list)
    process_names: dict[object, str] = {}
    thread_names: dict[tuple[object, object], str] = {}
    for event in events:
        pid = event.get("pid")
        tid = event.get("tid")
        if event.get("ph") == "X":
            calls[pid, tid].append(event)
        elif event.get("name") == "process_name":
            process_names[pid] = event["args"]["name"]
        elif event.get("name") == "thread_name":
            thread_names[pid, tid] = event["args"]["name"]

    origin = min((event["ts"] for event in events if event.get("ph") == "X"), default=0)
    threads = []
    for (pid, tid), thread_calls in calls.items():
        title = f"{process_names.get(pid, pid)}: {thread_names.get((pid, tid), tid)}"
        threads.append({"title": title, "calls": _calls(thread_calls, origin, names)})
    return threads


def _calls(events: list[_Event], origin: float, names: dict[str, int]) -> list[_Call]:
    """One thread's calls, with each caller before its callees."""
    events.sort(key=lambda event: (event["ts"], -event.get("dur", 0)))
    calls = []
    for event in events:
        start = round(event["ts"] - origin, 3)
        duration = round(event.get("dur", 0), 3)
        name = names.setdefault(event["name"], len(names))
        calls.append(_Call(start, duration, name))
    return calls


def _sources(file_info: Mapping[str, Any] | None, names: dict[str, int]) -> list[str]:
    """The first lines of each function."""
    info = file_info or {"functions": {}, "files": {}}
    lines = {file: text.splitlines() for file, (text, _) in info["files"].items()}
    sources = []
    for name in names:
        place = info["functions"].get(name)
        if place:
            file, first_line = place
            rest_of_file = lines.get(file, [])[first_line - 1 :]
            sources.append("\n".join(rest_of_file[:_LINES_SHOWN]))
        else:
            sources.append("")
    return sources
