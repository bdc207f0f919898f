"""memory_leak: the memory of the host, of the DataLoader workers or of the GPU keeps growing."""

import math
from typing import NamedTuple

from fkat_core import Finding, format_bytes, format_seconds
from fkat_doctor._memory.facts import CUDA, HOST, MB, WORKERS, Allocation, Case, Keeper, Line
from fkat_doctor._memory.judging.growth import LEAST_BYTES, SHARE, Growth
from fkat_doctor._memory.judging.keepers import bytes_a_step, keeper_of
from fkat_doctor._memory.judging.wording import (
    how_to_keep_less,
    shares_by_line,
    what_it_keeps,
    where,
)

# Allocators and libraries' caches grow too, so a growth that no variable or line explains has to be larger.
_UNEXPLAINED_BYTES = 64 * MB
LARGE_BYTES = 300 * MB

SUBJECTS = {HOST: "Host memory", WORKERS: "The DataLoader workers' memory", CUDA: "CUDA memory"}

_KEEP_LESS = "Something keeps what this line allocates. Keep numbers (loss.item()) and not tensors, or cap the list."
_KEEP_LESS_ON_DEVICE = (
    "Something keeps tensors, or the graph behind them. Keep loss.item() or tensor.detach().cpu() instead."
)
_KEEP_ARRAYS = (
    "Either the dataset keeps what it loads, or it holds many Python objects, which a worker copies by merely "
    "reading them. Keep such data in a NumPy array, a tensor or an Arrow table."
)
_UNPIN = (
    "Small things that are kept pin the space around them, so keep loss.item() and not the tensor. Or set "
    "MALLOC_MMAP_THRESHOLD_=1048576, or preload jemalloc or tcmalloc."
)


class _Cause(NamedTuple):
    """Why memory grows. The `sentence` goes into the finding's message, and the `details` are its evidence."""

    advice: str
    line: Line | None
    details: list[str]
    sentence: str = ""


def leak(case: Case, growth: Growth, rank: int, profiler: str | None) -> Finding | None:
    rest = _without_filling_buffers(case, growth)
    if rest is None:
        return None
    case, growth = rest
    cause = _cause(case, growth, profiler)
    if cause is None:
        return None
    subject = SUBJECTS[case.gauge]
    left, limit = case.room
    time_left = format_seconds(growth.seconds_to_take(left))
    steps_left = left / growth.per_step
    sentences = [
        f"{subject} grows by {format_bytes(growth.per_step)} a step.",
        cause.sentence,
        f"If that goes on, it reaches {limit} in {time_left}, or {steps_left:,.0f} steps.",
    ]
    grown = format_bytes(growth.size)
    measured = f"It grew by {grown} in {growth.steps:,} steps, and {format_bytes(left)} are left"
    return Finding(
        "memory_leak",
        " ".join(filter(None, sentences)),
        rank,
        growth.first.step,
        advice=cause.advice,
        evidence=[measured, *cause.details],
        key=subject,
        **where(cause.line),
    )


def _without_filling_buffers(case: Case, growth: Growth) -> tuple[Case, Growth] | None:
    """The case and its growth without the buffers that are still filling, or None if no leak is left.

    A buffer that has a bound and room to go on is no leak, and must not hide one.
    """
    on_device = case.gauge == CUDA
    filling = [keeper for keeper in case.keepers if "bounded" in keeper.traits]
    if case.gauge == WORKERS or growth.size >= case.room.left or not filling:
        return case, growth
    filled = growth.steps * sum(bytes_a_step(keeper, on_device) for keeper in filling)
    others = [keeper for keeper in case.keepers if keeper not in filling]
    rest = growth._replace(size=growth.size - filled)
    if rest.size < LEAST_BYTES:
        return None
    # A buffer's size is an estimate, so what is left over may be its own.
    buffer_explains_it = keeper_of(filling, growth.per_step, on_device) is not None
    if buffer_explains_it and not keeper_of(others, rest.per_step, on_device):
        return None
    return case._replace(keepers=others), rest


def _cause(case: Case, growth: Growth, profiler: str | None) -> _Cause | None:
    """Why the memory grows. None if the growth is no leak, or is not yet known to be one."""
    if case.gauge == WORKERS:
        return _in_workers(case, growth)
    keeper = keeper_of(case.keepers, growth.per_step, on_device=case.gauge == CUDA)
    if keeper:
        return _in_a_variable(case, growth, keeper)
    if case.gauge == CUDA:
        allocations = case.allocations or []
        details = shares_by_line(allocations, "the growth")
        return _Cause(_KEEP_LESS_ON_DEVICE, _largest(allocations), details)
    if not growth.is_explained_by(growth.last.asked - growth.first.asked):
        return None  # a buffer that was allocated earlier is being written to for the first time
    idle = growth.last.idle - growth.first.idle
    if growth.is_explained_by(idle) and growth.size - idle < max(idle, _UNEXPLAINED_BYTES):
        return _in_free_lists(case, growth, idle)
    return _outside_variables(case, growth, profiler)


def _in_workers(case: Case, growth: Growth) -> _Cause | None:
    if growth.size < _UNEXPLAINED_BYTES:
        return None
    allocations = case.allocations or []
    details = [
        "The figure is the workers' unshared memory (USS)",
        *shares_by_line(allocations, "a batch's new pages"),
    ]
    return _Cause(_KEEP_ARRAYS, _largest(allocations), details)


def _in_a_variable(case: Case, growth: Growth, keeper: Keeper) -> _Cause:
    """Blame a variable, at the line that adds to it or, failing that, at the line that allocates the memory.

    The first is preferred because what keeps the memory is what has to change.
    """
    allocation = _at_the_rate_of(growth, case)
    line = keeper.line
    if line is None and allocation:
        line = allocation.line
    details = []
    if "tensor" not in keeper.traits:
        gained = f"`{keeper.name}` gained {keeper.added_items:,} items in {keeper.steps:,} steps"
        details.append(gained)
    if "bounded" in keeper.traits:
        details.append(f"`{keeper.name}` has a bound, which it has yet to reach")
    elif "graphs" not in keeper.traits:
        details.append(f"No bound on `{keeper.name}` was seen. If it has one, this is withdrawn once that is reached")
    return _Cause(how_to_keep_less(keeper), line, details, what_it_keeps(keeper))


def _in_free_lists(case: Case, growth: Growth, idle: int) -> _Cause | None:
    if growth.size < LARGE_BYTES:
        return None
    free = format_bytes(idle)
    details = [f"The heap is fragmenting: {free} more of it is free, and not given back"]
    suspects = [keeper for keeper in case.keepers if "tensors" in keeper.traits]
    if not suspects:
        return _Cause(_UNPIN, None, details)
    suspect = max(suspects, key=lambda keeper: keeper.added_items)
    gained = f"`{suspect.name}` has gained {suspect.added_items:,} items meanwhile"
    return _Cause(_UNPIN, suspect.line, [gained, *details])


def _outside_variables(case: Case, growth: Growth, profiler: str | None) -> _Cause | None:
    allocation = _at_the_rate_of(growth, case)
    if allocation:
        size = format_bytes(allocation.per_step)
        seen = f"{profiler} saw {allocation.line.location} leave {size} a step behind"
        return _Cause(_KEEP_LESS, allocation.line, [seen])
    was_looked_for = case.allocations is not None
    if growth.size < (LARGE_BYTES if was_looked_for else _UNEXPLAINED_BYTES):
        return None
    if profiler:
        advice = f"`fkat profile {profiler} --steps 20` shows what outlives the steps, by line."
    else:
        advice = "Install and enable fkat-memray, and the next run names the line that allocates it."
    return _Cause(advice, None, [])


def _at_the_rate_of(growth: Growth, case: Case) -> Allocation | None:
    """The allocation whose rate is nearest to the growth's, or None if none is near.

    Gradients and the last batch also outlive the profiled steps, so the largest is not always the leak.
    """

    def mismatch(allocation: Allocation) -> float:
        return abs(math.log(allocation.per_step / growth.per_step))

    nearest = min(case.allocations or [], key=mismatch, default=None)
    return nearest if nearest and mismatch(nearest) < -math.log(SHARE) else None


def _largest(allocations: list[Allocation]) -> Line | None:
    if not allocations:
        return None
    return max(allocations, key=lambda allocation: allocation.per_step).line
