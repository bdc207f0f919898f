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

_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


def main(target: dict[str, Any], seen: dict[str, Any]) -> None:
    if seen["kind"] == "recovery":
        fkat_core.report_recovery(target["folder"])
    else:
        is_dead_or_frozen = not seen.get("responds") and seen["kind"] != "overdue"
        crash, is_idle = explain(target, seen), seen["kind"] == "idle" or bool(seen.get("is_over"))
        fkat_core.report_crash(
            target["folder"], crash, deliver=is_dead_or_frozen, idle=is_idle, losses=target["losses"]
        )


def explain(target: dict[str, Any], seen: dict[str, Any]) -> Crash:
    state = seen["state"]
    where = {"rank": target["rank"], "step": int(state["step"]), "time": seen["time"]}
    if state["stage"] >= 0:
        where |= {"stage": target["stages"][int(state["stage"])], "phase": target["phases"][int(state["phase"])]}
    try:
        dumps = Path(target["stacks"]).read_text(errors="replace")
    except OSError:
        dumps = ""
    crash, frames = (_death if seen["kind"] == "death" else _hang)(target, seen, dumps, where)
    if not frames:
        heading = "The stack as last seen, a moment earlier:\n"
        last = fkat_core.parse_stack(seen["last_stack"])
        return attrs.evolve(crash, stack=heading + fkat_core.format_stack(last)) if last else crash
    own = fkat_core.user_frame(frames)
    crash = attrs.evolve(crash, stack=fkat_core.format_stack(frames), location=own and own.location)
    awaits_batch = any(frame.function == "_try_get_data" for frame in frames) or crash.phase == "input"
    return _with_workers(crash, target) if crash.stuck and awaits_batch else crash


def _with_workers(crash: Crash, target: dict[str, Any]) -> Crash:
    """The rank only waits, and the line at fault is in a worker. Those that are merely busy have moved by now."""
    earlier = busy_workers(Path(target["folder"]), target["pid"])
    later = busy_workers(Path(target["folder"]), target["pid"]) if len(earlier) > 1 else earlier
    if not (worker := next((one for one in later if one in earlier), next(iter(later), None))):
        return crash
    message, own = f"{crash.message}, in its DataLoader worker {worker.pid}", fkat_core.user_frame(worker.frames)
    if _is_forked_and_locked_out(worker.pid, target["pid"]):
        message += (
            ". The worker was forked, and waits for a lock. One that another thread held at the fork is never "
            'released, which multiprocessing_context="spawn" avoids'
        )
    location = own.location if own else crash.location
    return attrs.evolve(crash, message=message, stack=crash.stack + worker.text, location=location)


def _is_forked_and_locked_out(worker: int, trainer: int) -> bool:
    with contextlib.suppress(OSError):
        is_forked = Path(f"/proc/{worker}/cmdline").read_bytes() == Path(f"/proc/{trainer}/cmdline").read_bytes()
        return is_forked and "futex" in Path(f"/proc/{worker}/wchan").read_text()
    return False


def _hang(target: dict[str, Any], seen: dict[str, Any], dumps: str, where: dict[str, Any]) -> tuple[Crash, list[Frame]]:
    waited = format_seconds(seen["seconds"])
    if seen["kind"] == "overdue":
        message = f"killed, as native code still held the GIL {waited} after the signal to stop"
        crash = Crash("terminated", message=message, signal="SIGTERM", stuck=True, **where)
    else:
        frozen = "" if seen["responds"] else ", and no Python thread runs: the GIL is held or the process is suspended"
        crash = Crash("hang", message=f"no progress for {waited}{frozen}", stuck=True, **where)
    if seen["kind"] == "idle":
        return crash, fkat_core.parse_stack(seen["last_stack"])
    return crash, fkat_core.parse_dump(dumps, target["thread"])


def _death(
    target: dict[str, Any], seen: dict[str, Any], dumps: str, where: dict[str, Any]
) -> tuple[Crash, list[Frame]]:
    status, frames = seen["status"], []
    if fatal := re.search(r"Fatal Python error: (.*)", dumps):
        dump = dumps[fatal.end() :]
        frames = fkat_core.parse_dump(dump, None) or fkat_core.parse_dump(dump, target["thread"])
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
