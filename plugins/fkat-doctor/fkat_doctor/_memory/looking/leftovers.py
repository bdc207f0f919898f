"""What stays alive from one trial to the next. It is measured on the training thread, as each trial starts."""

import dis
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable
from itertools import chain
from types import FrameType
from typing import Any

import psutil

from fkat_core import Frame, Run
from fkat_core.toolkit import initialized_cuda
from fkat_doctor._evidence.user_code import own_frames
from fkat_doctor._limits import FEWEST_OCCASIONS
from fkat_doctor._memory.facts import CUDA, HOST, Leftover, Line, TrialStart
from fkat_doctor._memory.judging.growth import LEAST_BYTES
from fkat_doctor._memory.looking.host import private_bytes
from fkat_doctor._memory.looking.inventory import (
    Inventory,
    keepers_among,
    take_inventory,
    variables_of_the_job,
)
from fkat_doctor._memory.looking.own_code import OwnCode
from fkat_doctor._memory.looking.sizes import bytes_in
from fkat_torch.objects import Member, Path, container_of, expression, is_a, members, reachable

MOST_TRIALS = 64


class Leftovers:
    """Reads memory as each trial starts. While that keeps rising, it looks for what earlier trials have left."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Each earlier trial's trainer and model.
        self._earlier: deque[list[weakref.ref[Any]]] = deque(maxlen=MOST_TRIALS)
        self._used: dict[str, int] = {}
        self._rises = 0
        self._inventories: list[Inventory] = []

    def trial_starts(self) -> TrialStart:
        run = self._run
        used = {HOST: private_bytes(psutil.Process())}
        cuda = initialized_cuda()
        if cuda:
            used[CUDA] = cuda.memory_allocated()
        rises = [size - self._used.get(gauge, size) for gauge, size in used.items()]
        self._rises = self._rises + 1 if max(rises) > LEAST_BYTES else 0
        self._used = used
        candidates = (run.bridge.trainer, run.bridge.model)
        current = [value for value in candidates if type(value).__weakrefoffset__]
        start = TrialStart(run.trials.number, run.step, used)
        is_due = self._rises.bit_count() <= 2  # true ever more rarely as the count grows
        if self._rises + 1 >= FEWEST_OCCASIONS and is_due:
            code = OwnCode()
            self._inventories = [*self._inventories[-1:], take_inventory(run, start.trial)]
            keepers = keepers_among(self._inventories, code)
            start = start._replace(leftover=self._leftover(current, code), keepers=keepers)
        self._earlier.append([weakref.ref(value) for value in current])
        return start

    def _leftover(self, current: list[Any], code: OwnCode) -> Leftover | None:
        """Describe the trainers and models of earlier trials that are still alive, or return None.

        The previous trial alone is not enough, as it may be in a variable that is about to be assigned again.
        """
        in_use = set(map(id, current))
        trials = [_still_alive(references, in_use) for references in self._earlier]
        alive = [trial for trial in trials[:-1] if trial]
        if not alive:
            return None
        holder = _path_to(chain.from_iterable(alive), avoiding=in_use)
        adding = code.adding_to(holder) if holder else None
        line = adding.line if adding else _line_of_the_loop()
        classes = Counter(type(value).__name__ for value in chain.from_iterable(trials))
        host_bytes, device_bytes = _bytes_of_its_own(alive[-1], current)
        return Leftover(
            dict(classes),
            {HOST: host_bytes, CUDA: device_bytes},
            expression(holder) if holder else None,
            any(map(_leads_to_itself, alive[-1])),
            Line.of(line) if line else None,
        )


def _still_alive(references: list[weakref.ref[Any]], in_use: set[int]) -> list[Any]:
    values = [reference() for reference in references]
    return [value for value in values if value is not None and id(value) not in in_use]


def _parts(path: Path, value: Any) -> list[Member]:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", Run)
    if is_a(value, (Run, tensor_class)) or _is_long(value):
        return []
    return members(value, 4 * MOST_TRIALS)


def _parts_except_of(avoided: Container[int]) -> Callable[[Path, Any], list[Member]]:
    """Like `_parts`, but it does not enter the values that have these ids."""

    def parts(path: Path, value: Any) -> list[Member]:
        return [] if id(value) in avoided else _parts(path, value)

    return parts


def _is_long(value: Any) -> bool:
    container = container_of(value)
    return container is not None and container.__len__(value) > MOST_TRIALS


def _path_to(targets: Iterable[Any], avoiding: set[int]) -> Path | None:
    """The path from one of the job's variables to the container that has one of the targets."""
    wanted = set(map(id, targets))
    roots = (((name,), value) for name, value in variables_of_the_job())
    for path, value in reachable(roots, _parts_except_of(avoiding)):
        if id(value) in wanted:
            items = [place for place, step in enumerate(path) if step.startswith("[")]
            return path[: items[0]] if items else path
    return None


def _leads_to_itself(start: Any) -> bool:
    roots = [((), member) for _, member in _parts((), start)]
    return any(value is start for _, value in reachable(roots, _parts))


def _bytes_of_its_own(trial: list[Any], current: list[Any]) -> tuple[int, int]:
    """A trial's bytes on the host and on a device, without what the current trial leads to as well."""
    storages: set[int] = set()
    current_roots = [((), value) for value in current]
    shared = {id(value): value for _, value in reachable(current_roots, _parts)}
    for value in shared.values():
        if not container_of(value):
            bytes_in(value, storages)  # so that its storages are not counted below
    host_bytes = 0.0
    device_bytes = 0.0
    roots = [((), value) for value in trial]
    for _, value in reachable(roots, _parts_except_of(shared)):
        if id(value) not in shared and (_is_long(value) or not container_of(value)):
            on_the_host, on_a_device = bytes_in(value, storages)
            host_bytes += on_the_host
            device_bytes += on_a_device
    return round(host_bytes), round(device_bytes)


def _line_of_the_loop() -> Frame | None:
    """The user's outermost line that is inside a loop, which is the one over the trials."""
    frames = list(own_frames(sys._getframe()))
    if not frames:
        return None
    frame = next(filter(_is_in_a_loop, reversed(frames)), frames[0])
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _is_in_a_loop(frame: FrameType) -> bool:
    jumps = (step for step in dis.get_instructions(frame.f_code) if "JUMP_BACKWARD" in step.opname)
    return any(jump.argval <= frame.f_lasti <= jump.offset for jump in jumps)
