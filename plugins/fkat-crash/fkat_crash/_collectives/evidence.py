"""The files that a rank keeps in its folder about a stall, for as long as the stall lasts."""

import contextlib
import json
import math
import os
import socket
import threading
import time
from typing import Any

from fkat_core import Crash, Run, Stage, format_stack, stack_of, user_frame
from fkat_core.toolkit import write_atomically
from fkat_crash._collectives import recorder
from fkat_crash._collectives.blame import VERDICT_FILE
from fkat_crash._collectives.snapshot import FILE, Snapshot

STUCK_FILE = ".stuck"
"""Tells the watcher that the rank is in a `deadlock`, or close to its group's `timeout`."""
_WARNING = 0.2  # of the group's timeout, before it
_LEAST_WARNING = 3.0
_UNWINDING = 2.0  # seconds. Gloo marks a failed call as done, a moment before the job raises


class Evidence:
    """Writes this rank's snapshot and the verdict on a stall, and removes them once its collectives move on."""

    def __init__(self, run: Run) -> None:
        self.is_final = False
        self._run = run
        self._lock = threading.Lock()
        self._status: object = None  # of the collectives, when the snapshot was taken
        self._stage: Stage | None = None
        self._step = 0
        self._waiting_since = 0.0
        self._alarm_at = math.inf
        self._outdated_at = math.inf
        self._stuck: str | None = None
        self._is_waiting = False
        self._with_lines = False
        self._waiting_calls: set[tuple[str, int]] = set()
        self._verdict = ""
        self._judged_calls: set[tuple[str, int]] = set()

    def keep_snapshot(self, waiting_since: float) -> str:
        """Write this rank's snapshot, and return it as JSON.

        `waiting_since` is when this rank's collectives last moved, on the monotonic clock.
        """
        self._waiting_since = waiting_since
        self._status = recorder.status()
        activity = self._run.activity()
        self._stage = activity.stage
        self._step = activity.step
        self._outdated_at = math.inf
        snapshot, timeout = take_snapshot(self._run, with_lines=self._with_lines)
        self._is_waiting = timeout is not None
        self._waiting_calls = _waiting_calls(snapshot)
        self._alarm_at = math.inf
        if timeout is not None:
            warning = min(max(_WARNING * timeout, _LEAST_WARNING), timeout / 2)
            self._alarm_at = waiting_since + timeout - warning
        text = snapshot.to_json()
        self._write(FILE, text)
        return text

    def keep_verdict(self, verdict: dict[str, Any]) -> None:
        if self._status is None or self._status != recorder.status():
            return
        self._verdict = json.dumps(verdict)
        self._judged_calls = self._waiting_calls
        self._write(VERDICT_FILE, self._verdict)
        if self._is_waiting and not self._stuck and verdict["collective"]["instead"]:
            self._write(STUCK_FILE, "deadlock")
            # A host that has run on, as under NCCL, no longer stands at the call. The job is lost by now anyway.
            is_at_the_call = "torch/distributed/" in verdict.get("stack", "")
            has_run_on = not is_at_the_call and verdict.get("phase") != "backward"
            if verdict["rank"] == self._run.rank and has_run_on:
                self._with_lines = True
                self.keep_snapshot(self._waiting_since)

    def keep_final_snapshot(self, crash: Crash | None) -> None:
        if self.is_final:
            return
        snapshot, _ = take_snapshot(self._run, crash)
        if not snapshot.groups:
            return
        with self._lock:
            self.is_final = True
            self._status = "any other"  # so that it is outdated if the rank recovers
            with contextlib.suppress(OSError):
                write_atomically(self._run.process_folder / FILE, snapshot.to_json().encode())
                # If the job was slow to unwind, the call that has failed looked done, and its verdict was removed.
                if self._judged_calls & _waiting_calls(snapshot):
                    write_atomically(self._run.process_folder / VERDICT_FILE, self._verdict.encode())

    def review(self) -> None:
        """Tell the watcher if the group's timeout is near, or remove the files if the collectives have moved on."""
        if self._status is None:
            return
        now = time.monotonic()
        if self._status == recorder.status():
            if now > self._alarm_at and self._stuck != "timeout":
                self._write(STUCK_FILE, "timeout")
            return
        self._outdated_at = min(self._outdated_at, now)
        if now > self._outdated_at + _UNWINDING or self._has_reached_a_later_step():
            with self._lock:
                if not self.is_final:
                    for name in (STUCK_FILE, VERDICT_FILE, FILE):
                        (self._run.process_folder / name).unlink(missing_ok=True)
            self._status = None
            self._stuck = None

    def _has_reached_a_later_step(self) -> bool:
        """Whether the rank is at a later step of the same stage.

        The stage matters because a failure also changes the step, by leaving the stage, before its final snapshot is
        taken.
        """
        activity = self._run.activity()
        return activity.stage == self._stage and activity.step > self._step

    def _write(self, name: str, text: str) -> None:
        if name == STUCK_FILE:
            self._stuck = text
        with self._lock, contextlib.suppress(OSError):
            if not self.is_final:
                write_atomically(self._run.process_folder / name, text.encode())


def _waiting_calls(snapshot: Snapshot) -> set[tuple[str, int]]:
    """The calls that are not done, each as its group's name and its sequence number."""
    return {(group, call.sequence) for group, call in snapshot.pending}


def take_snapshot(
    run: Run,
    crash: Crash | None = None,
    with_lines: bool = False,
) -> tuple[Snapshot, float | None]:
    """This rank's snapshot, and the shortest timeout of its waiting calls, in seconds."""
    last_has_failed = bool(crash and crash.lost_a_peer)
    groups, timeout = recorder.groups(last_has_failed, with_lines)
    where = _whereabouts(run, crash)
    has_left = run.closing and not crash  # its stages have been closed by now
    was_training = where["stage"] == "train" or (has_left and run.step > 0)
    in_epoch = was_training and not run.driver.between_epochs
    snapshot = Snapshot(
        run.rank,
        groups,
        where,
        epochs_ended=run.driver.epochs_ended,
        in_epoch=in_epoch,
        has_left=has_left,
        batches_begun=run.driver.batches_begun,
        batches_at_last_epoch_end=run.driver.batches_at_last_epoch_end,
    )
    return snapshot, timeout


def _whereabouts(run: Run, crash: Crash | None) -> dict[str, Any]:
    """The fields of a Crash that say where the training thread is."""
    where: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid()}
    if crash:
        names = ("step", "stage", "phase", "stack", "location")
        return where | {name: getattr(crash, name) for name in names}
    now = run.activity()
    frames = stack_of(now.thread)
    own = user_frame(frames)
    return where | {
        "step": now.step,
        "stage": now.stage,
        "phase": now.phase if now.stage else None,
        "stack": format_stack(frames[-30:]),
        "location": own.location if own else None,
    }


def waits_for_other_ranks(run: Run) -> bool:
    """Whether this rank waits in a recorded collective, or in a call that torch does not record, like gloo's `recv`."""
    snapshot, _ = take_snapshot(run)
    return bool(snapshot.pending) or "torch/distributed/" in snapshot.where["stack"]
