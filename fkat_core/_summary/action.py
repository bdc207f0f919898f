"""What to do about a crash: mend something, run it again, or move to another machine."""

import re
from collections.abc import Sequence

import attrs

from fkat_core._events import Action, Crash

_BROKEN_DEVICE = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|CUDA driver initialization failed"
    r"|CUDA-capable device\S* is\S* busy or unavailable|CUDA unknown error|system not yet initialized"
)
_TRANSIENT = re.compile(
    r"\b(Connection(Reset|Refused|Aborted)?Error|(Read|Connect)Timeout(Error)?|TimeoutError|EndpointConnectionError"
    r"|RemoteDisconnected|IncompleteRead|ChunkedEncodingError|RendezvousConnectionError|ncclSystemError):"
    r"|Stale file handle|Input/output error|Transport endpoint is not connected|Temporary failure in name resolution"
    r"|Connection (timed out|refused)|Network is unreachable|No route to host|Address already in use"
    r"|Too Many Requests|Bad Gateway|Service Unavailable|Gateway Time-?out|Internal Server Error|\(SlowDown\)"
)
_DEAD_WORKER = re.compile(r"DataLoader worker .*(killed by signal: (?!Bus)|exited unexpectedly)")

_BY_SHORTAGE = {
    "open files": "Close the files that it leaves open, or raise `ulimit -n`.",
    "shared memory": "Enlarge /dev/shm, or lower num_workers or prefetch_factor.",
    "disk space": "Free some, or write to another disk.",
}
_BY_SIGNAL = {
    "SIGSEGV": (
        "Native code used memory that is not its own. Check the inputs of the innermost call, and that each "
        "compiled extension was built for this torch."
    ),
    "SIGABRT": "A native library gave up. Read the end of the job's standard error, where it usually says why.",
    "SIGBUS": "Mapped memory was not there. Check that /dev/shm has room, and that no mapped file was cut short.",
    "SIGILL": "Native code used an instruction that this CPU lacks. Build the innermost call's library for this CPU.",
    "SIGFPE": "Native code divided an integer by zero. Check the innermost call's inputs for an empty dimension.",
}


def with_action(crash: Crash, earlier: Sequence[Crash]) -> Crash:
    """The crash with its `action` and `advice`, unless a plugin has already chosen an action.

    `earlier` are the culprits of the attempts before.
    """
    if crash.action:
        return crash
    action, advice = _by_cause(crash)
    is_from_outside = crash.cause in ("terminated", "interrupted") or action == "replace_node"
    repeats = [other for other in earlier if _manner(other) == _manner(crash)]
    if repeats and not is_from_outside:
        before = "An earlier attempt" if len(repeats) == 1 else f"{len(repeats)} earlier attempts"
        repetition = f"{before} ended the same way at the same step, so another would too."
        advice = repetition if action == "retry" else f"{repetition} {advice}"
        action = "fix"
    return attrs.evolve(crash, action=action, advice=advice)


def _by_cause(crash: Crash) -> tuple[Action, str]:
    match crash.cause:
        case "terminated" if crash.stuck:
            return "retry", f"It was stuck when it was told to end. {_for_a_hang(crash)}"
        case "terminated":
            return "retry", "It was told to end, as in a preemption, which is nobody's fault."
        case "interrupted":
            return "unknown", ("Somebody interrupted it. If it seemed stuck, look at its line, or else restart it.")
        case "oom":
            return "fix", "It needs more memory than it has. Lower the batch size, or give it more."
        case "exception":
            return _for_an_exception(crash)
        case "exit":
            return "fix", "The job's own code ended it."
        case "signal":
            return _for_a_signal(crash)
    return "unknown", _for_a_hang(crash)


def _for_an_exception(crash: Crash) -> tuple[Action, str]:
    if _BROKEN_DEVICE.search(crash.message):
        return "replace_node", f"The error is one of the GPU or its driver, on {crash.host}."
    if crash.lost_a_peer:
        return "retry", "It lost a peer, and no rank in this folder shows a fault of its own."
    if crash.ran_out_of:
        cure = _BY_SHORTAGE.get(crash.ran_out_of, "")
        return "fix", f"It ran out of {crash.ran_out_of}. {cure}".strip()
    if _TRANSIENT.search(crash.message):
        return "retry", "Errors of the network or of storage usually pass."
    if _DEAD_WORKER.search(crash.message):
        return "unknown", (
            "A DataLoader worker died. Check whether the host ran out of memory. "
            "If not, run it with num_workers=0, so that the fault shows in the job itself."
        )
    return "fix", "The job's own code raised it."


def _for_a_signal(crash: Crash) -> tuple[Action, str]:
    if crash.signal is None or crash.signal == "SIGKILL":
        return "retry", "It was killed from outside, with no sign of a fault of its own."
    if str(crash.signal) in _BY_SIGNAL:
        return "unknown", _BY_SIGNAL[crash.signal]
    advice = "Find out what sends that, or give it a handler."
    return "unknown", f"It does not handle {crash.signal}. {advice}"


def _for_a_hang(crash: Crash) -> str:
    if not crash.collective:
        return "Find out what its innermost call waits for, such as a lock or a server, and give that a timeout."
    if crash.collective.get("reason") == "all_joined":
        return "Run it with NCCL_DEBUG=INFO to see which link fails, and try other nodes."
    operation = crash.collective.get("operation")
    return (
        f"Find out what keeps rank {crash.rank} from the {operation}: a call that blocks at its line, or a condition "
        "that skips it. Every rank has to make each collective."
    )


def _manner(crash: Crash) -> tuple[object, ...]:
    """What two crashes have in common if the job ended in the same way."""
    error = crash.message.partition(":")[0] if crash.cause == "exception" else None
    return crash.cause, crash.signal, error, crash.stage, crash.step
