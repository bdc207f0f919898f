"""The `Place` under which sampled time is counted: a line of the user's, and what was going on there."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fkat_core import Frame

Doing = Literal[
    "work",
    "framework",  # a trainer's or a DataLoader's own code, with none of the user's below it
    "backward",  # likewise the autograd engine, which is also where DDP waits
    "peers",  # waiting for other ranks in a trainer's or DDP's own collective
    "collective",  # likewise in one that the script calls
    "workers",  # waiting for DataLoader workers that nobody was looking at
    "in worker",  # likewise, while one of them was at this line
    "handover",  # likewise, while none of them was making a batch
    "worker start",
    "copy",  # to the device
    "checkpoint",
    "evaluation",
    "rollout",  # acting in an environment, or generating text, to have something to train on
    "search",  # a step of L-BFGS, which runs the model as often as it needs to
    "compile",
    "anomaly",  # noting a stack for torch's anomaly mode
    "gc",
    "suspended",
    "prompt",  # waiting for a person
]

DeviceState = Literal[
    "idle",
    "behind",  # working on an earlier phase or stage than the host
    "level",  # working on the host's phase
    "busy",  # one of those two
    "unknown",
]
WORKING: tuple[DeviceState, ...] = ("behind", "level", "busy")

NOT_TRAINING = ("startup", "compile", "fkat", "suspended", "prompt", "test", "predict")
"""The activities that "training time" leaves out."""

_OF_A_STEP = ("input", "forward", "backward", "optimizer", "other", "logging", "wait", "compile")


class Line(NamedTuple):
    """A line of code, with its text, as the file may be gone by the time that the run is judged."""

    file: str
    number: int
    function: str
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.number}"

    def is_beside(self, other: "Line") -> bool:
        """Whether the lines are close enough to be one statement, or one small loop."""
        in_same_function = self.file == other.file and self.function == other.function
        return in_same_function and abs(self.number - other.number) <= 2


@functools.lru_cache(maxsize=2048)
def line_of(frame: Frame | None) -> Line | None:
    if frame is None:
        return None
    return Line(frame.location.rpartition(":")[0], frame.line, frame.function, frame.source)


def read_line(data: Sequence[Any] | None) -> Line | None:
    return Line(*data) if data else None


def location_fields(line: Line | None) -> dict[str, Any]:
    """A Finding's fields for a line."""
    if line is None:
        return {}
    return {"location": line.location, "function": line.function, "source": line.source}


class Place(NamedTuple):
    """What sampled time is counted under: a line, with the phase that it ran in and what it was doing."""

    part: str
    """The phase or stage under which the run's record has this time exactly."""
    activity: str
    """The row of the summary's table of time."""
    doing: Doing = "work"
    line: Line | None = None
    device: DeviceState | None = None
    is_direct: bool = False
    """Whether the line does the work itself, and not through the modules, optimizers or trainers of every step."""
    is_plain_work: bool = False
    """Whether the line is outside any module, has no trainer at work beneath it, and is no sleep that paces a loop."""
    library: Line | None = None
    """The line in an installed package that the user's line has called."""

    @staticmethod
    def read(data: Sequence[Any]) -> "Place":
        place = Place(*data)
        return place._replace(line=read_line(place.line), library=read_line(place.library))

    @property
    def is_hidden(self) -> bool:
        """Whether this time cost the job nothing, as the device was working on something else, or may have been."""
        is_its_own_work = self.activity == "validation" and self.device in ("level", "busy")
        return self.device not in (None, "idle") and not is_its_own_work

    @property
    def is_of_a_step(self) -> bool:
        """Whether this time is part of an ordinary step.

        What a healthy job does now and then, at any length, is not: validating, saving, a rollout.
        """
        return self.part in _OF_A_STEP and self.activity in _OF_A_STEP and self.doing != "search"

    @property
    def is_waiting_for_ranks(self) -> bool:
        return self.doing in ("peers", "collective")

    @property
    def is_waiting_for_workers(self) -> bool:
        return self.doing in ("workers", "in worker", "handover")

    def may_wait(self, has_unmarked_waits: bool) -> bool:
        """Whether this time may be a wait for another rank, and so that rank's fault.

        Unless a plugin marks the waits, any backward pass may be one.
        """
        if self.is_waiting_for_ranks or self.part == "wait":
            return True
        is_backward = self.doing == "backward" or (self.part == "backward" and self.line is None)
        return is_backward and has_unmarked_waits
