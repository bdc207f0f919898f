"""What the run folder holds about memory, and under which keys.

A gauge is a quantity that can run out: the host's memory, open files, or a disk, which goes by its mount point.
A life of a gauge is a time over which its readings can be compared: one model's training, or one set of workers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fkat_core import Frame

MB = 1_000_000
A_CHANGE = 2 * MB
"""A change of fewer bytes than this is not worth a closer look."""

HOST = "host"
WORKERS = "workers"
CUDA = "cuda"
FILES = "files"
SHARED_MEMORY = "/dev/shm"

READINGS = "memory/readings/"  # followed by a gauge
ROOM = "memory/room"
KEEPERS = "memory/keepers"
ALLOCATIONS = "memory/allocations/"  # followed by a gauge
CLOSED_CASES = "memory/closed"
PEAK = "memory/peak"
PROFILER = "memory/profiler"
SAVING_LINE = "memory/saving"
OPEN_FILES = "memory/open files"
DEATH = "memory/death"
TRIAL_STARTS = "memory/trials"


class Line(NamedTuple):
    """A line of the user's code with its text, as the file may be gone when the record is judged."""

    location: str
    function: str
    source: str

    @classmethod
    def of(cls, frame: Frame) -> "Line":
        return cls(frame.location, frame.function, frame.source)

    @classmethod
    def load(cls, data: Any) -> "Line | None":
        return cls(*data) if data else None


class Reading(NamedTuple):
    """What a gauge showed at one moment."""

    step: int
    progress: int
    """The steps that the gauge has covered so far. Growth is measured against these."""
    seconds: float
    """The time of the reading, on a clock that cannot jump."""
    used: int
    life: int = 0
    """Changes when the gauge starts afresh, with another model or another set of workers."""
    asked: int = 0
    """What this process has asked for: its data segment for the host, or all the bytes it has written for a disk."""
    idle: int = 0
    """The part of `used` that the job has freed, and that the allocator still holds."""
    passes: int = 0
    """How many epochs had ended."""


class Room(NamedTuple):
    """How much of a gauge is `left`, and what sets its `limit`, in words."""

    left: int
    limit: str


class Keeper(NamedTuple):
    """A variable of the job that holds more than it did some `steps` ago."""

    name: str
    steps: int
    length: int
    added_items: int
    added_host_bytes: int
    added_device_bytes: int
    graph_steps: float
    """For a tensor, how many steps its autograd graph reaches back. Zero for anything else."""
    traits: list[str]
    """What kind of thing it is.

    - `tensor`: a tensor or an array.
    - `bounded`: a container that has a limit.
    - `tensors`, `graphs`, `shared`, `objects`: it holds tensors, autograd graphs, shared memory or Python objects.
    - `figures`: pyplot's open figures, which are in no variable of the job.
    """
    line: Line | None = None
    """The line that adds to it."""

    @classmethod
    def load(cls, data: Any) -> "Keeper":
        return cls(*data)._replace(line=Line.load(data[-1]))


class Allocation(NamedTuple):
    """The bytes that a `line` was seen to add in a step. For workers that is one batch, and for a peak all its rise."""

    line: Line
    per_step: float

    @classmethod
    def load(cls, data: Any) -> "Allocation":
        line, per_step = data
        return cls(Line(*line), per_step)


class Case(NamedTuple):
    """All that is known about one life of one gauge."""

    gauge: str
    readings: list[Reading]
    room: Room
    keepers: list[Keeper]
    allocations: list[Allocation] | None
    """The lines that add to the gauge, or None until they have been looked for."""

    @classmethod
    def load(cls, data: Any) -> "Case":
        gauge, readings, room, keepers, allocations = data
        readings = [Reading(*reading) for reading in readings]
        keepers = [Keeper.load(keeper) for keeper in keepers]
        if allocations is not None:
            allocations = [Allocation.load(allocation) for allocation in allocations]
        return cls(gauge, readings, Room(*room), keepers, allocations)


class Peak(NamedTuple):
    """The moment at which host memory stood highest above the `usual` peak of a training step."""

    step: int
    """The last step that was completed."""
    size: int
    usual: int
    during: str
    """A stage other than training, `epoch_start`, `outside` any stage, or else the phase of a training step."""
    rises: list[Allocation]
    keepers: list[Keeper]
    per_batch: float
    """The bytes by which memory rose in each of the batches over which the `keepers` were measured."""
    gathering_setting: Line | None
    """Where the script has Hugging Face's Trainer gather its predictions, if it does."""
    has_unused_graphs: bool = False
    """Whether the peak is in an evaluation that builds autograd's graph and makes no backward pass."""

    @classmethod
    def load(cls, data: Any) -> "Peak":
        step, size, usual, during, rises, keepers, per_batch, setting, *later_fields = data
        rises = [Allocation.load(rise) for rise in rises]
        keepers = [Keeper.load(keeper) for keeper in keepers]
        setting = Line.load(setting)
        return cls(step, size, usual, during, rises, keepers, per_batch, setting, *later_fields)


class OpenFiles(NamedTuple):
    """The `kind` of open file that grows most, how many of it there are, and the `line` that opens them."""

    kind: str
    number: int
    line: Line | None

    @classmethod
    def load(cls, data: Any) -> "OpenFiles | None":
        return cls(data[0], data[1], Line.load(data[2])) if data else None


class Death(NamedTuple):
    """The job has died at this `step` for lack of a `resource`, as `Crash.ran_out_of` names it."""

    resource: str
    step: int


class Leftover(NamedTuple):
    """The trainers and models of earlier trials that are still alive."""

    classes: dict[str, int]
    """How many are alive, by the name of their class."""
    size: dict[str, int]
    """By gauge, the bytes that can be reached from one earlier trial and not from the current one."""
    holder: str | None
    """The variable through which they can be reached, if one was found."""
    is_in_a_cycle: bool
    """They refer back to themselves, so that only the garbage collector can free them."""
    line: Line | None


class TrialStart(NamedTuple):
    """The memory that was `used` as a `trial` began, by gauge.

    `leftover` and `keepers` are looked for only while that memory keeps rising.
    """

    trial: int
    step: int
    used: dict[str, int]
    leftover: Leftover | None = None
    keepers: Sequence[Keeper] = ()
    """The variables that grow from trial to trial. Their `steps` count trials."""

    @classmethod
    def load(cls, data: Any) -> "TrialStart":
        trial, step, used, leftover, keepers = data
        if leftover:
            leftover = Leftover(*leftover)._replace(line=Line.load(leftover[-1]))
        return cls(trial, step, used, leftover, [Keeper.load(keeper) for keeper in keepers])


def open_cases(evidence: Mapping[str, Any]) -> Iterator[Case]:
    """The latest life of each gauge."""
    for gauge, room in evidence.get(ROOM, {}).items():
        readings = evidence.get(READINGS + gauge)
        if not readings:
            continue
        keepers = evidence.get(KEEPERS, [])
        allocations = evidence.get(ALLOCATIONS + gauge)
        case = Case.load([gauge, readings, room, keepers, allocations])
        life = case.readings[-1].life
        of_this_life = [reading for reading in case.readings if reading.life == life]
        yield case._replace(readings=of_this_life)


def closed_cases(evidence: Mapping[str, Any]) -> list[Case]:
    """Earlier lives that were still growing when they ended."""
    return [Case.load(case) for case in evidence.get(CLOSED_CASES, [])]
