"""What several plugins need, so that each does not write it again. Importing it imports no torch."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from fkat_core._events import Crash, Finding
from fkat_core._system.accelerator import device_of, is_capturing
from fkat_core._system.data_workers import WorkerStack, busy_workers, in_dataloader_workers
from fkat_core._system.files import copy_atomically, write_atomically
from fkat_core._system.patches import patch
from fkat_core._system.processes import exit_with_parent
from fkat_core._system.remote import connect, upload
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.threads import own_threads, start_thread, switch_interval
from fkat_core._system.worker import serve
from fkat_core._text.messages import name_ranks, name_trial
from fkat_core._text.secrets import redact_command, redact_json

__all__ = [
    "WorkerStack",
    "busy_workers",
    "connect",
    "copy_atomically",
    "crash_text",
    "device_of",
    "exit_with_parent",
    "finding_text",
    "in_dataloader_workers",
    "is_capturing",
    "name_ranks",
    "never_compiled",
    "own_threads",
    "patch",
    "redact_command",
    "redact_json",
    "reraise_if_from_handler",
    "serve",
    "start_thread",
    "switch_interval",
    "tracker_texts",
    "upload",
    "write_atomically",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function, callees: bool = True) -> Function:
    """Keep torch.compile from taking up a function and, unless `callees` is false, whatever it calls.

    Dynamo takes up every frame that runs after a graph break. `torch.compiler.disable` would add a break,
    and spend seconds importing Dynamo.
    """
    frames = importlib.import_module("torch._C._dynamo.eval_frame")
    if action := getattr(frames, "_FrameAction", None):
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)  # noqa: SLF001
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        frames.skip_code(function.__code__)
    return function


def finding_text(finding: Finding) -> str:
    """The message, trial, location, evidence and advice, a line each, for a tracker that takes text."""
    trial = f"In {name_trial(finding.trial, finding.trial_step)}" if finding.trial else None
    return "\n".join(filter(None, [finding.message, trial, finding.location, *finding.evidence, finding.advice]))


def crash_text(crash: Crash) -> str:
    """The cause, step and message, then the stack."""
    return f"{crash.cause} at step {crash.step}: {crash.message}\n{crash.stack}".strip()


def tracker_texts(run: Any, item: Finding | Crash, prefix: str, separator: str) -> dict[str, str]:
    """A finding or a crash as a tracker's tags, whose number does not grow with the ranks of a large job.

    Such a job has one for each way of dying, so that the launcher's SIGTERMs do not overwrite the cause.
    """
    texts: dict[tuple[str, ...], str] = {}
    if isinstance(item, Finding):
        name, text = (item.kind, *[f"trial{item.trial}"] * bool(item.trial)), finding_text(item)
        if item.rank and run.thins_trackers:
            text = f"rank {item.rank}: {text}"
        elif item.rank:
            name += (f"rank{item.rank}",)
        texts[name] = text
    else:
        if not (run.thins_trackers and item.rank):
            texts[f"rank{item.rank}",] = crash_text(item)
        if run.thins_trackers and (culprit := run.culprit()):
            texts[culprit.signal or culprit.cause,] = f"rank {culprit.rank}: {crash_text(culprit)}"
    return {separator.join([prefix, *name]): text for name, text in texts.items()}
