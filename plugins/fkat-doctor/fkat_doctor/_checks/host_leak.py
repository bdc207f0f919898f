"""memory_leak in the training process, with the line from a window of tracked allocations."""

import math

from fkat_core import Finding, format_bytes
from fkat_doctor._analysis.keepers import Keeper, growing, keeper_of
from fkat_doctor._analysis.leaks import is_worth_reporting_early, leak_finding
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.allocations import LeakedLine
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.growth import MB, Growth, Headroom
from fkat_doctor._evidence.host_memory import host_headroom
from fkat_doctor._evidence.lines import location_fields

# The growth that it takes.
_SUSPECT_GROWTH = 12 * MB  # to ask for a window
_CONFIRMED_GROWTH = 20 * MB  # for a leak that a window confirms
_STEADY_GROWTH = 64 * MB  # for a steady one that no window has tested
_UNEVEN_GROWTH = 128 * MB  # for an uneven one that a window confirms
_UNSEEN_GROWTH = 256 * MB  # for a steady one that a window did not see
_FRAGMENTED_GROWTH = 384 * MB
_UNDENIABLE_GROWTH = 1000 * MB
_URGENT_HEADROOM_SHARE = 0.25

# Its shape. An evenness of 1 is a straight line.
_SUSPECT_EVENNESS, _SUSPECT_STEPS = 0.3, 5
_LEAST_EVENNESS, _FEWEST_STEPS = 0.35, 10
_CONFIRMED_EVENNESS = 0.6
_STEADY_EVENNESS, _STEADY_STEPS = 0.7, 15
_STRAIGHT_EVENNESS = 0.85
_STEADY_PART_SHARE = 0.5  # of all the growth, for its steady part to stand for it
_FRAGMENTED_SHARE = 0.8  # of the growth, that is in the heap's free lists

# Windows.
_WINDOW_GROWTH = 6 * MB  # enough for the leak to stand out, and for Python's small objects to need a few more arenas
_SHORTEST_WINDOW, _LONGEST_WINDOW = 6, 40
_MOST_WINDOWS = 3
_STEPS_BETWEEN_WINDOWS, _GROWTH_SPANS_BETWEEN_WINDOWS = 1000, 2
_STEPS_TO_OPEN_A_WINDOW = 2

# A line's bytes a step, as a multiple of the process's.
_LEAST_LINE_RATE, _MOST_LINE_RATE = 1 / 8, 3
_CONFIRMING_RATE = 1 / 3
_LEAST_MATCHING_RATE, _MOST_MATCHING_RATE = 0.7, 1.4

_KEEP_LESS = "Something keeps what this line allocates. Keep numbers (loss.item()) and not tensors, or cap the list."
_FRAGMENTED = (
    "Small things that are kept pin the space around them, so keep loss.item() and not the tensor. Or set "
    "MALLOC_MMAP_THRESHOLD_=1048576, or preload jemalloc or tcmalloc."
)


class HostLeak(Check):
    order = 80
    needs = ("kept_objects",)
    runs_on = ("tick", "allocations")

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._requests = 0
        self._requested_at = math.inf
        self._ask_again_after = 0
        self._reported = False
        self._standing: tuple[Finding, Growth] | None = None

    def check(self, final: bool, earlier: Results) -> Result:
        memory = self.evidence.host_memory
        if not final and (suspicion := memory.series.growth(_SUSPECT_GROWTH, _SUSPECT_EVENNESS, _SUSPECT_STEPS)):
            self._ask_for_window(suspicion)
            self.evidence.holders.request()
        if self._standing and memory.series.has_levelled_off(self._standing[1]):
            finding, _ = self._standing
            self._standing = None
            self._reported = False
            return Result(withdrawn=[] if earlier["kept_objects"].findings else [finding])
        growth = self._growth()
        if earlier["kept_objects"].findings or not growth or memory.series.has_levelled_off(growth):
            return Result()
        headroom = host_headroom()
        if not (final or self._reported or is_worth_reporting_early(growth, headroom)):
            return Result()
        keeper = keeper_of(self.evidence, growth.per_step)
        if keeper and keeper.contents.is_bounded:
            return Result()  # a buffer that is filling
        idle = memory.idle_heap.added_since(growth.first_step)
        if idle > _FRAGMENTED_SHARE * growth.size and not keeper:
            found = self._fragmentation(growth, idle, headroom)
        else:
            found = self._leak(growth, headroom, final, keeper)
        if found is None:
            return Result()
        self._standing = found, growth
        return Result([found])

    def _leak(self, growth: Growth, headroom: Headroom, final: bool, keeper: Keeper | None) -> Finding | None:
        run, allocations = self.evidence.run, self.evidence.allocations
        line, per_step = self._allocating_line(growth)
        is_tested = bool(allocations.windows) and allocations.windows[-1].last_step > self._requested_at
        is_awaited = self._requests > 0 and not is_tested
        is_steady = (
            growth.size > _STEADY_GROWTH and growth.evenness > _STEADY_EVENNESS and growth.steps >= _STEADY_STEPS
        )
        is_straight = growth.evenness > _STRAIGHT_EVENNESS
        if is_tested:  # if nothing outlives the window, the allocator is only holding on to freed memory
            is_seen = per_step > growth.per_step * _CONFIRMING_RATE
            is_leak = (
                (is_seen and (growth.evenness > _CONFIRMED_EVENNESS or growth.size > _UNEVEN_GROWTH))
                or (is_steady and line is not None)
                or growth.size > _UNDENIABLE_GROWTH
                or (is_steady and growth.size > _UNSEEN_GROWTH)
            )
        elif is_awaited and not (final and run.closing and self._is_overdue()):
            is_leak = _is_urgent(growth, headroom) or (is_steady and is_straight)
        else:
            matches = _LEAST_MATCHING_RATE < per_step / growth.per_step < _MOST_MATCHING_RATE  # in an earlier window
            is_leak = is_steady or (is_straight and matches) or growth.size > _UNDENIABLE_GROWTH
        if not (is_leak or (keeper and growth.evenness > _CONFIRMED_EVENNESS)):
            return None
        self._reported = True
        if line:
            where = {"location": line.location, "function": line.function, "source": line.source}
            details = [f"{allocations.profiler} saw {line.location} leave {format_bytes(per_step)} a step behind"]
            return leak_finding("Host memory", growth, headroom, run.rank, _KEEP_LESS, details, where, keeper)
        advice = allocations.how_to_find_the_line()
        return leak_finding("Host memory", growth, headroom, run.rank, advice, [], {}, keeper)

    def _fragmentation(self, growth: Growth, idle: float, headroom: Headroom) -> Finding | None:
        is_steady = growth.evenness > _STEADY_EVENNESS and growth.size > _FRAGMENTED_GROWTH
        if self._reported or not (is_steady or _is_urgent(growth, headroom)):
            return None
        details = [f"The heap is fragmenting: {format_bytes(idle)} more of it is free, and not given back"]
        tensors = [one for one in growing(self.evidence) if one.contents.has_tensors]
        pins = max(tensors, key=lambda keeper: keeper.added, default=None)
        where = location_fields(pins and pins.located(self.evidence).line)
        details = [f"`{pins.name}` has gained {pins.added:,} items meanwhile", *details] if pins else details
        return leak_finding("Host memory", growth, headroom, self.evidence.run.rank, _FRAGMENTED, details, where)

    def _growth(self) -> Growth | None:
        """A steady stretch says more than a longer one that begins before the leak does."""
        series = self.evidence.host_memory.series
        steady = series.growth(_CONFIRMED_GROWTH, _STEADY_EVENNESS, _STEADY_STEPS)
        any_shape = series.growth(_CONFIRMED_GROWTH, _LEAST_EVENNESS, _FEWEST_STEPS)
        return steady if steady and any_shape and steady.size > any_shape.size * _STEADY_PART_SHARE else any_shape

    def _is_overdue(self) -> bool:
        """The run has ended before the window could open."""
        return self.evidence.run.step <= self._requested_at + _STEPS_TO_OPEN_A_WINDOW

    def _ask_for_window(self, growth: Growth) -> None:
        step, budget = self.evidence.run.step, self.evidence.budget
        is_solved = self._reported and self._allocating_line(growth)[0] is not None
        if is_solved or step < self._ask_again_after or self._requests >= _MOST_WINDOWS:
            return
        steps = min(max(math.ceil(_WINDOW_GROWTH / growth.per_step), _SHORTEST_WINDOW), _LONGEST_WINDOW)
        if (not self._requests or budget.has_time) and self.evidence.allocations.request_window(steps):
            if self._requests:
                budget.spend(steps * growth.seconds / growth.steps)  # tracking may double a step
            self._requests, self._requested_at = self._requests + 1, min(step, self._requested_at)
            self._ask_again_after = step + max(_STEPS_BETWEEN_WINDOWS, _GROWTH_SPANS_BETWEEN_WINDOWS * growth.steps)

    def _allocating_line(self, growth: Growth) -> tuple[LeakedLine | None, float]:
        """Gradients and the last batch outlive a window too, but no more of them outlive a longer one."""
        if not (windows := self.evidence.allocations.windows):
            return None, 0.0
        window = windows[-1]
        shorter = min(windows, key=lambda other: other.steps)
        standing = {line.location: line.bytes for line in shorter.leaked}
        candidates = []
        for line in window.leaked:
            per_step = line.bytes / window.steps
            if window.steps > shorter.steps:
                added = line.bytes - standing.get(line.location, 0)
                per_step = min(added / (window.steps - shorter.steps), per_step)
            elif per_step > _MOST_LINE_RATE * growth.per_step:
                continue
            if per_step > _LEAST_LINE_RATE * growth.per_step:
                # One that allocates in every step is likelier than one that happens to fit.
                is_regular = line.allocations >= window.steps - 1
                candidates.append((abs(math.log(per_step / growth.per_step)) + (not is_regular), per_step, line))
        _, per_step, best = min(candidates, key=lambda candidate: candidate[0], default=(0, 0.0, None))
        return best, per_step


def _is_urgent(growth: Growth, headroom: Headroom) -> bool:
    return growth.size > min(_UNDENIABLE_GROWTH, headroom.size * _URGENT_HEADROOM_SHARE)
