"""`fkat profile`, `stop`, `tag` and `stacks`: requests to a live run."""

import argparse
import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from fkat_core._cli.outside_stacks import show_stacks
from fkat_core._cli.reading import add_run_argument, argument_type
from fkat_core._plugins.discovery import plugin_name
from fkat_core._plugins.options import FALSE_WORDS
from fkat_core._store import layout, mailbox
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder, RunFolderError
from fkat_core._store.record import MAX_NAME
from fkat_core._summary.lookup import find_run
from fkat_core._summary.status import crashes_of, current_processes, run_status
from fkat_core._system.processes import is_suspended
from fkat_core._system.stacks import format_stack, parse_dump
from fkat_core._text.messages import name_ranks, printable, say
from fkat_core._text.schedule_parser import parse_ranks

_PATIENCE = 10.0
_STACKS_PATIENCE = 5.0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("profile", help="have a live run record its next steps")
    add_run_argument(parser)
    parser.add_argument("plugin", metavar="PLUGIN", help="a profiler, such as torchprof or memray")
    parser.add_argument("--steps", type=_count, default=3, metavar="N", help="how many (3)")
    parser.add_argument(
        "--ranks",
        "--rank",
        type=argument_type(parse_ranks),
        help="such as 0,3 or 0-7; by default all",
    )
    parser.set_defaults(handler=_profile)

    parser = commands.add_parser(
        "stacks",
        help="show where each rank of a live run is, even in a hang",
    )
    target = parser.add_mutually_exclusive_group()
    add_run_argument(target)
    target.add_argument(
        "--pid",
        type=_count,
        help="any Python process and its children, though started without fkat",
    )
    parser.set_defaults(handler=_stacks)

    parser = commands.add_parser("stop", help="stop all ranks of a live run after the same step")
    add_run_argument(parser)
    parser.set_defaults(handler=_stop)

    parser = commands.add_parser("tag", help="set a tag on a live run, for `tag` schedules")
    add_run_argument(parser)
    parser.add_argument(
        "tag",
        type=_tag_and_value,
        metavar="NAME[=VALUE]",
        help="NAME=false switches it off",
    )
    parser.set_defaults(handler=_tag)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 9 or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _profile(parsed: argparse.Namespace) -> int:
    run = _live_run(parsed.run)
    plugin = plugin_name(parsed.plugin)
    _ask(run, {"kind": "profile", "plugin": plugin, "steps": parsed.steps, "ranks": parsed.ranks})
    where = name_ranks(parsed.ranks) if parsed.ranks else "every rank"
    steps = "step" if parsed.steps == 1 else f"{parsed.steps} steps"
    print(printable(f"{plugin} will record the next {steps} on {where}."))
    print(printable(f"  next  fkat summary {run.path}"))
    return 0


def _stop(parsed: argparse.Namespace) -> int:
    run = _live_run(parsed.run)
    reply = _ask(run, {"kind": "stop"})
    step = reply["step"]
    print(printable(f"{run.path.name} is at step {step}, and will stop within a few steps."))
    if not reply.get("acts_on_stop", True):
        problem = "no plugin of this run acts on a stop, so fkat writes no checkpoint."
        say(f"{problem} fkat-shutdown would.")
    return 0


def _tag_and_value(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not 0 < len(name) <= MAX_NAME:
        raise argparse.ArgumentTypeError(f"a tag's name has 1 to {MAX_NAME} characters")
    return name, value if equals else "true"


def _tag(parsed: argparse.Namespace) -> int:
    name, value = parsed.tag
    _ask(_live_run(parsed.run), {"kind": "tags", "tags": {name: value}})
    state = "off" if value.lower() in ("", *FALSE_WORDS) else "set"
    print(printable(f"The tag {name} is {state} on every rank."))
    return 0


def _stacks(parsed: argparse.Namespace) -> int:
    if parsed.pid:
        return show_stacks(parsed.pid)
    run = _live_run(parsed.run)
    answers = _collect_stacks(run)
    _print_stacks(answers)
    silent = [rank for rank in range(run.world_size) if rank not in answers]
    if silent:
        say(f"no answer from {name_ranks(silent)}. Run this command on that node.")
    return 0 if answers else 1


def _collect_stacks(run: RunFolder) -> dict[int, dict[str, Any]]:
    """By rank, a dict with its `stack`. A rank that has answered for itself also gives its stage, step and phase."""
    reply = _try_asking(run, {"kind": "stacks"}, _STACKS_PATIENCE) or {}
    answers = {int(rank): answer for rank, answer in reply.get("stacks", {}).items()}
    for rank, process in run.ranks.items():
        if rank in answers:
            continue
        if process.is_running and is_suspended(process.pid):
            # A signal would be handled as all its threads run on, and a dump of stacks that change can segfault.
            stack = "  It is suspended, so its stack cannot be read.\n"
        else:
            stack = _dump_by_signal(process)
        if stack:
            answers[rank] = {"stack": stack}
    return answers


def _print_stacks(answers: dict[int, dict[str, Any]]) -> None:
    """Print each different stack once, the rarest first."""
    ranks_by_stack = defaultdict(list)
    for rank, answer in sorted(answers.items()):
        ranks_by_stack[answer["stack"]].append(rank)
    for ranks in sorted(ranks_by_stack.values(), key=len):
        answer = answers[ranks[0]]
        heading = name_ranks(ranks).capitalize()
        if answer.get("stage"):
            heading += f", {answer['stage']} step {answer['step']}, in {answer['phase']}"
        print(printable(f"{heading} (innermost call last):\n{answer['stack']}"))


def _dump_by_signal(process: Process) -> str:
    """A rank's stack as faulthandler dumps it on a signal, which works even while the GIL is held. Empty on failure.

    The signal goes to a thread of ours, so that it interrupts nothing.
    """
    started = process.last_event("plugins") or {}
    if not process.is_running or not started.get("dump_signal"):
        return ""
    path = process.folder / layout.STACKS_FILE
    with contextlib.suppress(OSError):
        start = path.stat().st_size
        if os.path.exists(f"/proc/{process.pid}/task/{started['dump_thread']}"):
            os.kill(started["dump_thread"], started["dump_signal"])
            _wait_for_dump(path, start)
        dump = path.read_bytes()[start:].decode(errors="replace")
        return format_stack(parse_dump(dump, process.info.get("thread")))
    return ""


def _wait_for_dump(path: Path, start: int) -> None:
    """Wait up to three seconds, until the file has grown beyond `start` and has stopped growing."""
    last_size = start
    for _ in range(30):
        time.sleep(0.1)
        size = path.stat().st_size
        if size > start and size == last_size:
            return
        last_size = size


def _live_run(name: str | None) -> RunFolder:
    run = RunFolder(find_run(name))
    alive = [process for process in run.ranks.values() if process.alive]
    if not alive:
        status = run_status(run, crashes_of(current_processes(run)))
        raise RunFolderError(f"{run.path.name} is not running: its status is {status}.")
    owner = alive[0].info.get("user")
    if owner != os.geteuid():
        problem = f"{run.path.name} belongs to user {owner}, and only its owner can steer it."
        raise RunFolderError(problem)
    return run


def _ask(run: RunFolder, request: dict[str, Any]) -> dict[str, Any]:
    reply = _try_asking(run, request, _PATIENCE)
    if reply is None:
        raise RunFolderError(
            f"{run.path.name} did not take the request within {_PATIENCE:.0f} s, "
            "so it is withdrawn. Either this folder is a copy, "
            "or native code holds the job's GIL: `fkat stacks` shows where."
        )
    if "error" in reply:
        raise RunFolderError(str(reply["error"]))
    return reply


def _try_asking(run: RunFolder, request: dict[str, Any], patience: float) -> dict[str, Any] | None:
    if len(layout.encode(request)) > mailbox.MAX_REQUEST_BYTES:
        raise RunFolderError(f"a request may have {mailbox.MAX_REQUEST_BYTES:,} bytes.")
    try:
        sent = mailbox.send(run.path, request)
    except OSError as error:
        raise RunFolderError(f"cannot leave a request in {run.path}: {error.strerror}.") from None
    answer = mailbox.answer_to(sent)
    deadline = time.monotonic() + patience
    try:
        while time.monotonic() < deadline:
            # The folder is listed, as NFS remembers that a name was missing.
            if answer.name in os.listdir(answer.parent):
                return layout.decode(answer.read_bytes())
            time.sleep(0.02)
        return None
    finally:
        sent.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
