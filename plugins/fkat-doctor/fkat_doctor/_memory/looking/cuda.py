"""GPU memory, from the allocator's statistics and its history. Neither waits for the device."""

import sys
from collections import Counter
from typing import Any

from fkat_core import Frame, format_bytes, user_frame
from fkat_doctor._limits import FEWEST_STEPS
from fkat_doctor._memory.facts import Allocation, Line, Room

_SETTLING_STEPS = 2  # after which all that a step merely replaces has a recorded stack


class CudaGauge:
    """Reads how much of a GPU's memory is allocated, on the training thread between steps."""

    def __init__(self, device: Any) -> None:
        self.is_history_wanted = False
        self._device = device
        self._cuda = sys.modules["torch.cuda"]
        self._total = self._cuda.get_device_properties(device).total_memory
        self._recording_since: int | None = None
        self._first_snapshot: Counter[Frame] | None = None

    def read(self) -> tuple[int, Room]:
        used = self._cuda.memory_allocated(self._device)
        return used, Room(self._total - used, f"the device's {format_bytes(self._total)}")

    def follow_history(self, step: int) -> list[Allocation] | None:
        """Call this between steps. Returns the bytes that each line adds in a step, or None until they are known.

        Once `is_history_wanted` is set, it turns on the allocator's history and compares two snapshots some steps
        apart.
        """
        if self._recording_since is None:
            if self.is_history_wanted and not _is_history_someone_elses():
                self._cuda.memory._record_memory_history(
                    enabled="state",
                    context="state",
                    stacks="python",
                )
                self._recording_since = step
            return None
        steps = step - self._recording_since
        if self._first_snapshot is None and steps >= _SETTLING_STEPS:
            self._first_snapshot = live_bytes_by_line(self._cuda.memory._snapshot())
            self._recording_since = step
        elif self._first_snapshot is not None and steps >= FEWEST_STEPS:
            added = live_bytes_by_line(self._cuda.memory._snapshot()) - self._first_snapshot
            self.close()
            return [Allocation(Line.of(line), size / steps) for line, size in added.most_common(8)]
        return None

    def close(self) -> None:
        if self._recording_since is not None:
            self._cuda.memory._record_memory_history(enabled=None)
        self._recording_since = None
        self._first_snapshot = None
        self.is_history_wanted = False


def _is_history_someone_elses() -> bool:
    """Whether the allocator's history is already being recorded. True if this version of torch cannot say."""
    is_enabled = getattr(sys.modules["torch"]._C, "_cuda_isHistoryEnabled", None)
    return is_enabled is None or bool(is_enabled())


def live_bytes_by_line(snapshot: dict[str, Any]) -> Counter[Frame]:
    lines: Counter[Frame] = Counter()
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            frames = reversed(block.get("frames", ()))
            stack = [Frame(frame["filename"], frame["line"], frame["name"]) for frame in frames]
            line = user_frame(stack)
            if line and block["state"] == "active_allocated":
                lines[line] += block["size"]
    return lines
