"""The first step at which two runs computed something else, and what differed first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fkat_core import Process, RunFolder
from fkat_report._recording import fingerprint
from fkat_report._recording.fingerprint import FIELDS, GENERATORS

_ORDER = ("batch", "random", "weights", "loss")  # within a step, each can be the cause of those after it
_RESULTS = ("weights", "loss")

Reading = dict[str, Any]


class _Both(NamedTuple):
    """The two runs' readings of one step. What only one of them could read neither agrees nor differs."""

    a: Reading
    b: Reading

    @property
    def step(self) -> int:
        return int(self.a["step"])

    def differ(self, *names: str) -> bool:
        return any(self._have(name) and self.a[name] != self.b[name] for name in names)

    def agree(self, *names: str) -> bool:
        return self.can_compare(*names) and not self.differ(*names)

    def can_compare(self, *names: str) -> bool:
        return any(map(self._have, names))

    def _have(self, name: str) -> bool:
        return self.a[name] is not None and self.b[name] is not None


def divergence(a: RunFolder, b: RunFolder) -> tuple[int, dict[str, Any] | None]:
    """How many steps could be compared, and the earliest divergence on any rank, or None if there is none."""
    count = 0
    partings = []
    for rank in sorted(a.ranks.keys() & b.ranks.keys())[: fingerprint.MOST_RANKS]:
        start, steps = _common_readings(a, b, rank)
        count = max(count, len(steps))
        parting = _parting(start, steps)
        if parting:
            partings.append(parting | {"rank": rank})
    return count, min(partings, key=_earliness, default=None)


def _earliness(parting: dict[str, Any]) -> tuple[int, int]:
    return parting["step"], _ORDER.index(parting["first"])


def _common_readings(a: RunFolder, b: RunFolder, rank: int) -> tuple[_Both | None, list[_Both]]:
    start_a, steps_a = _readings([process for process in a.processes if process.rank == rank])
    start_b, steps_b = _readings([process for process in b.processes if process.rank == rank])
    common = sorted(steps_a.keys() & steps_b.keys())
    steps = [_Both(steps_a[step], steps_b[step]) for step in common]
    steps = [both for both in steps if both.can_compare("batch", *_RESULTS)]
    if start_a and start_b and steps and start_a["step"] == start_b["step"] < steps[0].step:
        return _Both(start_a, start_b), steps
    return None, steps


def _readings(processes: list[Process]) -> tuple[Reading | None, dict[int, Reading]]:
    """One rank's reading from before training, and its other readings by step.

    Of a step that was repeated after a restart, the last reading counts.
    """
    start = None
    steps: dict[int, Reading] = {}
    for process in processes:
        evidence = process.evidence(fingerprint.PLUGIN)
        own_start = next(_well_formed([evidence.get(fingerprint.START)]), None)
        if own_start:
            steps = {step: reading for step, reading in steps.items() if step <= own_start["step"]}
            if not steps:
                start = own_start
        points = evidence.get(fingerprint.READINGS)
        if isinstance(points, list):
            for rows in points:
                steps |= {reading["step"]: reading for reading in _well_formed(rows)}
    return start, steps


def _well_formed(rows: object) -> Iterator[Reading]:
    if not isinstance(rows, list):
        return
    for row in rows:
        if isinstance(row, list) and len(row) == len(FIELDS) and isinstance(row[0], int):
            yield dict(zip(FIELDS, row, strict=True))


def _parting(start: _Both | None, steps: list[_Both]) -> dict[str, Any] | None:
    """Where one rank's readings diverge, and what differed first. None if they do not.

    A different random state counts only if something else then differs, as most jobs leave some generator unseeded.
    """
    compared = _RESULTS if _batches_differ_harmlessly(steps) else ("batch", *_RESULTS)
    effect = next((index for index, both in enumerate(steps) if both.differ(*compared)), None)
    if effect is None:
        return None
    first = next(name for name in compared if steps[effect].differ(name))
    up_to_effect = steps[: effect + 1]
    parted_at = {name: _generator_parted_at(name, start, up_to_effect) for name in GENERATORS}
    candidates = [effect, *parted_at.values()]
    index = min(index for index in candidates if index is not None)
    generators = [name for name in GENERATORS if parted_at[name] == index]
    if index < effect or (generators and first != "batch"):
        first = "random"
    if effect == 0 and start and start.differ("weights"):
        generators = ["torch"] if start.differ("torch") else []
        first = "random" if generators else "weights"
    before = steps[index - 1] if index else start
    step = steps[index].step
    earliest = before.step + 1 if before else 1
    return {
        "step": step,
        "first": first,
        "earliest_step": min(earliest, step),
        "generators": generators,
    }


def _batches_differ_harmlessly(steps: list[_Both]) -> bool:
    """Whether the first two batches differ while the weights and loss agree, as when a batch holds a path or a time."""
    if len(steps) < 2:
        return False
    return all(both.differ("batch") and both.agree(*_RESULTS) for both in steps[:2])


def _generator_parted_at(name: str, start: _Both | None, steps: list[_Both]) -> int | None:
    """The index in `steps` at which this random generator diverged, if that may have made the last step differ."""
    last = len(steps) - 1
    index = len(steps)
    while index and steps[index - 1].differ(name):
        index -= 1
    if index > last:
        return None
    if index or (start and start.agree(name)):
        return index
    # It has never agreed, so it has no seed. It is to blame only if this is the first time that it was used.
    states = [both.b[name] for both in (start, *steps) if both]
    is_first_used = len(states) > 1 and len(set(states[:-1])) == 1 and states[-1] != states[-2]
    return last if is_first_used else None
