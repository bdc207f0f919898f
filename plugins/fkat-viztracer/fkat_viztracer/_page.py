"""A trace as one page that needs no network. VizTracer's own page loads its scripts from the internet."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_LINES_SHOWN = 40


def write_page(trace: Mapping[str, Any], path: Path) -> None:
    names: dict[str, int] = {}
    calls: dict[tuple[object, object], list[dict[str, Any]]] = defaultdict(list)
    titles: dict[object, str] = {}
    for event in trace["traceEvents"]:
        if event.get("ph") == "X":
            calls[event.get("pid"), event.get("tid")].append(event)
        elif event.get("name") == "process_name":
            titles[event.get("pid")] = event["args"]["name"]
        elif event.get("name") == "thread_name":
            titles[event.get("pid"), event.get("tid")] = event["args"]["name"]
    origin = min((event["ts"] for events in calls.values() for event in events), default=0)
    threads = [
        {
            "title": f"{titles.get(pid, pid)}: {titles.get((pid, tid), tid)}",
            "calls": _calls(events, origin, names),
        }
        for (pid, tid), events in calls.items()
    ]
    info = trace.get("file_info") or {"functions": {}, "files": {}}
    lines = {file: text.splitlines() for file, (text, _) in info["files"].items()}
    places = [info["functions"].get(name) for name in names]
    sources = ["\n".join(lines.get(at[0], [])[at[1] - 1 :][:_LINES_SHOWN]) if at else "" for at in places]
    data = json.dumps({"names": list(names), "sources": sources, "threads": threads}, separators=(",", ":"))
    template = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
    path.write_text(template.replace("$data", data.replace("<", "\\u003c")), encoding="utf-8")


def _calls(events: list[dict[str, Any]], origin: float, names: dict[str, int]) -> list[tuple[float, float, int]]:
    """Start, microseconds and name, each caller before its callees."""
    events.sort(key=lambda event: (event["ts"], -event.get("dur", 0)))
    return [
        (round(event["ts"] - origin, 3), round(event.get("dur", 0), 3), names.setdefault(event["name"], len(names)))
        for event in events
    ]
