"""The job's device. No call here waits for it, or keeps the GIL while it asks."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from fkat_core.toolkit import is_capturing, reraise_if_from_handler
from fkat_device._captures import Captures
from fkat_torch.device import has_passed, is_idle, selected

State = Literal["idle", "behind", "level", "busy"]
Answer = TypeVar("Answer")


def has_streams(device: Any) -> bool:
    module = getattr(torch, device.type, None)
    return all(hasattr(module, name) for name in ("Event", "current_stream", "is_initialized"))


class Accelerator:
    """Records events on the job's stream, and asks how far the device has got. Make it on the training thread."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._module = torch.get_device_module(device)
        self.name = str(self._module.get_device_name(device))
        self.stream = self.current_stream()
        """The stream that the job trains on."""
        self._captures = Captures(self._module)
        self.phase_began: Any = None
        """The event at the start of the host's phase, in a training step that is timed."""
        self._stage_began: Any = None
        self._is_usable = True

    def close(self) -> None:
        self._is_usable = False
        self._captures.close()

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def record(self) -> Any:
        """An event after the work that is queued so far, or None if none may be recorded. For the job's threads."""
        try:
            if not (self._is_usable and self._module.is_initialized()):
                return None
            if self._captures.open or is_capturing():
                return None
            event = self._module.Event(enable_timing=True)
            event.record(self.stream)
        except RuntimeError as error:
            reraise_if_from_handler(error)
            # A fault of the device, which the job will meet in a call of its own.
            self._is_usable = False
            return None
        return event

    def stage_begins(self) -> None:
        self._stage_began = self.record()

    def ask(self, question: Callable[[], Answer]) -> Answer | None:
        """Call `question`, which queries the device. None during a graph capture, after a fault, or once closed."""
        with self._captures.held_off() as is_allowed:
            if not (is_allowed and self._is_usable):
                return None
            try:
                with selected(self.stream):
                    return question()
            except RuntimeError as error:
                reraise_if_from_handler(error)
                self._is_usable = False
                return None

    def state(self) -> State | None:
        """On a thread of ours: what the device is doing at this moment."""
        return self.ask(self._state) if self._module.is_initialized() else None

    def _state(self) -> State:
        if is_idle(self.stream):
            return "idle"
        phase_began = self.phase_began  # read once, as the job's thread changes it
        if phase_began is not None:
            return "level" if has_passed(phase_began) else "behind"
        stage_began = self._stage_began
        return "behind" if stage_began is not None and not has_passed(stage_began) else "busy"
