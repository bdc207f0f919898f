"""What each parameter has done, over all censuses so far."""

import math
from itertools import pairwise

import attrs

from fkat_audit._evidence.census import Census, Parameter
from fkat_core import Frame


@attrs.define
class History:
    first: Parameter
    now: Parameter
    since: tuple[int, int]
    """The step and the batch at which it was first seen."""
    has_changed: bool = False
    had_optimizer: bool = False
    had_gradient: bool = False
    had_signal: bool = False
    """A gradient was not all 0, or could not be read."""
    fed: bool = False
    """It has had a new gradient, and not only one that was left from before."""
    pushed: set[int] = attrs.field(factory=set)
    """The sampled elements that have had a finite gradient other than 0."""
    moved: set[int] = attrs.field(factory=set)
    """Those that have changed. It is kept for half precision alone."""
    rate_rises: bool = False
    idle_since: tuple[int, int] | None = None
    """Since then the learning rate has been 0, and the weights the same."""

    @property
    def is_starved(self) -> bool:
        return self.had_optimizer and not (self.had_gradient or self.has_changed)

    @property
    def was_written(self) -> bool:
        """Something has written to it in place, even if the sample is still the same."""
        return self.now.version != self.first.version

    def add(self, now: Parameter, moment: tuple[int, int]) -> None:
        before, self.now = self.now, now
        assert now.weights
        assert before.weights
        is_same = now.weights.tobytes() == before.weights.tobytes()
        # Without an optimizer, a change in place is the script's own update, even if the sample has missed it.
        self.has_changed |= not is_same or (now.optimizer is None and now.version != before.version)
        self.had_optimizer |= now.optimizer is not None
        self.idle_since = None if now.learning_rate != 0 else (is_same and self.idle_since) or moment
        if now.learning_rate != before.learning_rate:
            self.rate_rises = (now.learning_rate or 0) > (before.learning_rate or 0)
        elif moment != self.since and now.gradient_stamp != before.gradient_stamp:
            self.rate_rises = False
        if now.half_dtype and not is_same:
            self.moved.update(index for index, value in enumerate(now.weights) if value != before.weights[index])
        if now.gradient_stamp:
            self.had_gradient = True
            self.had_signal |= now.gradient is None or any(now.gradient)
            self.fed |= (now.gradient_stamp, now.gradient) != (before.gradient_stamp, before.gradient)
            if now.gradient and (now.half_dtype or not self.has_changed) and math.isfinite(sum(now.gradient)):
                self.pushed.update(index for index, value in enumerate(now.gradient) if value)


class Histories:
    def __init__(self) -> None:
        self.now = (0, 0)
        """The step and the batch of the latest census."""
        self.cuts: dict[int | None, Frame | None] = {}
        """Modules whose output leaves the graph, each with the line that calls the next layer."""
        self.are_all = True
        """The latest census left out no parameter."""
        self._by_key: dict[int, History] = {}

    def all(self) -> list[History]:
        return list(self._by_key.values())

    def see(self, census: Census) -> None:
        self.now, before, self._by_key = (census.step, census.batch), self._by_key, {}
        for parameter in census.parameters:
            history = before.get(parameter.key)
            if history is None or history.first.size != parameter.size:
                history = History(parameter, parameter, self.now)
            history.add(parameter, self.now)
            self._by_key[parameter.key] = history
        self.are_all = census.is_whole
        self._find_cuts(census)

    def see_last(self, census: Census) -> None:
        """After training, when some of the job's objects may be gone already. Only the weights count."""
        for parameter in census.parameters:
            if (history := self._by_key.get(parameter.key)) and history.first.size == parameter.size:
                self.now = max(self.now[0], census.step), census.batch
                history.add(attrs.evolve(history.now, weights=parameter.weights), self.now)

    def _find_cuts(self, census: Census) -> None:
        """An unused head gets no gradient either, but its output does not go on to a layer that does."""
        live = {one.now.module for one in self._by_key.values() if one.had_gradient}
        dead = {one.now.module for one in self._by_key.values() if one.is_starved and not one.now.in_eval} - live
        dead_in_a_row: list[int] = []
        their_inputs = set()
        for before, call in pairwise(census.calls):
            if before.module not in dead:
                dead_in_a_row = []
                continue
            dead_in_a_row.append(before.module)
            their_inputs.add(before.constant_input)
            if call.module in live and call.constant_input and call.constant_input not in their_inputs:
                self.cuts |= dict.fromkeys(dead_in_a_row, call.frame)
