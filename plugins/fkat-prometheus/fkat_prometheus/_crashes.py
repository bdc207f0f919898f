"""Crashes, as one group for each cause, which all ranks share. So a rank that is ended does not hide one that died."""

from fkat_core import Crash, Process, Run
from fkat_prometheus._series import Group, unlabelled

_LOST_PEER = "lost_peer"


def current_crash(run: Run, process: Process) -> list[Group]:
    """The group for the process's current crash, or for another rank's crash that led to it. Empty if there is none."""
    crash = process.crash
    if crash is None:
        return []
    culprit = run.culprit()
    if culprit and culprit.time >= process.started:  # and not left from before a restart
        # A hang may be withdrawn, so only another hang stands for one.
        may_stand_for_ours = crash.cause != "hang" or culprit.cause == "hang"
        if may_stand_for_ours:
            crash = culprit
    return [_group(crash)]


def withdrawn_crashes(process: Process) -> list[Group]:
    """Empty groups, which delete the causes that the process has recovered from. The current crash may refill one."""
    current = process.crash
    earlier = process.events("crash")
    if current:
        earlier = [event for event in earlier if event["time"] < current.time]
    causes = {event["cause"] for event in earlier}
    if "exception" in causes:
        causes.add(_LOST_PEER)
    return [Group({"cause": cause}, []) for cause in sorted(causes)]


def _group(crash: Crash) -> Group:
    samples = unlabelled(
        fkat_crash_timestamp_seconds=crash.time,
        fkat_crash_rank=crash.rank,
        fkat_crash_step=crash.step,
    )
    return Group({"cause": _LOST_PEER if crash.lost_a_peer else crash.cause}, samples)
