"""Turns what the watcher saw into a Crash, and has the core record and deliver it."""

import contextlib
import json
import re
import signal
import sys
from pathlib import Path
from typing import Any

import attrs

import fkat_core
from fkat_core import Crash, Frame, format_seconds
from fkat_core.toolkit import busy_workers
from fkat_crash._collectives.blame import BACKGROUND_ABORT

_CrashAndFrames = tuple[Crash, list[Frame]]

_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


def main(target: dict[str, Any], seen: dict[str, Any]) -> None:
    """Report a crash or a recovery. `target` is the core's description of the rank, and `seen` the watcher's report."""
    if seen["kind"] == "recovery":
        fkat_core.report_recovery(target["folder"])
    else:
        is_dead_or_frozen = not seen.get("responds") and seen["kind"] != "overdue"
        is_idle = seen["kind"] == "idle" or bool(seen.get("is_over"))
        fkat_core.report_crash(
            target["folder"],
            explain(target, seen),
            deliver=is_dead_or_frozen,
            idle=is_idle,
            losses=target["losses"],
        )


def explain(target: dict[str, Any], seen: dict[str, Any]) -> Crash:
    state = seen["state"]
    where = {"rank": target["rank"], "step": int(state["step"]), "time": seen["time"]}
    if state["stage"] >= 0:
        where["stage"] = target["stages"][int(state["stage"])]
        where["phase"] = target["phases"][int(state["phase"])]
    try:
        dumps = Path(target["stacks"]).read_text(errors="replace")
    except OSError:
        dumps = ""
    if seen["kind"] == "death":
        crash, frames = _death(seen, dumps, target["thread"], where)
    else:
        crash, frames = _hang(seen, dumps, target["thread"], where)
    if not frames:
        return _with_last_stack(crash, seen["last_stack"])
    own = fkat_core.user_frame(frames)
    location = own.location if own else None
    crash = attrs.evolve(crash, stack=fkat_core.format_stack(frames), location=location)
    is_in_loader = any(frame.function == "_try_get_data" for frame in frames)
    if crash.stuck and (is_in_loader or crash.phase == "input"):
        return _with_workers(crash, target)
    return crash


def _with_last_stack(crash: Crash, last_stack: str) -> Crash:
    frames = fkat_core.parse_stack(last_stack)
    if not frames:
        return crash
    heading = "The stack as last seen, a moment earlier:\n"
    return attrs.evolve(crash, stack=heading + fkat_core.format_stack(frames))


def _with_workers(crash: Crash, target: dict[str, Any]) -> Crash:
    """Add the stack and line of the stuck DataLoader worker to the crash of a rank that waits for it.

    If several are busy they are looked at twice, and one that has not moved is preferred.
    """
    folder = Path(target["folder"])
    earlier = busy_workers(folder, target["pid"])
    later = busy_workers(folder, target["pid"]) if len(earlier) > 1 else earlier
    if not later:
        return crash
    unmoved = [worker for worker in later if worker in earlier]
    worker = (unmoved or later)[0]
    own = fkat_core.user_frame(worker.frames)
    message = f"{crash.message}, in its DataLoader worker {worker.pid}"
    if _is_forked_and_locked_out(worker.pid, target["pid"]):
        message += (
            ". The worker was forked, and waits for a lock. One that another thread held at the fork is never "
            'released, which multiprocessing_context="spawn" avoids'
        )
    location = own.location if own else crash.location
    return attrs.evolve(crash, message=message, stack=crash.stack + worker.text, location=location)


def _is_forked_and_locked_out(worker: int, trainer: int) -> bool:
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{worker}/cmdline").read_bytes()
        is_forked = command == Path(f"/proc/{trainer}/cmdline").read_bytes()
        return is_forked and "futex" in Path(f"/proc/{worker}/wchan").read_text()
    return False


def _hang(seen: dict[str, Any], dumps: str, thread: int, where: dict[str, Any]) -> _CrashAndFrames:
    waited = format_seconds(seen["seconds"])
    if seen["kind"] == "overdue":
        message = f"killed, as native code still held the GIL {waited} after the signal to stop"
        crash = Crash("terminated", message=message, signal="SIGTERM", stuck=True, **where)
    else:
        message = f"no progress for {waited}"
        if not seen["responds"]:
            message += ", and no Python thread runs: the GIL is held or the process is suspended"
        crash = Crash("hang", message=message, stuck=True, **where)
    if seen["kind"] == "idle":
        return crash, fkat_core.parse_stack(seen["last_stack"])
    return crash, fkat_core.parse_dump(dumps, thread)


def _death(seen: dict[str, Any], dumps: str, thread: int, where: dict[str, Any]) -> _CrashAndFrames:
    status = seen["status"]
    frames: list[Frame] = []
    fatal = re.search(r"Fatal Python error: (.*)", dumps)
    if fatal:
        dump = dumps[fatal.end() :]
        frames = fkat_core.parse_dump(dump, None) or fkat_core.parse_dump(dump, thread)
        if status is None and fatal[1] in _FATAL_SIGNALS:
            status = -_FATAL_SIGNALS[fatal[1]]
    if seen["oom"] and status in (None, -signal.SIGKILL):
        message = f"killed for lack of memory: oom_kill rose in {seen['oom']}"
        return Crash("oom", message=message, signal="SIGKILL", **where), frames
    if status is None:  # an exit and a fault leave a trace of their own, and SIGKILL cannot
        message = "killed, cause unknown: most likely by SIGKILL, but this system does not tell us the status"
        return Crash("signal", message=message, signal="SIGKILL", **where), frames
    crash = fkat_core.crash_from_exit_status(status, **where)
    if fatal and status == -signal.SIGABRT and not fkat_core.parse_dump(dump, None):
        crash = attrs.evolve(crash, message=BACKGROUND_ABORT)
    return crash, frames


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
