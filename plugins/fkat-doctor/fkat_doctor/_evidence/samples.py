"""One look at the training thread, and the place at which its time is booked."""

from typing import NamedTuple

from fkat_core import Mark
from fkat_doctor._evidence.source_text import block_around, sleeps
from fkat_doctor._evidence.stacks import CallSite
from fkat_doctor._evidence.user_code import SETTINGS, UserCode
from fkat_doctor._record.costs import Cost
from fkat_doctor._record.places import DeviceState, Place, line_of

_ACTIVITY_BY_STACK = {
    "compile": "compile",
    "checkpoint": "checkpoint",
    "worker start": "epoch_start",
    "evaluation": "predict",
    "rollout": "rollout",
    "peers": "wait",
    "collective": "wait",
}


class Sample(NamedTuple):
    """A short time of the training thread, with the line that it was at and the step and phase that it was in."""

    time: float
    cost: Cost
    """The time that it stands for."""
    site: CallSite
    mark: Mark
    device: DeviceState | None
    """What the accelerator was doing, if the job has one."""

    @property
    def step(self) -> int:
        """The training step that it counts towards: the next to end or, in a stage such as validation, the last."""
        if self.mark.stage in ("train", None):
            return self.mark.completed + 1
        return self.mark.completed

    def place(self, code: UserCode) -> Place:
        """Return the `Place` that this sample's time is counted under.

        Where a trainer works with none of the user's code, the line is the one that sets that work up.
        """
        site = self.site
        activity = self._activity()
        frame = None if activity == "fkat" else site.frame
        if site.in_trainer:
            frame = code.setting(SETTINGS.get(activity, ())) or frame
        return Place(
            self._part(),
            activity,
            site.doing,
            line_of(frame),
            self.device,
            site.direct,
            self._is_plain_work(),
            line_of(site.library),
        )

    def _part(self) -> str:
        """The phase or stage under which the run's record has this time."""
        mark = self.mark
        if not mark.stage:
            return "other"
        if mark.stage == "train" or mark.phase in ("checkpoint", "fkat"):
            return mark.phase
        return mark.stage

    def _activity(self) -> str:
        """The row of the summary's table of time."""
        site = self.site
        stage = self.mark.stage
        part = self._part()
        if site.doing in ("suspended", "prompt"):
            return site.doing
        if part in ("fkat", "wait") or (site.doing == "evaluation" and stage != "train"):
            return part
        if site.doing == "worker start" and not stage:
            return part
        if site.doing in _ACTIVITY_BY_STACK:
            return _ACTIVITY_BY_STACK[site.doing]
        if site.is_ours and self.device in (None, "idle"):
            return "fkat"
        if site.logging and part != "input":
            return "logging"
        if self.mark.between_epochs and stage == "train" and part in ("input", "other"):
            return "epoch_start"
        makes_a_batch = site.loading and site.doing == "work"
        if makes_a_batch and stage and part in ("forward", "other"):
            return "input"
        return part

    def _is_plain_work(self) -> bool:
        """Whether the user's line does ordinary work, outside any module and with no trainer beneath it.

        Two sleeps do not count: one in a loop sets its pace on purpose, and one in a trainer's step is the model's.
        """
        site = self.site
        if site.doing != "work" or site.in_module or site.in_trainer or site.frame is None:
            return False
        if not sleeps(site.frame):
            return True
        in_trainers_step = self.mark.phase == "forward" and not site.is_outside_torch
        return not (in_trainers_step or block_around(site.frame, "for", "while"))
