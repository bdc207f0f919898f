"""The wording of each message. A phone's lock screen shows only the first line, so that has the rank and the step."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fkat_core import PHASES, Finding, Run, format_seconds, parse_stack, user_frame
from fkat_core.toolkit import what_to_do
from fkat_notify._markup import compose
from fkat_notify._options import Event
from fkat_notify._verdict import Verdict

_VERBS = {
    "exception": "raised an exception",
    "oom": "ran out of memory",
    "interrupted": "was interrupted",
    "terminated": "was terminated",
    "exit": "exited",
}


@attrs.frozen
class Message:
    """The JSON that is sent."""

    text: str
    event: Event
    run: str
    rank: int | None
    step: int | None


def _message(
    run: Run,
    event: Event,
    rank: int | None,
    step: int | None,
    headline: str,
    rows: Mapping[str, object],
) -> Message:
    return Message(compose(run.id, headline, rows), event, run.id, rank, step)


def failure(run: Run, event: Event, verdict: Verdict) -> Message:
    crash = verdict.crash
    if event == "hang":
        state = "hangs"
    elif crash["cause"] == "hang":
        state = "has died in a hang"
    else:
        state = "has crashed"
    if verdict.is_victims:
        what, rows = _about_silent_ranks(verdict)
    else:
        what, rows = _about_culprit(run, event, crash)
    rows["next"] = _command("stacks" if event == "hang" else "summary", run)
    return _message(run, event, verdict.rank, crash["step"], f" {state}: {what}.", rows)


def _about_silent_ranks(verdict: Verdict) -> tuple[str, dict[str, object]]:
    """The headline's end and the rows, where only the victims have reported."""
    crash = verdict.crash
    suspects = _ranks(verdict.silent) if verdict.silent else "a rank"
    if len(verdict.silent) > 1:
        suspects = f"one of {suspects}"
    fate = "wait for it" if crash["stuck"] else "lost their connection to it"
    rows = {
        "cause": f"The other ranks {fate}.",
        "seen": crash["message"],
        "try": "If no other message names the cause, check whether its node is still up.",
    }
    return f"{suspects} went silent {_when(crash, with_phase=False)}", rows


def _about_culprit(
    run: Run,
    event: Event,
    crash: Mapping[str, Any],
) -> tuple[str, dict[str, object]]:
    """The headline's end and the rows, where the rank at fault is known."""
    if crash["cause"] == "hang":
        verb = "is stuck" if event == "hang" else "was stuck"
    else:
        verb = _VERBS.get(crash["cause"], "died")
    rows = {
        "cause": crash["message"],
        "where": _where(crash),
        "host": crash["host"] if run.world_size > 1 else "",
        "try": what_to_do(crash),
    }
    return f"rank {int(crash['rank'])} {verb} {_when(crash)}", rows


def _command(name: str, run: Run) -> str:
    return f"fkat {name} {shlex.quote(str(run.folder))}"


def _when(crash: Mapping[str, Any], with_phase: bool = True) -> str:
    if not crash["step"]:
        return "before its first step"
    is_batch = crash["stage"] in ("validation", "test", "predict")
    unit = f"{crash['stage']} batch" if is_batch else "step"
    when = f"at {unit} {int(crash['step'])}"
    if with_phase and crash["phase"] in set(PHASES) - {"other", "fkat"}:
        when += f", during {crash['phase']}"
    return when


def _where(crash: Mapping[str, Any]) -> str:
    frame = user_frame(parse_stack(crash["stack"]))
    if not crash["location"]:
        return f"last seen at {frame.location}" if frame else ""
    if frame and frame.location == crash["location"] and frame.function != "<module>":
        return f"{crash['location']} in {frame.function}()"
    return str(crash["location"])


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]} to {ranks[-1]}"
    listed = ", ".join(map(str, ranks[:8]))
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {listed}{more}"


def recovery(run: Run, after: Event, rank: int | None) -> Message:
    whose = "" if rank is None else f" of rank {int(rank)}"
    headline = f" has recovered from the {after}{whose}, and got to step {run.step}."
    return _message(run, "recovered", rank, run.step, headline, {})


def finding(run: Run, found: Finding) -> Message:
    place = ""
    if found.rank is not None and run.world_size > 1:
        place += f" on rank {int(found.rank)}"
    if found.step:
        place += f" at step {int(found.step)}"
    rows = {
        "what": found.message,
        "kind": found.kind,
        "where": found.location,
        "line": found.source,
        "try": found.advice,
    }
    return _message(run, "finding", found.rank, found.step, f" has a finding{place}.", rows)


def withdrawal(run: Run, found: Finding) -> Message:
    rows = {"was": found.message, "kind": found.kind, "where": found.location}
    return _message(run, "withdrawn", found.rank, found.step, " has withdrawn a finding.", rows)


def end(run: Run, event: Event, summary: Mapping[str, Any]) -> Message:
    stop = summary["stop"] or {}
    metrics = summary["metrics"]
    losses = [name for name in metrics if "loss" in name]
    kinds = dict.fromkeys(found["kind"] for found in summary["findings"])
    rows = {
        "cause": stop.get("reason"),
        "last": ", ".join(f"{name} {float(metrics[name]):.4g}" for name in losses[:4]),
        "found": ", ".join(kinds),
        "next": _command("summary", run),
    }
    verb = "was stopped" if event == "stopped" else "has finished"
    took = format_seconds(float(summary["wall_seconds"]))
    headline = f" {verb} after step {run.step}, in {took}."
    return _message(run, event, stop.get("rank"), run.step, headline, rows)
