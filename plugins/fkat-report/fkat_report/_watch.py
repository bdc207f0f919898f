"""The live view: the summary, under what each rank is doing now."""

import time
from collections import deque
from pathlib import Path

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from fkat_core import Phase, Process, RunFolder, Step, format_bytes, format_seconds, printable, summarize, summary_text

_RECENT = 60
_MAX_RANKS = 8
_BARS = "▁▂▃▄▅▆▇█"
_LOG_INTERVAL = 10.0


def watch(folder: Path, once: bool) -> None:
    console = Console(highlight=False)
    shown_at = -_LOG_INTERVAL
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            began = time.monotonic()
            view, is_running = _view(folder)
            if once or not is_running:
                break
            if console.is_terminal:
                live.update(view, refresh=True)
            elif began - shown_at >= _LOG_INTERVAL:  # in a log, nothing can be drawn over
                console.print(view)
                shown_at = began
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a huge run must not cost a whole core
    console.print(view)


def _view(folder: Path) -> tuple[RenderableType, bool]:
    run = RunFolder(folder)
    summary = summarize(run)
    headline, _, rest = summary_text(summary).partition("\n\n")
    recent = {rank: _recent_steps(process) for rank, process in run.ranks.items()}
    recent = {rank: steps for rank, steps in recent.items() if steps}
    parts: list[RenderableType] = [Text(headline, style="bold red" if summary["crash"] else "bold")]
    if recent:
        parts += [_bars(recent[min(recent)]), _ranks(run, recent)]
    metrics = summary["metrics"]
    own = [name for name in metrics if not name.startswith(("time/", "hardware/"))]
    if own:
        values = "   ".join(f"{name} {float(metrics[name]):.4g}" for name in own[:6])
        parts.append(Text(printable(f"  {values}\n")))
    return Group(*parts, Text(rest.rstrip())), summary["status"] == "running"


def _bars(steps: list[Step]) -> Text:
    longest = max(step.seconds for step in steps) or 1
    bars = "".join(_BARS[int(step.seconds / longest * (len(_BARS) - 1))] for step in steps)
    return Text(f"\n  {bars}  up to {format_seconds(longest)}", style="cyan")


def _recent_steps(process: Process) -> list[Step]:
    steps: deque[Step] = deque(maxlen=_RECENT)
    for table in deque(process.steps(), maxlen=2):
        steps.extend(table[index] for index in range(len(table))[-_RECENT:])
    return list(steps)


def _ranks(run: RunFolder, recent: dict[int, list[Step]]) -> Table:
    """A table of the ranks that wait least for the others, which are the ones to look at."""
    phases: tuple[Phase, ...] = ("input", "forward", "backward", "optimizer", "wait")
    table = Table(
        "rank",
        "step",
        "ended",
        *phases,
        "memory",
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
    )
    for column in table.columns:
        column.justify = "right"
    waiting = {rank: sum(step.phases["wait"] for step in steps) for rank, steps in recent.items()}
    waiting_least = sorted(recent, key=waiting.__getitem__)[:_MAX_RANKS]
    for rank in sorted(waiting_least):
        steps = recent[rank]
        means = [sum(step.phases[phase] for step in steps) / len(steps) for phase in phases]
        ago = f"{max(time.time() - steps[-1].time, 0):,.0f} s ago" if run.ranks[rank].alive else "-"
        measured = [format_seconds(mean) if mean else "-" for mean in means]
        last = steps[-1]
        table.add_row(str(rank), f"{last.number:,}", ago, *measured, format_bytes(last.rss))
    return table
