"""What the GPUs said before a crash, for the summary."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fkat_core import Crash, Process, RunFolder, Section, format_seconds
from fkat_hardware import _xids
from fkat_hardware._health import KIND, MEMORY_FAULTS, recorded_xids

KEY = "gpu_events"
_RECENT = 1800.0  # seconds, as a hang is reported that much later
_RECOVERY_METRIC = "hardware/gpu_recovery_action"
_FROM_THE_GPU = re.compile(r"CUDA|CUBLAS|cuDNN|NCCL", re.IGNORECASE)
_WHOSE = {
    "hardware": "the device",
    "transient": "the device",
    "application": "a program",
    "harmless": "no fault",
    "unknown": "unknown",
}


class _Report(NamedTuple):
    """`what` a GPU reported at a `time`, whose fault that is, and NVIDIA's `remedy`."""

    time: float
    blame: str
    what: str
    remedy: str


def events(folder: RunFolder, crash: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The GPU faults of every rank, and the crashed rank's other Xids. None if no GPU was watched.

    All ranks count, as the rank that fails first need not have the bad GPU.
    """
    found = []
    for rank, process in folder.ranks.items():
        for report in _of_rank(process, with_xids=rank == crash["rank"]):
            event = {
                "rank": rank,
                "seconds_before": crash["time"] - report.time,
                "blame": report.blame,
                "what": report.what,
                "remedy": report.remedy,
            }
            found.append(event)
    crashed = folder.ranks.get(crash["rank"])
    if not found and not (crashed and "hardware/gpu_index" in crashed.latest_metrics()):
        return None
    return sorted(found, key=lambda event: (event["blame"] != "hardware", -event["seconds_before"]))


def blame_the_gpu(processes: Sequence[Process], crashes: Sequence[Crash]) -> list[Crash] | None:
    """The crashes with a new culprit and action if a GPU failed shortly before, on any rank, and otherwise None.

    Such a fault is a likelier cause than whatever error came of it.
    """
    if crashes[0].cause in ("terminated", "interrupted"):
        return None
    since = crashes[0].time - _RECENT
    return _leave_the_node(processes, crashes, since) or _restart(processes, crashes, since)


def section(found: list[dict[str, Any]]) -> Section:
    if not found:
        return Section("No fault of that rank's GPU was seen before the crash.")
    rows = [
        (
            event["rank"],
            _when(event["seconds_before"]),
            _WHOSE[event["blame"]],
            event["what"],
        )
        for event in found
    ]
    title = "What the GPUs reported around the crash:"
    return Section(title, rows, columns=("rank", "seen", "cause", "what"))


def _leave_the_node(
    processes: Sequence[Process],
    crashes: Sequence[Crash],
    since: float,
) -> list[Crash] | None:
    faults = {}
    for process in processes:
        for key, fault in _faults(process).items():
            if key != "throttled" and fault["time"] > since:
                faults[process.rank] = (process.host, fault["message"])
    if not faults:
        return None
    first, *others = sorted(crashes, key=lambda crash: crash.rank not in faults)
    # The rank with the bad GPU may not have crashed.
    host, message = faults.get(first.rank) or faults[min(faults)]
    return [attrs.evolve(first, action="replace_node", advice=message, host=host), *others]


def _restart(
    processes: Sequence[Process],
    crashes: Sequence[Crash],
    since: float,
) -> list[Crash] | None:
    by_rank = {process.rank: process for process in processes}
    for crash in filter(_may_come_from_the_gpu, crashes):
        xid = _passing_xid(by_rank[crash.rank], since) if crash.rank in by_rank else None
        if xid is not None:
            advice = f"Its GPU reported {xid.text}, and needs no reset."
            others = [other for other in crashes if other is not crash]
            return [attrs.evolve(crash, action="retry", advice=advice), *others]
    return None


def _may_come_from_the_gpu(crash: Crash) -> bool:
    if crash.cause == "exception":
        return bool(_FROM_THE_GPU.search(crash.message)) and not crash.lost_a_peer
    return crash.cause in ("signal", "hang")


def _passing_xid(process: Process, since: float) -> _xids.Xid | None:
    """A recent Xid after which the same GPU is known to be fit for another attempt."""
    driver_wants_nothing = process.latest_metrics().get(_RECOVERY_METRIC) == 0
    for code, time in recorded_xids(process).items():
        xid = _xids.look_up(code)
        is_settled = xid.remedy is _xids.Remedy.RESTART_JOB or driver_wants_nothing
        if time > since and xid.blame == "transient" and is_settled:
            return xid
    return None


def _faults(process: Process) -> dict[str, Mapping[str, Any]]:
    """The process's newest `device_fault` finding for each key.

    Memory faults are left out if an Xid called the error contained, as a sample may have seen it before that Xid came.
    """
    excused = MEMORY_FAULTS if _xids.CONTAINED_MEMORY_ERROR in recorded_xids(process) else ()
    findings = (event for event in process.events("finding") if event["kind"] == KIND)
    return {event.get("key") or "": event for event in findings if event.get("key") not in excused}


def _of_rank(process: Process, with_xids: bool) -> Iterator[_Report]:
    faults = _faults(process)
    for key, event in faults.items():
        what = re.sub(r"^GPU \d+ of \S+ (reported )?|\.$", "", event["message"])
        number = key.removeprefix("xid_")
        remedy = _xids.look_up(int(number)).remedy.value if number.isdecimal() else ""
        yield _Report(event["time"], "hardware", what, remedy)
    if with_xids:
        for code, time in recorded_xids(process).items():
            xid = _xids.look_up(code)
            if f"xid_{code}" not in faults:
                yield _Report(time, xid.blame, xid.text, xid.remedy.value)


def _when(seconds_before: float) -> str:
    side = "before" if seconds_before >= 0 else "after"
    return f"{format_seconds(abs(seconds_before))} {side}"
