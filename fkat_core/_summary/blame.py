"""Which of several ranks' crashes is the cause, and which only followed from it."""

import enum
import itertools
import re
import signal
import traceback
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from fkat_core._cluster.agreement import Agreement
from fkat_core._events import PHASES, Cause, Crash
from fkat_core._plugins.manager import Plugins
from fkat_core._system import cells
from fkat_core._system.stacks import Frame, parse_stack, user_frame, without_ours
from fkat_core._text.messages import describe
from fkat_core._text.secrets import redact

_COLLECTIVE = re.compile(r"torch[/\\](distributed[/\\]|nn[/\\]parallel[/\\])")
_ROUTINE_CALLER = re.compile(r"[/\\](loops|parallel|fsdp)[/\\]|transformers[/\\]trainer")
_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|can't allocate memory")
_MAX_STACK = 100_000
_WATCHERS_DELAY = 0.5  # how much too late a watcher may put the time of a death


class _Whereabouts(enum.IntEnum):
    """Where a stuck rank is. The lower the value, the likelier it is that the rank is at fault."""

    OWN_CODE = 0
    CHOSEN_COLLECTIVE = 1
    WHERE_ANY_RANK_WAITS = 2


def from_exception(error: BaseException, **where: Any) -> Crash:
    cause: Cause = "exception"
    details: dict[str, Any] = {}
    message = describe(error)
    if isinstance(error, KeyboardInterrupt):
        cause = "interrupted"
        details["signal"] = "SIGINT"
        message = "interrupted by Ctrl-C or SIGINT"
    elif isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        cause = "exit"
        details["exit_code"] = code
        message = f"exited with code {code}"
        if isinstance(error.code, str):
            message += f": {redact(error.code)}"
    elif _is_out_of_memory(error, message):
        cause = "oom"

    stack = redact(cells.with_names("".join(traceback.format_exception(error))))
    return Crash(
        cause,
        message=message[:_MAX_STACK],
        stack=stack[-_MAX_STACK:],
        location=_location_of(error, message),
        **details,
        **where,
    )


def _is_out_of_memory(error: BaseException, message: str) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(message))


def _location_of(error: BaseException, message: str) -> str | None:
    frames = [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    # A DataLoader worker's error is raised again in the trainer, with the worker's stack in its message.
    innermost = user_frame(frames + parse_stack(message))
    return innermost.location if innermost else None


def inspected(crash: Crash, error: BaseException, plugins: Plugins) -> Crash:
    """The crash, with what a plugin can tell from the error."""
    if crash.cause not in ("exception", "oom"):
        return crash
    told = plugins.call("inspect_error", error=error, crash=crash)
    if not isinstance(told, Crash):
        return crash
    return attrs.evolve(told, unusual=map(redact, told.unusual))


def from_traceback(message: str, stack: str, **where: Any) -> Crash:
    """The crash for an exception of which only the text is left."""
    frame = user_frame(parse_stack(stack))
    return Crash(
        "exception",
        message=redact(message[:_MAX_STACK]),
        stack=redact(stack[-_MAX_STACK:]),
        location=frame.location if frame else None,
        **where,
    )


def from_exit_status(status: int, **where: Any) -> Crash:
    """The crash that an exit status stands for, negative for a signal. `where` are its other fields."""
    if status >= 0:
        return Crash("exit", message=f"exited with code {status}", exit_code=status, **where)
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    causes: dict[str, Cause] = {"SIGTERM": "terminated", "SIGINT": "interrupted"}
    message = "killed, cause unknown (SIGKILL)" if name == "SIGKILL" else f"ended by {name}"
    return Crash(causes.get(name, "signal"), message=message, signal=name, **where)


def culprit_first(crashes: Sequence[Crash]) -> list[Crash]:
    if not crashes:
        return []
    # A dead rank's peers can notice before its watcher does, so their times prove nothing.
    ordered = sorted(crashes, key=lambda crash: (crash.lost_a_peer, crash.time, crash.rank))
    for crash in ordered[1:]:
        if _led_to(crash, ordered[0]):
            ordered.remove(crash)
            ordered.insert(0, crash)
            break
    if not ordered[0].stuck:
        return ordered
    stuck = [crash for crash in ordered if crash.stuck]
    others = [crash for crash in ordered if not crash.stuck]
    return _most_suspect_first(stuck) + others


def _most_suspect_first(stuck: list[Crash]) -> list[Crash]:
    """Suspect a rank in its own code, then one with a rare stack, then the one that is furthest behind."""
    stacks = {crash.rank: tuple(parse_stack(crash.stack)) for crash in stuck}
    ranks_with_stack = Counter(stacks.values())

    def innocence(crash: Crash) -> tuple[object, ...]:
        stack = stacks[crash.rank]
        phase = PHASES.index(crash.phase) if crash.phase in PHASES else 0
        return _whereabouts(stack), ranks_with_stack[stack], crash.step, phase, crash.time

    return sorted(stuck, key=innocence)


def _led_to(death: Crash, first: Crash) -> bool:
    """Whether `death`, though dated a little later, caused the SIGTERM that ended `first`.

    A launcher answers a death with SIGTERM faster than the watcher can date the death. SIGABRT does not count, as a
    victim may abort too.
    """
    is_abrupt = death.cause in ("signal", "oom") and death.signal not in (None, "SIGABRT")
    was_told_to_end = first.cause == "terminated" and not first.stuck
    return is_abrupt and was_told_to_end and death.time < first.time + _WATCHERS_DELAY


def is_waiting(crash: Crash) -> bool:
    """Whether the rank is stuck in a call that other ranks have to join."""
    return crash.stuck and _whereabouts(parse_stack(crash.stack)) != _Whereabouts.OWN_CODE


def suspects(first: Crash, missing_ranks: Sequence[int]) -> list[int]:
    """The ranks that have no record, if even the first crash only followed from another rank's. Otherwise empty."""
    is_a_victim = first.lost_a_peer or is_waiting(first)
    is_explained = first.collective or first.action == "replace_node"
    return list(missing_ranks) if is_a_victim and not is_explained else []


def _whereabouts(stack: Sequence[Frame]) -> _Whereabouts:
    if any(frame.function == Agreement.at_boundary.__name__ for frame in stack):
        return _Whereabouts.WHERE_ANY_RANK_WAITS
    stack = without_ours(stack)
    if not stack:
        return _Whereabouts.OWN_CODE
    if stack[-1].function == "_engine_run_backward":
        return _Whereabouts.WHERE_ANY_RANK_WAITS
    if not _COLLECTIVE.search(stack[-1].file):
        return _Whereabouts.OWN_CODE

    own = user_frame(stack)
    in_libraries = itertools.takewhile(lambda frame: frame != own, reversed(stack))
    if any(_ROUTINE_CALLER.search(frame.file) for frame in in_libraries):
        return _Whereabouts.WHERE_ANY_RANK_WAITS
    return _Whereabouts.CHOSEN_COLLECTIVE
