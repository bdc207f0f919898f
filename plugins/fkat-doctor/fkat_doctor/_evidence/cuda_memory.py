"""GPU memory, from the allocator's statistics and its history. Neither waits for the device."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from fkat_core import Frame, format_bytes, user_frame
from fkat_core.toolkit import is_capturing
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.growth import Headroom, Reading, Series

_HISTORY_STEPS = 6


class CudaMemory:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.series = Series()
        self.headroom = Headroom(0.0, "")
        self.lines: dict[Frame, float] | None = None
        """The bytes that each line added in a few steps, some time after `request_history`."""
        self._wants_history = False
        self._recording_since: int | None = None
        self._standing: dict[Frame, float] | None = None

    def read(self, step: int) -> None:
        """On the training thread, between steps."""
        device, cuda = self._device.found, sys.modules.get("torch.cuda")
        if not (cuda and device and device.type == "cuda") or is_capturing():
            return
        if not (allocated := cuda.memory_allocated(device)):
            return
        self.series.add(Reading(step, time.monotonic(), allocated))
        total = cuda.get_device_properties(device).total_memory
        self.headroom = Headroom(float(total - allocated), f"the device's {format_bytes(total)}")
        if self._wants_history and self.lines is None:
            self._follow_history(cuda, step)

    def request_history(self) -> None:
        self._wants_history = True

    def close(self) -> None:
        if self._recording_since is not None:
            self._recording_since = None
            sys.modules["torch.cuda"].memory._record_memory_history(enabled=None)

    def _follow_history(self, cuda: Any, step: int) -> None:
        """Two snapshots some steps apart. What each step merely replaces is in both."""
        if self._recording_since is None:
            import torch

            if not getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)():  # if it is, it is someone else's
                cuda.memory._record_memory_history(enabled="state", context="state", stacks="python")
                self._recording_since = step
        elif self._standing is None and step >= self._recording_since + 2:
            self._standing, self._recording_since = live_bytes_by_line(cuda.memory._snapshot()), step
        elif self._standing is not None and step >= self._recording_since + _HISTORY_STEPS:
            live = live_bytes_by_line(cuda.memory._snapshot())
            added = {line: size - self._standing.get(line, 0) for line, size in live.items()}
            self.lines = {line: size for line, size in added.items() if size > 0}
            self.close()


def live_bytes_by_line(snapshot: dict[str, Any]) -> dict[Frame, float]:
    lines: dict[Frame, float] = {}
    for block in _live_blocks(snapshot):
        stack = [Frame(frame["filename"], frame["line"], frame["name"]) for frame in reversed(block.get("frames", ()))]
        if line := user_frame(stack):
            lines[line] = lines.get(line, 0) + block["size"]
    return lines


def _live_blocks(snapshot: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for segment in snapshot["segments"]:
        yield from (block for block in segment["blocks"] if block["state"] == "active_allocated")
