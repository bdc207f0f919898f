"""What each parameter has done, over all snapshots so far."""

import math
from collections.abc import Callable
from itertools import pairwise

import attrs

from fkat_audit._evidence.snapshot import Optimizer, Parameter, Snapshot
from fkat_audit._facts import OptimizerFacts, ParameterFacts, ParameterTable
from fkat_core import Frame


@attrs.define
class History:
    """What one parameter has done so far. It becomes a `ParameterFacts`, which says what the fields mean."""

    first: Parameter
    now: Parameter
    since: tuple[int, int]
    """The step and the batch at which it was first seen."""
    joined_late: bool = False
    position: int | None = None
    has_changed: bool = False
    had_optimizer: bool = False
    had_gradient: bool = False
    had_signal: bool = False
    fed: bool = False
    pushed: set[int] = attrs.field(factory=set)
    """The sampled elements that have had a finite gradient other than 0."""
    moved: set[int] = attrs.field(factory=set)
    """Those that have changed. It is kept for half precision alone."""
    highest_rate: float = 0.0
    rate_rises: bool = False
    idle_since: tuple[int, int] | None = None

    @property
    def is_starved(self) -> bool:
        return self.had_optimizer and not (self.had_gradient or self.has_changed)

    def add(self, now: Parameter, moment: tuple[int, int]) -> None:
        before = self.now
        self.now = now
        assert now.weights
        assert before.weights
        is_same = now.weights.tobytes() == before.weights.tobytes()
        # Without an optimizer, a change in place is the script's own update, even if the sample has missed it.
        is_updated_by_hand = now.optimizer is None and now.version != before.version
        if is_updated_by_hand or not is_same:
            self.has_changed = True
        if now.optimizer is not None:
            self.had_optimizer = True
        if now.half_dtype and not is_same:
            for index, value in enumerate(now.weights):
                if value != before.weights[index]:
                    self.moved.add(index)
        self._add_rate(before, is_same, moment)
        if now.gradient_stamp:
            self._add_gradient(before)

    def _add_rate(self, before: Parameter, has_same_weights: bool, moment: tuple[int, int]) -> None:
        now = self.now
        if now.learning_rate != 0:
            self.idle_since = None
        elif self.idle_since is None or not has_same_weights:
            self.idle_since = moment
        if now.learning_rate != before.learning_rate:
            self.rate_rises = (now.learning_rate or 0) > self.highest_rate
        elif moment != self.since and now.gradient_stamp != before.gradient_stamp:
            self.rate_rises = False
        self.highest_rate = max(self.highest_rate, now.learning_rate or 0)

    def _add_gradient(self, before: Parameter) -> None:
        now = self.now
        self.had_gradient = True
        if now.gradient is None or any(now.gradient):
            self.had_signal = True
        # Inside a tuple, a sample that holds NaN is still equal to itself.
        if (now.gradient_stamp, now.gradient) != (before.gradient_stamp, before.gradient):
            self.fed = True
        is_in_doubt = now.half_dtype or not self.has_changed
        if is_in_doubt and now.gradient and math.isfinite(sum(now.gradient)):
            self.pushed.update(index for index, value in enumerate(now.gradient) if value)


class Histories:
    """The history of each parameter that the latest snapshot has."""

    def __init__(self) -> None:
        self.now = (0, 0)
        """The step and the batch of the latest snapshot."""
        self.cuts: dict[int | None, Frame | None] = {}
        """Modules whose output leaves the graph, each with the line that calls the next layer."""
        self.are_all = True
        """The latest snapshot left out no parameter."""
        self._by_key: dict[int, History] = {}
        self._roots: set[int] = set()
        self._has_seen_calls = False

    def table(self, line_of: Callable[[Frame | None], str | None]) -> ParameterTable:
        """The histories as they are recorded, with small numbers in place of ids."""
        optimizers: dict[Optimizer, int] = {}
        roots: dict[int, int] = {}
        cut_lines = {module: line_of(frame) for module, frame in self.cuts.items()}
        parameters = []
        for history in self._by_key.values():
            now = history.now
            root = None if now.root is None else roots.setdefault(now.root, len(roots))
            optimizer = None
            if now.optimizer is not None:
                optimizer = optimizers.setdefault(now.optimizer, len(optimizers))
            is_as_initialised = None
            if now.initialisation is not None:
                is_as_initialised = now.initialisation.fits(now.weights, now.version)
            parameters.append(
                ParameterFacts(
                    name=now.name,
                    size=now.size,
                    half_dtype=now.half_dtype,
                    root=root,
                    position=history.position,
                    is_in_container=now.is_in_container,
                    in_eval=now.in_eval,
                    optimizer=optimizer,
                    is_held_twice=now.is_held_twice,
                    since=history.since,
                    joined_late=history.joined_late,
                    has_changed=history.has_changed,
                    was_written=now.version != history.first.version,
                    had_optimizer=history.had_optimizer,
                    had_gradient=history.had_gradient,
                    has_readable_gradient=bool(now.gradient),
                    had_signal=history.had_signal,
                    fed=history.fed,
                    pushed=len(history.pushed),
                    unmoved=len(history.pushed - history.moved) if now.half_dtype else 0,
                    had_rate=history.highest_rate > 0 or now.learning_rate is None,
                    rate_rises=history.rate_rises,
                    idle_since=history.idle_since,
                    is_cut_off=now.module in cut_lines,
                    cut_line=cut_lines.get(now.module),
                    is_loaded=now.is_loaded,
                    is_as_initialised=is_as_initialised,
                )
            )
        made = []
        for known in optimizers:
            made.append(OptimizerFacts(known.name, line_of(known.frame), known.is_set_to_zero))
        return ParameterTable(*self.now, self.are_all, made, parameters)

    def see(self, snapshot: Snapshot) -> None:
        self.now = (snapshot.step, snapshot.batch)
        before = self._by_key
        self._by_key = {}
        for parameter in snapshot.parameters:
            history = before.get(parameter.key)
            if history is None or history.first.size != parameter.size:
                joined_late = parameter.root in self._roots
                history = History(parameter, parameter, self.now, joined_late)
            history.add(parameter, self.now)
            self._by_key[parameter.key] = history
        self.are_all = snapshot.is_whole
        self._roots = snapshot.roots
        self._find_positions(snapshot)
        self._find_cuts(snapshot)

    def see_last(self, snapshot: Snapshot) -> None:
        """Add a snapshot from after training. Only its weights count, as some of the job's objects may be gone."""
        for parameter in snapshot.parameters:
            history = self._by_key.get(parameter.key)
            if history and history.first.size == parameter.size:
                self.now = (max(self.now[0], snapshot.step), snapshot.batch)
                history.add(attrs.evolve(history.now, weights=parameter.weights), self.now)

    def _find_positions(self, snapshot: Snapshot) -> None:
        """Note each layer's place in the forward pass. If none is seen, as under compilation, use the model's order."""
        if self._has_seen_calls and not snapshot.calls:
            return
        self._has_seen_calls = bool(snapshot.calls)
        called: list[int | None] = [call.module for call in snapshot.calls]
        in_order = called or [parameter.module for parameter in snapshot.parameters]
        positions = {module: position for position, module in enumerate(dict.fromkeys(in_order))}
        for history in self._by_key.values():
            now = history.now
            history.position = positions.get(now.module) if now.is_in_layer else None

    def _find_cuts(self, snapshot: Snapshot) -> None:
        """Note the modules that get no gradient because their output is detached before a layer that gets one.

        An unused head gets no gradient either, but its output does not go on to such a layer. Another pass or tower
        may begin right after it, so layers that branch off from a live one are never taken to be cut off.
        """
        histories = self._by_key.values()
        live = {history.now.module for history in histories if history.had_gradient}
        starved = [history.now for history in histories if history.is_starved]
        dead = {parameter.module for parameter in starved if not parameter.in_eval} - live
        dead_in_a_row: list[int] = []
        their_inputs = set()
        is_a_branch = False
        for before, call in pairwise(snapshot.calls):
            if before.module not in dead:
                dead_in_a_row = []
                is_a_branch = before.module in live and call.constant_input is None
                continue
            dead_in_a_row.append(before.module)
            their_inputs.add(before.constant_input)
            has_new_constant = call.constant_input and call.constant_input not in their_inputs
            if call.module in live and has_new_constant and not is_a_branch:
                self.cuts |= dict.fromkeys(dead_in_a_row, call.frame)
