"""Which of a GPU's readings are faults of the device."""

import socket
import time
from collections.abc import Mapping

from fkat_core import Finding, Process, Run, format_seconds
from fkat_hardware import _xids

KIND = "device_fault"
XID_METRIC = "hardware/gpu_xid"
MEMORY_FAULTS = ("ecc", "remapped")
"""The keys of the findings that a contained memory error gives too."""

_SAMPLES_THAT_LAST = 3
_HELD_DOWN = 0.9  # of the highest clock. A card at its thermal limit often loses only a few percent
_DRAIN_AND_RESET = 4
# By NVML's number for each recovery action. The others concern links, and need no reset.
_RECOVERIES = {
    1: "a reset",
    2: "a reboot of its node",
    _DRAIN_AND_RESET: "a reset",
    6: "a reset of its bus",
    7: "a reboot",
}
_MOVE = "Resume from a checkpoint on another node, and have this GPU reset and tested (`dcgmi diag`)."
# The driver sets its bit for a slowdown by hardware with either of the first two, so that one comes last.
_THROTTLES = {
    "heat": ("heat", "Have the node's cooling checked."),
    "power_brake": ("the power brake", "Have the node's power supplies checked."),
    "hardware": ("a hardware slowdown", "Have the node's cooling and power supplies checked."),
}


def recorded_xids(process: Process) -> dict[int, float]:
    """The time at which each Xid code was last recorded in the process's metrics."""
    if XID_METRIC not in process.latest_metrics():
        return {}
    rows = (row for row in process.metrics() if XID_METRIC in row.values)
    return {int(row.values[XID_METRIC]): row.time for row in rows}


class Health:
    """Reports the faults of one GPU.

    Counters are judged by how far they have risen since `start`, which is by default the first reading.
    """

    def __init__(
        self,
        run: Run,
        index: int,
        patience: float,
        start: Mapping[str, float] | None = None,
    ) -> None:
        self._run = run
        self._patience = patience
        self.index = index
        self._name = f"GPU {index} of {socket.gethostname()}"
        self._start = dict(start or {})
        self._said: dict[str, str] = {}
        self._xids_heard: set[int] = set()
        self._throttled_since = 0.0
        self._longest_said = 0.0
        self._throttled_samples = 0

    def judge(self, values: Mapping[str, float]) -> None:
        self._start = {**values, **self._start}
        risen = {name: int(value - self._start[name]) for name, value in values.items()}
        if values.get("gpu_lost"):
            self._fault("lost", "is lost: the driver cannot reach it, or it needs a reset", _MOVE)
        self._judge_memory(values, risen)
        action = int(values.get("gpu_recovery_action", 0))
        self._judge_recovery(action, is_new=bool(risen.get("gpu_recovery_action")))
        self._judge_clocks(values)

    def hear_xid(self, code: int) -> None:
        self._xids_heard.add(code)
        xid = _xids.look_up(code)
        if xid.blame == "hardware":
            advice = f"{xid.advice} Until then, resume from a checkpoint on another node."
            self._fault(f"xid_{code}", f"reported {xid.text}", advice)
        elif xid.blame == "application":
            self._run.warn(
                f"{self._name} reported {xid.text}. "
                "That is nearly always a bug in a program that runs on it, and no fault of the "
                "GPU. If this job fails, CUDA_LAUNCH_BLOCKING=1 finds the line."
            )
        elif xid.blame != "harmless":
            self._run.warn(f"{self._name} reported {xid.text}. {xid.advice}")
        # This comes last, as it tells the watcher that the Xid has been dealt with.
        self._run.log_metrics({XID_METRIC: code})

    def hear_missed_xids(self, logged: Mapping[int, float], recorded: Mapping[int, float]) -> None:
        """Report the Xids that the listener `logged`, but that the rank did not live to record in its metrics.

        Both mappings have the last time for each code.
        """
        self._xids_heard.update(logged)
        for code, logged_at in logged.items():
            if logged_at > recorded.get(code, 0):
                self.hear_xid(code)

    def _judge_memory(self, values: Mapping[str, float], risen: Mapping[str, int]) -> None:
        # The counters rise for a contained error too. A worse one would bring an Xid of its own.
        is_contained = _xids.CONTAINED_MEMORY_ERROR in self._xids_heard
        errors = risen.get("gpu_ecc_uncorrected", 0)
        rows = risen.get("gpu_rows_remapped_uncorrected", 0)
        if errors > 0 and not is_contained:
            noun = "error" if errors == 1 else "errors"
            what = f"had {errors:,} uncorrected ECC {noun} during the run"
            self._fault("ecc", what, _MOVE)
        if values.get("gpu_remap_failed"):
            what = "has bad memory that it failed to remap"
            self._fault("remap_failed", what, "Run on another node, and have this GPU replaced.")
        elif rows > 0 and not is_contained:
            noun = "row" if rows == 1 else "rows"
            what = f"gave up {rows:,} {noun} of its memory after uncorrected errors during the run"
            self._fault("remapped", what, _MOVE)
        elif values.get("gpu_remap_pending") and not self._run.reopened:
            note = "has memory to remap at its next reset. The job can go on until then."
            self._run.warn(f"{self._name} {note}")

    def _judge_recovery(self, action: int, is_new: bool) -> None:
        # The job has been running on a card that was in this state from the start.
        can_wait = action == _DRAIN_AND_RESET and not is_new
        if action in _RECOVERIES and not can_wait:
            self._fault("recovery", f"needs {_RECOVERIES[action]}, says its driver", _MOVE)

    def _judge_clocks(self, values: Mapping[str, float]) -> None:
        reason = next((name for name in _THROTTLES if values.get(f"gpu_throttled_by_{name}")), None)
        clock = values.get("gpu_sm_clock_mhz")
        highest = values.get("gpu_max_sm_clock_mhz")
        if not reason or (clock and highest and clock > _HELD_DOWN * highest):
            self._throttled_samples = 0
            return
        if values.get("gpu_throttled_by_idleness"):  # its clock says nothing now, either way
            return
        now = time.monotonic()
        if not self._throttled_samples:
            self._throttled_since = now
        self._throttled_samples += 1
        seconds = now - self._throttled_since
        has_lasted = seconds >= max(self._patience, 2 * self._longest_said)
        if self._throttled_samples >= _SAMPLES_THAT_LAST and has_lasted:
            self._longest_said = seconds
            self._report_throttling(reason, seconds, values)

    def _report_throttling(self, reason: str, seconds: float, values: Mapping[str, float]) -> None:
        cause, advice = _THROTTLES[reason]
        clock = values.get("gpu_sm_clock_mhz")
        highest = values.get("gpu_max_sm_clock_mhz")
        heat = values.get("gpu_temperature_celsius")
        what = f"has been held down by {cause} for {format_seconds(seconds)}"
        if clock and highest:
            what += f", at {clock:,.0f} of {highest:,.0f} MHz"
        if clock and heat:
            what += f" and {heat:.0f} °C"
        self._fault("throttled", what, f"{advice} Until then, run on another node.")

    def _fault(self, key: str, what: str, advice: str) -> None:
        if self._said.get(key) == what:
            return
        self._said[key] = what
        run = self._run
        step = run.crash.step if run.crash else run.activity().step
        message = f"{self._name} {what}."
        run.add_finding(Finding(KIND, message, run.rank, step, advice=advice, key=key))
