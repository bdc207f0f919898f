"""What the job's accelerator is doing, from the plugin that times it.

The host runs ahead of the device, so time on the host costs the job only while the device has nothing to do.
"""

from collections.abc import Callable
from typing import Any, Literal

from fkat_core import Run
from fkat_core.toolkit import device_of
from fkat_doctor._record.places import DeviceState

_UNMEASURED = (
    "the job runs on {device}, where the host's clock says little, so no finding is made about time. "
    "That takes the plugin fkat-device, and a device that has streams and events."
)


class Device:
    """Knows whether the job runs on an accelerator, and whether that has work at this moment."""

    def __init__(self) -> None:
        self.found: Any = None
        """The `torch.device`, unless the job runs on the CPU."""
        self.ask: Callable[[], DeviceState | None] | None = None
        """Returns the device's state. The plugin that times the device provides it."""
        self._has_said = False

    @property
    def is_in_use(self) -> bool:
        return bool(self.found or self.ask)

    @property
    def measurement(self) -> Literal["measured", "unmeasured"] | None:
        if not self.is_in_use:
            return None
        return "measured" if self.ask else "unmeasured"

    def look_for(self, run: Run) -> None:
        """Find the job's accelerator. Call it on the training thread, which alone knows the current device."""
        self.found = self.found or device_of(run.bridge.model)

    def say_if_unmeasured(self, run: Run) -> None:
        if self.measurement == "unmeasured" and not self._has_said:
            self._has_said = True
            run.warn(_UNMEASURED.format(device=self.found.type))

    def state(self) -> DeviceState | None:
        """Return what the device is doing, "unknown" if no plugin says, or None for a job on the CPU."""
        state = self.ask() if self.ask else None
        if state:
            return state
        return "unknown" if self.is_in_use else None
