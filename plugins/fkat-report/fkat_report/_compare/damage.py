"""Finds the files of a run that can be read, but have impossible figures or are incomplete."""

import operator

from fkat_core import PHASES, Process, RunFolder, StepTable

_STAGES = ("train", "validation", "test", "predict", "between")
_MOST_BYTES = 1e14
_LONGEST_STEP = 1e8  # seconds
_ROUNDING = 1e-3


def garbled_files(run: RunFolder) -> list[str]:
    """The step files whose figures or step numbers are impossible, as glob patterns below the run folder."""
    found = []
    for process in run.processes:
        garbled = [stage for stage in _STAGES if not all(map(_is_possible, process.steps(stage)))]
        names = [f"{stage}-*.steps" for stage in garbled]
        if not _is_numbered_in_order(process):
            names.append("train-*.steps")
        folder = process.folder.relative_to(run.path).as_posix()
        found += [f"{folder}/{name}" for name in dict.fromkeys(names)]
    return found


def incomplete_files(run: RunFolder) -> list[str]:
    """The files that end early or are missing, going by what the run's other files say."""
    found = []
    for process in run.processes:
        folder = process.folder.relative_to(run.path).as_posix()
        if process.last_step and not process.events("first_step"):
            found.append(f"{folder}/events.jsonl")
        if _lacks_its_last_steps(process):
            found.append(f"{folder}/train-*.steps")
    return found


def _is_possible(table: StepTable) -> bool:
    """Whether the table's times and memory figures can be true. A NaN spoils a sum, and so fails the test."""
    seconds = table.column("seconds")
    phases = [table.column(phase) for phase in PHASES]
    resident = table.column("rss")
    return (
        max(seconds) < _LONGEST_STEP
        and min(map(min, phases)) >= -_ROUNDING
        and abs(sum(map(sum, phases)) - sum(seconds)) <= _ROUNDING * (1 + sum(seconds))
        and min(resident) >= 0
        and max(resident) < _MOST_BYTES
        and sum(resident) >= 0
    )


def _is_numbered_in_order(process: Process) -> bool:
    """Whether the step numbers in each file rise by one. They may jump only where training was resumed."""
    resumed_at = {event["step"] + 1 for event in process.events("resume")}
    for table in process.steps():
        numbers = table.column("number")
        rises = list(map(operator.sub, numbers[1:], numbers))
        if rises.count(1) == len(rises):
            continue
        jumps = [number for rise, number in zip(rises, numbers[1:], strict=True) if rise != 1]
        if not resumed_at.issuperset(jumps):
            return False
    return True


def _lacks_its_last_steps(process: Process) -> bool:
    left_at = process.left_at
    if not left_at or left_at["stage"] not in (None, "train"):
        return False
    resumed = process.last_event("resume")
    known = max(process.last_step or 0, resumed["step"] if resumed else 0)
    return bool(left_at["step"] > known + 1)  # it may have left in the middle of a step
