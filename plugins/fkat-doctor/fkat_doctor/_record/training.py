"""All that is kept of the latest model's training."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fkat_doctor._record.places import Line, Place, read_line
from fkat_doctor._record.spans import Span, read_spans, write_spans

KEY = "training"
CONCLUDED = "concluded"
"""The key of the findings about earlier models, whose evidence has been dropped to make room."""


class Pause(NamedTuple):
    """A step, a checkpoint or the start of an epoch that took far longer than others of its kind."""

    span: Span
    usual: dict[str, float]
    """What those others take, by phase. It is empty if there were none."""
    routine: str | None
    """The activity that paused, such as `checkpoint`. None for a step."""
    age: float
    """The seconds of training before it."""
    repeats: int = 0
    """How many later pauses there were at the same line. They are only counted."""


class Validation(NamedTuple):
    """One validation: the `step` that it followed, its `seconds`, and those without any wait for a core."""

    step: int
    seconds: float
    own: float


class DeviceStep(NamedTuple):
    """One step, on the device's clock."""

    number: int
    seconds: float
    work: dict[str, float]
    """The seconds of each phase, without the time in which the device idled."""


class Visits(NamedTuple):
    """What a device was doing while the host was at one line, and just afterwards. The counts are of samples."""

    place: Place
    seconds: float
    working: float
    """The seconds in which the device had work."""
    exits: float
    drained: float
    """How many times the host left the line and the device then had no work."""
    entries: float
    after_module: float
    """The entries that came straight from a module, whose kernels a copy has to wait for."""


class RankProfile(NamedTuple):
    """What one rank posts about its time, so that rank 0 can compare the ranks."""

    usual: Span
    """All of the rank's steps but the slowest."""
    latest: list[list[float]]
    """The latest steps, each as its number, its seconds, its own work and its wait for the others."""
    stages: tuple[int, ...] = ()
    """The stages of a pipeline that it runs."""

    def as_data(self) -> list[Any]:
        return [write_spans([self.usual]), self.latest, *self.stages]

    @staticmethod
    def read(data: list[Any]) -> "RankProfile":
        usual, latest, *stages = data
        return RankProfile(read_spans(usual)[0], latest, tuple(stages))


class Setup(NamedTuple):
    """How the job is set up, as far as that bears on a diagnosis or on the words of its advice."""

    trainer: Literal["Trainer", "TrainingArguments"] | None
    """Lightning's or Hugging Face's. None for a plain loop."""
    cores: int
    ranks_on_node: int
    threads: int
    """The size of torch's thread pool."""
    workers: int
    """The most DataLoader workers that there have been at once."""
    workers_started: int
    device: Literal["measured", "unmeasured"] | None
    variables: dict[str, str]
    """The debugging variables that are set."""
    has_ddp: bool
    has_no_sync: bool
    is_approximate: bool
    """Whether the stacks were sampled from within the process and not by py-spy, so that lines are approximate."""
    min_pause: float
    datasets: int = 0
    """How many different datasets have had workers."""

    def loader_setting(self, name: str) -> str:
        return f"dataloader_{name}" if self.trainer == "TrainingArguments" else name


class Usage(NamedTuple):
    """How the job has used its CPUs since warm-up."""

    on_cpu: float
    """The share of the time in which the training thread had a core."""
    queued: float
    """The share in which it waited for one."""
    computing: float
    """The average number of cores that the process kept busy outside the kernel."""
    workers_on_cpu: float
    """The share of the workers' time on batches in which they had a core or waited for one."""


class Training(NamedTuple):
    """The evidence that the rules about time read."""

    trial: int | None
    age: float
    """The seconds since this training began."""
    setup: Setup
    usage: Usage
    usual_step: float
    """The median of the latest steps, as at the head of the summary."""
    spans: list[Span]
    pauses: list[Pause]
    validations: list[Validation]
    checkpoints: list[int]
    """The steps at which the latest checkpoints were saved."""
    lines: dict[str, Line]
    """The lines that no stack shows, such as where a setting is made."""
    device_steps: list[DeviceStep]
    visits: list[Visits]
    ranks: dict[int, RankProfile]
    """On rank 0 only: the slowest ranks, and an even choice of the rest."""

    def as_data(self) -> dict[str, Any]:
        return self._asdict() | {
            "setup": self.setup._asdict(),
            "usage": self.usage._asdict(),
            "spans": write_spans(self.spans),
            "pauses": [[write_spans([pause.span]), *pause[1:]] for pause in self.pauses],
            "ranks": {str(rank): profile.as_data() for rank, profile in self.ranks.items()},
        }

    @staticmethod
    def read(data: Mapping[str, Any]) -> "Training":
        lines = {name: read_line(written) for name, written in data["lines"].items()}
        return Training(
            trial=data["trial"],
            age=data["age"],
            setup=Setup(**data["setup"]),
            usage=Usage(**data["usage"]),
            usual_step=data["usual_step"],
            spans=read_spans(data["spans"]),
            pauses=[Pause(read_spans(span)[0], *rest) for span, *rest in data["pauses"]],
            validations=[Validation(*validation) for validation in data["validations"]],
            checkpoints=data["checkpoints"],
            lines={name: line for name, line in lines.items() if line},
            device_steps=[DeviceStep(*step) for step in data["device_steps"]],
            visits=[Visits(Place.read(place), *counts) for place, *counts in data["visits"]],
            ranks={int(rank): RankProfile.read(profile) for rank, profile in data["ranks"].items()},
        )
