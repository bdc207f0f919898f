"""What the page says first: how the run ended, and what to do next."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fkat_core.toolkit import name_ranks

LABELS = {
    "startup": "start-up",
    "wait": "other ranks",
    "checkpoint": "checkpoints",
    "predict": "inference",
    "other": "the rest",
}
_STATES = {"finished": "Finished", "running": "Still running after"}
_STOP_REASONS = {
    "SIGTERM": "it got SIGTERM, as in a preemption",
    "fkat stop": "somebody ran `fkat stop`",
}
_VERBS = {
    "exception": "raised an exception",
    "oom": "ran out of memory",
    "hang": "got stuck",
    "interrupted": "was interrupted",
    "terminated": "was terminated",
    "exit": "exited",
}

Summary = Mapping[str, Any]


class BrokenLoss(NamedTuple):
    """A loss that is NaN or infinite `since` a step: from then on if it `lasts`, or else at times."""

    name: str
    value: str
    since: int
    lasts: bool


def broken_loss(losses: Sequence[Mapping[str, Any]]) -> BrokenLoss | None:
    """The loss that was NaN or infinite in the last attempt, if any, whether or not a plugin made a finding of it."""
    found = []
    for curve in losses:
        points = curve["lines"][-1]
        broken = [(step, value) for step, value in points if isinstance(value, str)]
        if broken:
            since, value = broken[0]
            lasts = points[-len(broken) :] == broken
            found.append(BrokenLoss(curve["name"], value, since, lasts))
    return min(found, key=lambda loss: (not loss.lasts, loss.since), default=None)


def badge(summary: Summary, findings: int, loss: BrokenLoss | None) -> tuple[str, str]:
    """The status in words, and its tone. Only a run with nothing wrong is `good`."""
    status = summary["status"]
    if status == "failed":
        return status, "faint" if is_preempted(summary["crash"]) else "alarm"
    if status == "running" and summary["crash"]:
        return "stuck", "alarm"
    if loss:
        return f"{status}, loss {loss.value}", "alarm" if loss.lasts else "notice"
    if status == "finished":
        return status, "notice" if findings else "good"
    return status, "faint" if status == "stopped" else "active"


def label(part: str) -> str:
    """The one name of a phase or another part of the time, in every chart and table."""
    return LABELS.get(part, part.replace("_", " "))


def main_stage(summary: Summary) -> str:
    """Training, unless the run only evaluated."""
    batches = summary["batches"]
    return "train" if batches["train"] else str(max(batches, key=batches.get))


def is_preempted(crash: Summary | None) -> bool:
    """Whether the whole job was terminated, which is no rank's fault, unlike a signal that only one rank got."""
    if not crash or crash["cause"] != "terminated" or crash["stuck"]:
        return False
    return {victim["cause"] for victim in crash["victims"]} != {"exception"}


def headline(summary: Summary, findings: int, loss: BrokenLoss | None) -> str:
    crash = summary["crash"]
    stop = summary["stop"]
    if stop and (not crash or is_preempted(crash)):
        reason = _STOP_REASONS.get(stop["reason"], stop["reason"])
        return f"Stopped cleanly after {_step(stop)}: {reason}."
    if crash:
        return _headline_of_crash(crash, summary)
    progress = _progress(summary)
    if loss and loss.lasts:
        return f"{progress}, but `{loss.name}` was {loss.value} from step {loss.since:,} on."
    if loss:
        return f"{progress}, but `{loss.name}` was {loss.value} at times, first at step {loss.since:,}."
    noun = "finding" if findings == 1 else "findings"
    return f"{progress}, with {findings or 'no'} {noun}."


def _headline_of_crash(crash: Summary, summary: Summary) -> str:
    if crash["step"]:
        when = f"at {_step(crash)}"
        if crash["phase"] not in (None, "other", "fkat"):
            when += f", during {name_phase(crash['phase'])}"
    elif summary["steps"]:
        when = "while starting up again"
    else:
        when = "before its first step"
    if crash["suspects"]:
        suspects = name_ranks(crash["suspects"])
        return (
            f"Rank {crash['rank']} waited in vain for another rank {when}. "
            f"The cause probably lies with {suspects}, of which this folder has nothing."
        )
    subject = "The job" if is_preempted(crash) else f"Rank {crash['rank']}"
    is_live_hang = crash["cause"] == "hang" and summary["status"] == "running"
    verb = "is stuck" if is_live_hang else _VERBS.get(crash["cause"], "died")
    return f"{subject} {verb} {when}."


def _progress(summary: Summary) -> str:
    """Such as `Finished 100 steps`."""
    stage = main_stage(summary)
    if stage == "train":
        count = summary["steps"]
        unit = "step" if count == 1 else "steps"
    else:
        count = summary["batches"][stage]
        unit = f"{stage} batch" if count == 1 else f"{stage} batches"
    status = summary["status"]
    state = _STATES.get(status, f"{status.capitalize()} after")
    return f"{state} {count:,} {unit}"


def next_step(summary: Summary, findings: int, loss: BrokenLoss | None) -> str:
    """What to do about a run that has not crashed."""
    run = shlex.quote(summary["folder"])
    if loss and not findings:
        return f"Check the batches and the learning rate up to step {loss.since:,}, and resume from before it."
    if summary["status"] == "running":
        return f"This page does not update. `fkat watch {run}` follows the run."
    if summary["stop"]:
        return "Start the job again from its last checkpoint, if it is to go on."
    if findings:
        return "Start with the first finding below."
    if summary["status"] == "failed" or not any(summary["batches"].values()):
        return "No step was recorded. Read the job's output for an error, and check that it reaches its training loop."
    faster = ""
    if summary.get("hotspots"):
        faster = "To make it faster, start with the lines that took longest. "
    return f"Nothing needs mending. {faster}To judge a change, run `fkat compare {run} NEW_RUN`."


def _step(event: Summary) -> str:
    unit = "step" if event["stage"] in (None, "train") else f"{event['stage']} batch"
    return f"{unit} {event['step']:,}"


def name_phase(phase: str) -> str:
    return {"wait": "the wait for other ranks", "checkpoint": "a checkpoint"}.get(phase, phase)
