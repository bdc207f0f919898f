"""The summary for a terminal: 80 columns, with what matters most first."""

import math
import os
import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fkat_core._plugins import discovery
from fkat_core._summary.terminal import MAX_LISTED, WIDTH, listed, table, wrapped
from fkat_core._system.stacks import parse_stack, without_ours
from fkat_core._text.messages import (
    name_ranks,
    name_samples,
    name_step,
    name_trial,
    printable,
    what_to_do,
)
from fkat_core._text.units import format_date, format_seconds

_LABELS = {
    "startup": "start-up",
    "wait": "other ranks",
    "checkpoint": "checkpoints",
    "predict": "inference",
    "other": "the rest",
}
_VERBS = {
    "exception": "raised an exception",
    "oom": "ran out of memory",
    "hang": "is stuck",
    "interrupted": "was interrupted",
    "terminated": "was terminated",
    "exit": "exited",
}
_MOST_LOSSES = 4
_FRAMES_SHOWN = 4
_FIGURE = re.compile(r"\d[\d.,]*( [µm]?s\b| [kMGT]?B\b)?")
_BEFORE_A_COMMAND = re.compile(r"\n(?=FKAT_\w+=|fkat )")


def summary_text(summary: dict[str, Any]) -> str:
    """What `fkat summary` prints, from the result of `summarize`."""
    findings = _group_alike(summary["findings"])
    sections = [
        _headline(summary),
        _crash(summary["crash"], has_trained=summary["steps"] > 0),
        *(_finding(alike, summary["world_size"]) for alike in findings[:MAX_LISTED]),
        _no_findings(summary),
        _attempts(summary.get("attempts", []), summary.get("goodput", {})),
        _trials(summary.get("trials", [])),
        _subprocesses(summary.get("subprocesses", [])),
        _time(summary),
        *map(_plugins_section, summary.get("sections", ())),
        _artifacts(summary["artifacts"]),
        _notes(summary, len(findings)),
        _next_command(summary),
    ]
    blocks = ["\n".join(lines) for lines in map(list, sections) if lines]
    return printable("\n\n".join(blocks)) + "\n"


def findings_text(findings: list[dict[str, Any]], world_size: int) -> str:
    """What `fkat diagnose` prints: all the findings, each as in the summary."""
    blocks = ["\n".join(_finding(alike, world_size)) for alike in _group_alike(findings)]
    return printable("\n\n".join(blocks or ["No findings."])) + "\n"


# The headline


def _headline(summary: dict[str, Any]) -> Iterator[str]:
    yield from wrapped(f"Run {summary['id']} {summary['status']}: {_work_done(summary)}.")
    if summary.get("started"):
        began = f"{format_date(summary['started'])}  {shlex.join(summary['command'])}"
        yield from wrapped(began, "began", limit=3)

    metrics = summary["metrics"]
    losses = [f"{name} {float(metrics[name]):.4g}" for name in loss_names(metrics)]
    if losses:
        yield from wrapped(", ".join(losses), "last")

    stop = summary["stop"]
    if stop and not summary["crash"]:
        step = name_step(stop["step"], stop["stage"])
        yield from wrapped(f"It was stopped after {step}: {stop['reason']}.")


def _work_done(summary: dict[str, Any]) -> str:
    """Such as "300 steps on 8 ranks in 2 min"."""
    amounts = _amounts_of_work(summary)
    took = format_seconds(float(summary["wall_seconds"]))
    attempts = len(summary.get("attempts", ()))
    if attempts > 1:
        goodput = summary["goodput"]
        took = f"{attempts:,} attempts and {format_seconds(goodput['wall_seconds'])}"
        if goodput["repeated_steps"] is None:
            amounts[0] += " since the last start"
    ranks = f" on {summary['world_size']:,} ranks" if summary["world_size"] > 1 else ""
    return f"{', '.join(amounts)}{ranks} in {took}"


def _amounts_of_work(summary: dict[str, Any]) -> list[str]:
    """The run's number of steps as text or, if it has none, its number of batches in each stage."""
    steps = summary["steps"]
    if steps:
        return ["1 step" if steps == 1 else f"{steps:,} steps"]
    batches = [f"{count:,} {stage} batches" for stage, count in summary["batches"].items() if count]
    return batches or ["0 steps"]


def loss_names(metrics: dict[str, Any]) -> list[str]:
    """The metrics to show as losses: `loss` or, as in a GAN, those in its place, and then the validation loss."""
    names = [name for name in metrics if "loss" in name.lower().split("_")]
    of_validation = [name for name in names if name.startswith(("val_", "eval_"))]
    of_training = [name for name in names if name not in of_validation]
    if "loss" in of_training:
        of_training = ["loss"]
    usual = [name for name in of_validation if name in ("val_loss", "eval_loss")]
    return of_training[:_MOST_LOSSES] + (usual or of_validation[:1])


# The crash


def _crash(crash: dict[str, Any] | None, has_trained: bool) -> Iterator[str]:
    if not crash:
        return
    yield from wrapped(_what_happened(crash, has_trained))
    yield from wrapped(crash["message"], "cause", limit=9 if crash.get("collective") else 6)
    if crash["location"]:
        yield from wrapped(crash["location"], "where")
    if crash.get("samples"):
        yield from wrapped(name_samples(crash["samples"]), "batch")
    yield from listed(crash.get("unusual", ()), "clues")
    yield from listed(_innermost_calls(crash["stack"]), "stack", limit=3)
    if crash.get("profilers"):
        yield from wrapped(_note_on_profilers(crash["profilers"]), "note")
    if not _is_preemption(crash):
        yield from _other_ranks(crash)
    if crash.get("action"):
        yield from wrapped(what_to_do(crash), "try")


def _what_happened(crash: dict[str, Any], has_trained: bool) -> str:
    when = _when(crash, has_trained)
    if crash.get("suspects"):
        suspects = name_ranks(crash["suspects"])
        return (
            f"Rank {crash['rank']} waited in vain for another rank {when}. "
            f"The cause probably lies with {suspects}, of which this folder has nothing."
        )
    subject = "The job" if _is_preemption(crash) else f"Rank {crash['rank']}"
    verb = _VERBS.get(crash["cause"], "died")
    return f"{subject} {verb} {when}."


def _when(crash: dict[str, Any], has_trained: bool) -> str:
    if not crash["step"]:
        return "while starting up again" if has_trained else "before its first step"
    when = f"at {name_step(crash['step'], crash['stage'])}"
    if crash["phase"] not in (None, "other", "fkat"):
        when += f", during {crash['phase']}"
    return when


def _is_preemption(crash: dict[str, Any]) -> bool:
    """Whether the whole job was told to end. That is no rank's fault, unlike a signal that only one of them got."""
    causes_of_victims = {victim["cause"] for victim in crash["victims"]}
    was_told_to_end = crash["cause"] == "terminated" and not crash["stuck"]
    return was_told_to_end and causes_of_victims != {"exception"}


def _innermost_calls(stack: str) -> list[str]:
    frames = without_ours(parse_stack(stack))[-_FRAMES_SHOWN:]
    return [f"{frame.function}() in {os.path.basename(frame.file)}:{frame.line}" for frame in reversed(frames)]


def _note_on_profilers(profilers: list[str]) -> str:
    switched_off = ",".join(f"-{name}" for name in profilers)
    return (
        f"It came during or just after a window of {', '.join(profilers)}. "
        f"FKAT_PLUGINS={switched_off} rules that out as the cause."
    )


def _other_ranks(crash: dict[str, Any]) -> Iterator[str]:
    waited = "waited too" if crash.get("suspects") else "waited for it"
    ranks_by_fate = defaultdict(list)
    for victim in crash["victims"]:
        fate = "ended afterwards" if victim["role"] == "victim" else waited
        if victim["stuck"] and victim["location"]:
            fate += f" at {victim['location']}"
        ranks_by_fate[fate].append(victim["rank"])
    for fate, ranks in list(ranks_by_fate.items())[:MAX_LISTED]:
        yield from wrapped(f"{name_ranks(ranks)} {fate}", "others")


# The findings


def _group_alike(findings: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Group the findings that differ only in their rank and their figures."""
    groups = defaultdict(list)
    for finding in findings:
        subject = (finding["kind"], finding.get("key"), finding["location"], finding.get("trial"))
        wording = _FIGURE.sub("", finding["message"])
        groups[subject, wording].append(finding)
    return list(groups.values())


def _finding(alike: list[dict[str, Any]], world_size: int) -> Iterator[str]:
    finding = alike[0]
    yield from _message_with_kind(finding)
    if world_size > 1:
        yield from _ranks_affected(alike)
    if finding.get("trial"):
        yield from wrapped(name_trial(finding["trial"], finding["trial_step"]), "in")
    if finding["location"]:
        yield from wrapped(_place_of(finding), "where")
    if finding["source"]:
        yield from wrapped(finding["source"], "line", limit=3)
    if finding.get("samples"):
        yield from wrapped(name_samples(finding["samples"]), "batch")
    if finding["advice"]:
        advice, *commands = _BEFORE_A_COMMAND.split(finding["advice"])
        yield from wrapped(advice, "try")
        for command in commands:
            yield " " * 9 + command  # a command that is wrapped cannot be pasted
    yield from wrapped(f"fkat explain {shlex.quote(finding['kind'])}", "next")


def _message_with_kind(finding: dict[str, Any]) -> list[str]:
    """The lines of a finding's message, with its kind at the end of the last one if there is room, or else below."""
    lines = list(wrapped(finding["message"]))
    label = list(wrapped(f"[{finding['kind']}]", limit=3))
    if lines:
        joined = f"{lines[-1]}  {label[0]}"
        if len(joined) <= WIDTH:
            return [*lines[:-1], joined, *label[1:]]
    return lines + label


def _ranks_affected(alike: list[dict[str, Any]]) -> Iterator[str]:
    ranks = {rank for finding in alike for rank in finding.get("ranks", ())}
    if not ranks:
        return
    shown = alike[0]
    text = name_ranks(sorted(ranks))
    figures_differ = any(finding["message"] != shown["message"] for finding in alike)
    if figures_differ and shown["rank"] is not None:
        text += f", with the figures of rank {shown['rank']}"
    yield from wrapped(text, "on", limit=3)


def _place_of(finding: dict[str, Any]) -> str:
    place = str(finding["location"])
    if finding["function"]:
        place += f" in {finding['function']}()"
    if finding["phase"] not in (None, "other"):
        place += f", during {finding['phase']}"
    return place


def _no_findings(summary: dict[str, Any]) -> Iterator[str]:
    sentences = []
    # Beside a crash, "No findings" would sound like a verdict on it.
    if not summary["findings"] and not summary["crash"]:
        sentences.append("No findings.")
    ignored = summary.get("ignored_findings", ())
    kinds = ", ".join(dict.fromkeys(finding["kind"] for finding in ignored))
    if kinds:
        sentences.append(f"Ignored, as you asked: {kinds}.")
    yield from wrapped(" ".join(sentences))


# Attempts, trials and subprocesses


def _attempts(attempts: list[dict[str, Any]], goodput: dict[str, Any]) -> Iterator[str]:
    if len(attempts) < 2:
        return
    yield from wrapped(_goodput(goodput))
    columns = ["attempt", "downtime", "start-up", "steps", "lost", "ranks", "end"]
    rows = [_attempt_row(number, attempt) for number, attempt in enumerate(attempts, 1)]
    yield from table("", columns, rows[-MAX_LISTED:])
    if goodput["checkpoint_interval"]:
        yield from wrapped(_checkpoint_advice(goodput["checkpoint_interval"]), "try")


def _goodput(goodput: dict[str, Any]) -> str:
    downtime = format_seconds(goodput["downtime_seconds"])
    startup = format_seconds(goodput["startup_seconds"])
    text = f"{goodput['share']:.0%} of the wall time made progress. Downtime took {downtime}, and start-up {startup}."
    repeated = goodput["repeated_steps"]
    if repeated is None:
        return f"At most {text} How many steps were repeated is unknown, as nothing said at which step it resumed."
    if repeated:
        seconds = format_seconds(goodput["repeated_seconds"])
        text += f" {repeated:,} steps were repeated, in {seconds}."
    return text


def _attempt_row(number: int, attempt: dict[str, Any]) -> list[str]:
    return [
        str(number),
        format_seconds(attempt["downtime_seconds"]) if number > 1 else "",
        format_seconds(attempt["startup_seconds"]),
        "{first_step:,} to {last_step:,}".format(**attempt) if attempt["last_step"] else "none",
        "?" if attempt["lost_steps"] is None else f"{attempt['lost_steps']:,}",
        f"{attempt['world_size']:,}",
        attempt["cause"] or attempt["status"],
    ]


def _checkpoint_advice(interval: dict[str, Any]) -> str:
    every = format_seconds(interval["seconds"])
    would_have_lost = format_seconds(interval["would_have_lost_seconds"])
    lost = format_seconds(interval["lost_seconds"])
    return (
        f"A checkpoint every {interval['steps']:,} steps ({every}) would have cost about "
        f"{would_have_lost} in saving and repeated steps, and not {lost}."
    )


def _trials(trials: list[dict[str, int]]) -> Iterator[str]:
    if not trials:
        return
    rows = []
    for trial in trials:
        span = f"{trial['first_step']} to {trial['last_step']}" if trial["steps"] else ""
        rows.append([str(trial["trial"]), f"{trial['steps']:,}", span])
    title = f"{len(trials):,} models were trained, one after another:"
    yield from table(title, ["trial", "steps", "the run's steps"], rows)


def _subprocesses(subprocesses: list[dict[str, Any]]) -> Iterator[str]:
    if not subprocesses:
        return
    yield "Subprocesses that trained. `fkat summary FOLDER` shows one:"
    for child in subprocesses[:MAX_LISTED]:
        folder = os.path.relpath(child["folder"])
        yield f"  {child['status']:<9}{child['steps']:>7,} steps  {folder}"
    if len(subprocesses) > MAX_LISTED:
        yield f"  and {len(subprocesses) - MAX_LISTED:,} more"


# The rest


def _time(summary: dict[str, Any]) -> Iterator[str]:
    step_seconds = summary["step_seconds"]
    if step_seconds:
        times = {name: format_seconds(float(seconds)) for name, seconds in step_seconds.items()}
        yield "A step takes {p50} (p90 {p90}, p99 {p99}, slowest {max}).".format(**times)

    wall = float(summary["wall_seconds"])
    if not any(summary["batches"].values()) or not 0 < wall < math.inf:
        return
    yield from wrapped(str(summary.get("time_caption") or ""))
    longest_first = sorted(summary["time"].items(), key=lambda part: -float(part[1]))
    for name, seconds in longest_first:
        share = float(seconds) / wall
        if share >= 0.0005:
            bar = "#" * round(40 * min(share, 1))
            label = _LABELS.get(name, name.replace("_", " "))
            yield f"  {label:<12}{format_seconds(seconds):>9} {share:>6.1%}  {bar}".rstrip()
    for name in summary.get("unmeasured", ()):
        yield f"  {_LABELS.get(name, name):<12} not measured: its time is in the parts above"
    own_cpu = summary.get("own_cpu_seconds")
    if own_cpu:
        yield f"Beside the job, fkat's threads and processes took {format_seconds(own_cpu)} of CPU."


def _plugins_section(section: dict[str, Any]) -> Iterator[str]:
    if not section.get("page_only"):
        yield from table(section["title"], section["columns"], section["rows"])


def _artifacts(artifacts: list[dict[str, Any]]) -> Iterator[str]:
    if not artifacts:
        return
    folders_by_plugin = defaultdict(list)
    for artifact in artifacts:
        folders_by_plugin[artifact["plugin"]].append(os.path.dirname(artifact["path"]))

    yield "Reports, in the run folder:"
    for folders in folders_by_plugin.values():
        entries = [f"{folder}/" for folder in dict.fromkeys(folders)]
        if len(entries) > 3:
            entries = [f"{entries[-1]} and {len(entries) - 1:,} more"]
        for entry in entries:
            for line in textwrap.wrap(entry, WIDTH - 2):
                yield f"  {line}"


def _notes(summary: dict[str, Any], number_of_findings: int) -> Iterator[str]:
    notes = list(_all_notes(summary))
    for note in notes[:MAX_LISTED]:
        yield from wrapped(note, "note", limit=4)
    hidden = max(len(notes) - MAX_LISTED, 0) + max(number_of_findings - MAX_LISTED, 0)
    if hidden:
        yield from wrapped(f"`fkat summary --json` has {hidden:,} more.", "note")


def _all_notes(summary: dict[str, Any]) -> Iterator[str]:
    for error in summary["plugin_errors"]:
        yield f"{error['plugin']}: {error['message']}"
    unmade = ", ".join(summary.get("unmade_reports", ()))
    if unmade:
        yield f"Some reports of {unmade} are not made yet. `fkat report` or `fkat sync` makes them."
    for path in summary["damaged"]:
        yield f"{path} is damaged. The rest was read."
    if summary["missing_ranks"]:
        missing = name_ranks(summary["missing_ranks"])
        yield f"This folder has nothing from {missing}. Copy the other nodes' folders over it."
    yield from _earlier_failures(summary)[-2:]
    for warning in summary["warnings"]:
        yield warning["message"]
    for part in summary.get("left_out", ()):
        yield f"{part['plugin']} left out {part['message']}"


def _earlier_failures(summary: dict[str, Any]) -> list[str]:
    notes = []
    for crash in summary["earlier_crashes"]:
        # Of several ranks, only the culprit has an action.
        is_culprit = crash.get("action") or summary["world_size"] == 1
        if is_culprit and crash["cause"] != "terminated":
            where = f"on rank {crash['rank']} at step {crash['step']}"
            notes.append(f"An earlier attempt ended {where}: {crash['message']}")
    return notes


def _next_command(summary: dict[str, Any]) -> Iterator[str]:
    if summary["status"] == "running" and not summary["crash"]:
        yield "  stuck? fkat stacks shows where it is now"
    folder = min(summary["folder"], os.path.relpath(summary["folder"]), key=len)
    command = "report" if discovery.has_command("report") else "summary --json"
    start = f"  next   fkat {command}"
    line = f"{start} {shlex.quote(folder)}"
    if len(line) <= WIDTH:
        yield line
    else:  # a command that is wrapped cannot be pasted
        yield from wrapped(folder, "folder")
        yield f"{start} FOLDER"
