"""Where each rank's time goes. Every rank posts its own profile, and rank 0 collects them."""

import math
from typing import Any, TypedDict

import attrs

from fkat_core import Finding, Frame, Run
from fkat_doctor._evidence.contention import Contention
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, typical_of
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.stacks import ROUTINE
from fkat_doctor._evidence.steps import OWN_PHASES, Steps, TypicalSteps
from fkat_doctor._evidence.workers import Workers
from fkat_torch.ranks import Posts

_LINES_POSTED, _STEPS_POSTED = 12, 100
_RANKS_THAT_POST_STEPS = 32
_FEWEST_SAMPLES = 15
_MUCH_INPUT = 0.25  # of the step


class RankProfile(TypedDict):
    """It travels as JSON. Times are those of a typical step."""

    steps: int
    samples: int
    seconds: float
    own: float
    """The seconds that were no wait for another rank, and in which a device had no work."""
    queued: float
    """The share of the time spent waiting for a core."""
    lines: list[list[Any]]
    """The costliest, each as its frame, its seconds, its phase, whether it is direct, and the location to show."""
    input_bound: dict[str, Any] | None
    """The fields of the rank's finding."""
    recent: dict[str, list[float]]
    """Each late step's `number`, `seconds`, `wait`, and `own` work, which stops at backward if no wait is marked."""
    batches: float
    waits_at: dict[str, Any] | None
    """The location of a collective that the user's code calls, if most of the wait is there."""


class Ranks:
    def __init__(self, run: Run, workers: Workers, contention: Contention, device: Device) -> None:
        self.profiles: dict[int, RankProfile] = {}
        """The latest of each rank. Only rank 0 has any."""
        self._run = run
        self._posts = Posts(run, "doctor")
        self._workers = workers
        self._contention = contention
        self._device = device

    @property
    def are_reachable(self) -> bool:
        """There are others, and there has been no crash, after which the store may not answer."""
        return self._run.world_size > 1 and not self._run.crash

    def well_sampled(self) -> dict[int, RankProfile]:
        return {rank: one for rank, one in self.profiles.items() if one["samples"] >= _FEWEST_SAMPLES}

    def exchange(self, typical: TypicalSteps, history: Steps, input_bound: Finding | None) -> None:
        marks_waits = typical.means["wait"] > 0
        working = (sample for sample in typical.samples if not (sample.site.doing in ROUTINE or sample.is_hidden))
        own = [sample for sample in working if not sample.waits_for_peers(in_backward=not marks_waits)]
        scale = typical.seconds / (seconds_of(typical.samples) or 1)
        lines = []
        for line, seconds in sorted(by_line(own, scale).items(), key=lambda item: -item[1])[:_LINES_POSTED]:
            if sample := typical_of(own, line):
                shown = self._closer_look(typical, line, sample.site.doing)
                lines.append([line, seconds, sample.phase, sample.site.direct or shown != line, location_fields(shown)])
        profile: RankProfile = {
            "steps": history.count,
            "samples": len(typical.samples),
            "seconds": typical.seconds,
            "own": seconds_of(own) * scale,
            "queued": self._contention.between(typical.start, typical.end).share,
            "lines": lines,
            "input_bound": attrs.asdict(input_bound) if input_bound else None,
            "recent": _recent(history.recent, marks_waits) if self._posts_steps() else {},
            "batches": typical.means["batches"],
            "waits_at": _waits_at(typical),
        }
        if typical.samples:  # or they are still on their way
            self._posts.post(profile)
        if self._run.rank == 0:
            self.profiles = self._posts.collect()

    def _posts_steps(self) -> bool:
        """Rank 0 goes through them all. On a GPU, the host's times say nothing about who waits for whom."""
        stride = math.ceil(self._run.world_size / _RANKS_THAT_POST_STEPS)
        return self._run.rank % stride == 0 and not self._device.is_in_use

    def _closer_look(self, typical: TypicalSteps, line: Frame, doing: str) -> Frame:
        if doing == "workers":
            return hottest(self._workers.between(typical.start, typical.end, typical.covers).lines)[0] or line
        if typical.means["input"] > typical.seconds * _MUCH_INPUT and doing == "work":
            loading = by_line(sample for sample in typical.samples if sample.phase == "input")
            if any(sample.site.frame == line and sample.phase == "input" for sample in typical.samples):
                return hottest(loading)[0] or line
        return line


def _recent(columns: dict[str, list[float]], marks_waits: bool) -> dict[str, list[float]]:
    own = [columns[phase][-_STEPS_POSTED:] for phase in (OWN_PHASES if marks_waits else ("input", "forward"))]
    recent = {name: columns[name][-_STEPS_POSTED:] for name in ("number", "seconds", "wait")}
    recent["own"] = list(map(sum, zip(*own, strict=True)))
    return {name: [round(value, 4) for value in values] for name, values in recent.items()}


def _waits_at(typical: TypicalSteps) -> dict[str, Any] | None:
    waiting = [sample for sample in typical.samples if sample.phase == "wait" or sample.site.doing == "peers"]
    called = by_line(sample for sample in waiting if sample.site.doing == "peers" and not _is_ddps(sample))
    return location_fields(hottest(called)[0]) if sum(called.values()) > seconds_of(waiting) / 2 else None


def _is_ddps(sample: Sample) -> bool:
    """The wrapper's own collectives, as against those that the script asks for."""
    return not any(frame.file.endswith("distributed_c10d.py") for frame in sample.site.stack)
