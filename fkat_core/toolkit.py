"""What several plugins need, so that each does not write it again. Importing it imports no torch."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from fkat_core._events import Crash, Finding
from fkat_core._system.accelerator import device_of, initialized_cuda, is_capturing
from fkat_core._system.collector import collections_put_off
from fkat_core._system.data_workers import WorkerStack, busy_workers, in_dataloader_workers
from fkat_core._system.descriptors import kind_of_file, open_files
from fkat_core._system.files import copy_atomically, write_atomically
from fkat_core._system.helpers import Helper, run_command
from fkat_core._system.launch_folder import launch_folder
from fkat_core._system.patches import patch
from fkat_core._system.processes import descendants, exit_with_parent, is_alive, set_helper_variable
from fkat_core._system.py_spy import find_py_spy
from fkat_core._system.remote import connect, upload
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.sources import own_modules, redacted_sources
from fkat_core._system.stacks import is_ours
from fkat_core._system.threads import own_threads, start_thread, switch_interval
from fkat_core._system.unseen_like_importlib_bootstrap import WRAPPER_FUNCTIONS, Result
from fkat_core._system.worker import serve
from fkat_core._system.wrapping import around_teardown, wrap
from fkat_core._text.json_secrets import move_redacted, redact_json
from fkat_core._text.messages import describe, name_ranks, name_samples, name_trial, what_to_do
from fkat_core._text.secrets import declare_secret, redact_command

if TYPE_CHECKING:
    from fkat_core._runtime.run import Run

__all__ = [
    "WRAPPER_FUNCTIONS",
    "Helper",
    "Result",
    "WorkerStack",
    "before_teardown",
    "busy_workers",
    "collections_put_off",
    "connect",
    "copy_atomically",
    "crash_tags",
    "crash_text",
    "declare_secret",
    "descendants",
    "device_of",
    "exit_with_parent",
    "find_py_spy",
    "finding_tags",
    "in_dataloader_workers",
    "initialized_cuda",
    "is_alive",
    "is_capturing",
    "is_ours",
    "kind_of_file",
    "launch_folder",
    "move_redacted",
    "name_ranks",
    "name_samples",
    "never_compiled",
    "open_files",
    "own_modules",
    "own_threads",
    "patch",
    "redact_command",
    "redact_json",
    "redacted_sources",
    "reraise_if_from_handler",
    "run_command",
    "serve",
    "set_helper_variable",
    "start_thread",
    "switch_interval",
    "upload",
    "what_to_do",
    "withdrawal_tags",
    "wrap",
    "write_atomically",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function, callees: bool = True) -> Function:
    """Keep torch.compile from taking up a function and, unless `callees` is false, whatever it calls.

    Dynamo takes up every frame that runs after a graph break. `torch.compiler.disable` would add a break,
    and spend seconds importing Dynamo. Use the result in the function's place.
    """
    frames = importlib.import_module("torch._C._dynamo.eval_frame")
    action = getattr(frames, "_FrameAction", None)
    if action:
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)  # noqa: SLF001
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function
    frames.skip_code(function.__code__)  # before torch 2.7, where that does not extend to its callees
    return cast(Function, _with_dynamo_off(function, frames)) if callees else function


def _with_dynamo_off(function: Callable[..., Any], frames: Any) -> Callable[..., Any]:
    is_traced = importlib.import_module("torch.compiler").is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return function(*args, **kwargs)
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    frames.skip_code(is_traced.__code__)
    frames.skip_code(call.__code__)
    return functools.wraps(function)(call)


def before_teardown(run: "Run", function: Callable[[], object]) -> contextlib.AbstractContextManager[object]:
    """Until the result is left, call a function in `destroy_process_group`, while ranks can still reach each other."""
    as_the_plugin = contextvars.copy_context().run

    @contextlib.contextmanager
    def first() -> Iterator[None]:
        try:
            as_the_plugin(function)
        except Exception as error:  # this is the job's own call, so no guard stands behind us
            reraise_if_from_handler(error)
            as_the_plugin(run.warn, f"its last exchange with the other ranks failed: {describe(error)}")
        yield

    return around_teardown(first)


def crash_text(crash: Crash) -> str:
    """The cause, step and message, what was unusual, and then the stack."""
    return "\n".join([f"{crash.cause} at step {crash.step}: {crash.message}", *crash.unusual, crash.stack]).strip()


def finding_tags(run: "Run", finding: Finding, prefix: str, separator: str) -> dict[str, str]:
    """A finding as a tracker's tag. A large job has one for each kind, and not for each rank."""
    trial = f"In {name_trial(finding.trial, finding.trial_step)}" if finding.trial else None
    text = "\n".join(filter(None, [finding.message, trial, finding.location, *finding.evidence, finding.advice]))
    name = [prefix, finding.kind]
    if trial:
        name.append(f"trial{finding.trial}")
    if finding.rank and run.thins_trackers:
        text = f"rank {finding.rank}: {text}"
    elif finding.rank:
        name.append(f"rank{finding.rank}")
    return {separator.join(name): text}


def withdrawal_tags(run: "Run", finding: Finding, prefix: str, separator: str) -> dict[str, str]:
    """The tag of a finding that was withdrawn. It says so, unless another finding has the same name."""
    (name,) = finding_tags(run, finding, prefix, separator)
    texts = {name: f"Withdrawn: {finding.message}"}
    for standing in run.findings:
        texts |= finding_tags(run, standing, prefix, separator)
    return {name: texts[name]}


def crash_tags(run: "Run", crash: Crash, prefix: str, separator: str) -> dict[str, str]:
    """A crash as a tracker's tags.

    A large job has one for each way of dying, so that the launcher's SIGTERMs do not overwrite the cause.
    """
    texts = {}
    if crash.rank == 0 or not run.thins_trackers:
        texts[f"rank{crash.rank}"] = crash_text(crash)
    culprit = run.culprit() if run.thins_trackers else None
    if culprit:
        texts[culprit.signal or culprit.cause] = f"rank {culprit.rank}: {crash_text(culprit)}"
    return {f"{prefix}{separator}{name}": text for name, text in texts.items()}
