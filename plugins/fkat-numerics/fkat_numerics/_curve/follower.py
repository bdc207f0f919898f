"""Follows one trial's losses, and keeps the few that stand out. An ordinary one costs next to nothing."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable

import attrs

from fkat_core import Evidence
from fkat_numerics._curve.facts import (
    BATCHES_AFTER,
    JUMP,
    PREFIX,
    RECORD,
    Breakdown,
    Curve,
    Jump,
    Rise,
)
from fkat_numerics._records import Batch, Climb, Line, Reading, Values

_RECENT = 64  # batches
_FEWEST_RECENT = 16
_MOST_JUMPS = 8
_MOST_RISES = 48
_USUAL_GRADIENTS = 5  # readings
_MODULES_NAMED = 3


class Follower:
    """Keeps the record of one trial's loss: its rises, its jumps, and the step at which it stopped being finite.

    `on_change` is called when the record has changed. The other two functions are called only for what is recorded.
    """

    def __init__(
        self,
        trial: int,
        evidence: Evidence,
        on_change: Callable[[], object],
        learning_rate: Callable[[], float | None],
        optimizer_line: Callable[[], Line | None],
    ) -> None:
        self.curve = Curve(trial)
        self.climb: Climb | None = None
        """The first slow climb of the loss that ended in a NaN or an infinity."""
        self._evidence = evidence
        self._on_change = on_change
        self._learning_rate = learning_rate
        self._optimizer_line = optimizer_line
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._batches = 0
        self._first_step: int | None = None
        self._highest = 0.0
        self._lowest_level = math.inf
        self._last_rise = 0.0
        self._ordinary_up_to = -math.inf
        self._open_jump: Jump | None = None
        self._usual_gradients: deque[Values] = deque(maxlen=_USUAL_GRADIENTS)
        self._is_written = False

    def take_if_ordinary(self, loss: float) -> bool:
        """Note a loss that needs no closer look and return True. Otherwise, pass the batch's reading to `add`."""
        if 0 <= loss <= self._ordinary_up_to:
            self._recent.append(loss)
            self._batches += 1
            if not self._batches % _RECENT:
                self._note_level()
            jump = JUMP * loss
            self._ordinary_up_to = jump if jump < self._highest else self._highest
            return True
        if self.curve.need_not_fall:
            return True
        if self._open_jump or not self._recent:
            return False
        if self.stands_out(loss) or not math.isfinite(loss):
            return False
        self._remember(loss)
        return True

    def stands_out(self, loss: float | None) -> bool:
        """Whether this loss is a rise or a jump, so that its batch is worth a closer look."""
        if loss is None or not math.isfinite(loss) or self.curve.need_not_fall:
            return False
        return self._is_a_rise(loss) or self.is_a_jump(loss)

    def is_a_jump(self, loss: float) -> bool:
        is_comparable = len(self._recent) >= _FEWEST_RECENT and not self.curve.was_negative
        return is_comparable and loss > JUMP * max(self._recent) > 0

    def rule_out(self) -> None:
        """Stop judging this loss, as it is of a kind that need not fall."""
        if not self.curve.need_not_fall:
            self.curve.need_not_fall = True
            self._ordinary_up_to = -math.inf
            self._write(is_news=False)

    def add(self, reading: Reading, has_ruined_the_weights: bool) -> None:
        curve = self.curve
        if curve.need_not_fall:
            return
        if self._first_step is None:
            self._first_step = reading.step
            curve.first_rate = self._learning_rate()
        curve.first_weight = curve.first_weight or reading.largest_weight
        if reading.has_bad_loss or has_ruined_the_weights:
            self._note_breakdown(reading)
        elif reading.loss is not None:
            self._add_finite(reading, reading.loss)

    def finish(self) -> None:
        self.curve.last_loss = self._recent[-1] if self._recent else None
        self._write(is_news=False)

    def _add_finite(self, reading: Reading, loss: float) -> None:
        if not self.stands_out(loss) and reading.gradient_sizes and not reading.gradients:
            self._usual_gradients.append(reading.gradient_sizes)
        if self._open_jump:
            self._follow_jump(self._open_jump, loss)
        elif self.is_a_jump(loss):
            self._note_jump(reading, loss)
        if self._is_a_rise(loss):
            self._note_rise(reading, loss)
        self._remember(loss)

    def _remember(self, loss: float) -> None:
        self._recent.append(loss)
        self._batches += 1
        if self._batches == _FEWEST_RECENT:
            self._lowest_level = statistics.median(self._recent)
            self.curve.early_loss = self._lowest_level
        elif not self._batches % _RECENT:
            self._note_level()
        if loss > self._highest:
            self._highest = loss
            self._last_rise = self._last_rise or loss
        elif loss < 0:
            self.curve.was_negative = True
        is_settled = self._batches >= _FEWEST_RECENT and not self._open_jump
        self._ordinary_up_to = min(JUMP * loss, self._highest) if is_settled else -math.inf

    def _note_level(self) -> None:
        self._lowest_level = min(self._lowest_level, statistics.median(self._recent))

    def _is_a_rise(self, loss: float) -> bool:
        return loss > RECORD * self._last_rise > 0

    def _note_rise(self, reading: Reading, loss: float) -> None:
        curve = self.curve
        batch = reading.batch or Batch()
        if not batch.is_odd:  # there may be many rises, so little is kept of each
            batch = Batch(has_indices=batch.has_indices)
        rise = Rise(
            reading.step,
            loss,
            before=self._last_rise,
            lately=statistics.median(list(self._recent)[-3:]),
            rate=self._learning_rate(),
            largest_weight=reading.largest_weight,
            gradients=self._grown_gradients(reading),
            batch=batch,
        )
        curve.rises.append(rise)
        if len(curve.rises) > _MOST_RISES:
            del curve.rises[_MOST_RISES // 2]
        curve.breakdown = None
        self._last_rise = loss
        if loss > JUMP * JUMP * curve.rises[0].before:
            curve.optimizer_line = curve.optimizer_line or self._optimizer_line()
            self._write()

    def _note_jump(self, reading: Reading, loss: float) -> None:
        """Record the jump if it could be a spike, or the repeat of an earlier one."""
        batch = reading.batch or Batch()
        jumps = self.curve.jumps
        is_a_return = any(loss * JUMP > jump.loss for jump in jumps)
        if not (batch.is_odd or loss > RECORD * self._highest or is_a_return):
            return
        if len(jumps) == _MOST_JUMPS:
            smallest = min(jumps, key=lambda jump: jump.loss)
            if loss < RECORD * smallest.loss:
                return
            jumps.remove(smallest)
        steps = reading.step - (self._first_step or 1) + 1
        self._open_jump = Jump(
            reading.step,
            loss,
            usual=statistics.median(self._recent),
            recent_high=max(self._recent),
            highest=self._highest,
            batches_a_step=max(round(self._batches / max(steps, 1)), 1),
            gradients=self._grown_gradients(reading),
            batch=batch,
        )
        jumps.append(self._open_jump)
        self._write()

    def _follow_jump(self, jump: Jump, loss: float) -> None:
        jump.after.append(loss)
        if len(jump.after) == BATCHES_AFTER:
            self._open_jump = None
            self._write()

    def _note_breakdown(self, reading: Reading) -> None:
        if self.curve.breakdown is not None or not self._recent:
            return
        last_finite = reading.loss
        if last_finite is None or reading.has_bad_loss:
            last_finite = self._recent[-1]
        self.curve.breakdown = Breakdown(reading.step, last_finite, reading.largest_weight)
        self.climb = self.climb or self._climb_to(reading)
        self._write(is_news=False)

    def _climb_to(self, reading: Reading) -> Climb | None:
        """How the loss and the weights grew before this non-finite reading, or None unless both have doubled.

        Cross-entropy behind a norm layer grows so slowly that float16 overflows before it counts as diverging.
        """
        curve = self.curve
        lately = list(self._recent)[-_FEWEST_RECENT:]
        has_loss_risen = min(lately) > RECORD * self._lowest_level > 0 and not curve.was_negative
        have_weights_grown = reading.largest_weight > RECORD * curve.first_weight > 0
        if not (has_loss_risen and have_weights_grown):
            return None
        return Climb(
            step=reading.step,
            lowest_loss=self._lowest_level,
            loss=statistics.median(lately),
            first_weight=curve.first_weight,
            largest_weight=reading.largest_weight,
            first_rate=curve.first_rate,
            rate=self._learning_rate(),
        )

    def _grown_gradients(self, reading: Reading) -> list[tuple[str, float]]:
        """The modules whose gradients are furthest above their usual size, and by what factor."""
        factors: dict[str, float] = defaultdict(float)
        for name, size in reading.gradient_sizes.items():
            earlier = [sizes[name] for sizes in self._usual_gradients if name in sizes]
            usual = statistics.median(earlier) if earlier else 0
            if usual > 0 and math.isfinite(size):
                module = name.rpartition(".")[0] or name
                factors[module] = max(factors[module], size / usual)
        largest = sorted(factors.items(), key=lambda entry: -entry[1])[:_MODULES_NAMED]
        return [(module, factor) for module, factor in largest if factor > RECORD]

    def _write(self, is_news: bool = True) -> None:
        """Save the curve as evidence. Without `is_news`, only one that has been saved before is brought up to date."""
        if is_news or self._is_written:
            self._is_written = True
            self._evidence.put(f"{PREFIX}{self.curve.trial}", attrs.asdict(self.curve))
            self._on_change()
