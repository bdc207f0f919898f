"""memory_leak, where each trial leaves something behind."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fkat_core import Finding, format_bytes
from fkat_doctor._limits import FEWEST_OCCASIONS
from fkat_doctor._memory.facts import CUDA, HOST, Leftover, TrialStart
from fkat_doctor._memory.judging.growth import LEAST_BYTES, SHARE
from fkat_doctor._memory.judging.keepers import keeper_of
from fkat_doctor._memory.judging.leaks import LARGE_BYTES, SUBJECTS
from fkat_doctor._memory.judging.wording import how_to_keep_less, what_it_keeps, where

_LEAST_IN_CYCLES = LARGE_BYTES / 2  # nobody means to keep what only reference cycles hold

_COLLECT = "Call gc.collect() after each trial, once no variable refers to it, or run each in a process of its own."
_KEEP_RESULTS = "Keep only each trial's results, and save its weights to a file."


def leaks_between_trials(starts: Sequence[TrialStart], rank: int) -> Iterator[Finding]:
    """Yield at most one finding for each gauge, from the longest stretch of rising trials that gives one."""
    for gauge in (HOST, CUDA):
        for stretch in sorted(_rising_stretches(starts, gauge), key=len, reverse=True):
            if len(stretch) < FEWEST_OCCASIONS:
                break
            finding = _leak(stretch, gauge, rank)
            if finding:
                yield finding
                break


def _rising_stretches(starts: Sequence[TrialStart], gauge: str) -> list[list[TrialStart]]:
    """The stretches of trials in which each began with more memory than the one before.

    A stretch ends when Python at last collects cycles. The collector goes by counts and not by sizes, so that is luck.
    """
    stretches: list[list[TrialStart]] = []
    for start in starts:
        if gauge not in start.used:
            continue
        if stretches and start.used[gauge] - stretches[-1][-1].used[gauge] > LEAST_BYTES:
            stretches[-1].append(start)
        else:
            stretches.append([start])
    return stretches


def _leak(rising: Sequence[TrialStart], gauge: str, rank: int) -> Finding | None:
    """The finding for a stretch of rising trials, or None unless the rise is large and its owner is found.

    The trials of a sweep may well get larger, and the script may mean to keep a few models.
    """
    looked = next((start for start in reversed(rising) if start.leftover or start.keepers), None)
    if looked is None:
        return None
    rises = []
    for earlier, later in pairwise(rising):
        rises.append((later.used[gauge] - earlier.used[gauge]) / (later.trial - earlier.trial))
    per_trial = statistics.median(rises)
    total = rising[-1].used[gauge] - rising[0].used[gauge]
    leftover = looked.leftover
    keeper = keeper_of(looked.keepers, per_trial, on_device=gauge == CUDA)
    if leftover and leftover.size[gauge] > SHARE * per_trial:
        is_garbage = leftover.is_in_a_cycle and not leftover.holder
        least = _LEAST_IN_CYCLES if is_garbage else LARGE_BYTES
        if total < least:
            return None
        cause = _still_alive(leftover, gauge, looked.trial)
        advice = _COLLECT if is_garbage else _KEEP_RESULTS
        line = leftover.line
    elif keeper and total > LARGE_BYTES:
        cause = what_it_keeps(keeper, each="trial")
        advice = how_to_keep_less(keeper)
        line = keeper.line
    else:
        return None
    evidence = []
    for start in rising[-6:]:
        evidence.append(f"Trial {start.trial} began with {format_bytes(start.used[gauge])}")
    return Finding(
        "memory_leak",
        f"{SUBJECTS[gauge]} rises by {format_bytes(per_trial)} with each trial. {cause}",
        rank,
        advice=advice,
        evidence=evidence,
        key=f"{SUBJECTS[gauge]} between trials",
        trial=1,
        **where(line),
    )


def _still_alive(leftover: Leftover, gauge: str, trial: int) -> str:
    counts = []
    for name, count in leftover.classes.items():
        counts.append(f"{count} {name}s" if count > 1 else f"{count} {name}")
    objects = " and ".join(counts)
    alive = f"As trial {trial} began, {objects} of earlier trials were still alive"
    size = f"with {format_bytes(leftover.size[gauge])} of tensors and data for each trial"
    if leftover.holder:
        return f"{alive}, {size}. The variable `{leftover.holder}` keeps them."
    if leftover.is_in_a_cycle:
        return f"{alive}, {size}. They are in reference cycles, and no variable was found to keep them."
    return f"{alive}, {size}."
