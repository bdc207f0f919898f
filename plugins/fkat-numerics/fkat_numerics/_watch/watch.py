"""Reads each training batch. A healthy one on the host costs one quick test, and leaves no record."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import torch

from fkat_core import Budget, Run
from fkat_core.toolkit import (
    collections_put_off,
    is_capturing,
    never_compiled,
    reraise_if_from_handler,
)
from fkat_numerics._curve.follower import Follower
from fkat_numerics._records import Origin, Reading
from fkat_numerics._tensors import (
    Magnitudes,
    gradient_of,
    is_sum_finite,
    readable_weights,
    size_of_gradient,
)
from fkat_numerics._watch import budget, sources
from fkat_numerics._watch.parameters import Parameters
from fkat_numerics._watch.pending import Pending, Scan
from fkat_numerics._watch.surges import Surges
from fkat_torch import oddities
from fkat_torch.backward import BackwardEnd
from fkat_torch.batches import contents
from fkat_torch.models import part_left_out
from fkat_torch.samples import Feed
from fkat_torch.scalars import number_in
from fkat_torch.tensors import PLAIN, field, shard, unobserved

_LONGEST_BETWEEN_REVIEWS = 256  # batches
_MAX_PENDING = 1024
_LAST_PATIENCE = 5.0  # seconds for the device to finish its last steps
_MAX_SCANS = 8  # of one batch, which L-BFGS may pass through a hundred times


class Watch:
    """Reads the parameters after each backward pass, and the loss and the batch when the batch ends.

    What it has read goes to `deliver` as a `Reading`, once that has reached the host. Now and then it reviews which
    parameters are trained, and how many of them the budget allows it to read.
    """

    def __init__(
        self,
        run: Run,
        share: float,
        feed: Feed,
        losses: Follower,
        deliver: Callable[[Reading], None],
    ) -> None:
        self.keep_batch: Callable[[int, Any], None] | None = None
        """Gets the step and the batch, if that has spoilt the step or made its loss jump."""
        self.is_thorough = False
        """Read everything in the next batch, whatever it costs."""
        self.is_alert = False
        """Deliver a reading of the next batch, even if it is healthy."""
        self.may_follow_up = True
        """Read everything when the quick test fails."""
        self.origin_of: Callable[[list[Any]], Origin | None] | None = None
        """Finds the origin of bad values in tensors. It is set only in a window, when we may wait for the device."""
        self._run = run
        self._share = share
        self._deliver = deliver
        self._feed = feed
        self._losses = losses
        self._is_stopped = True
        self._error: Exception | None = None

        # What is read.
        self._parameters = Parameters(self._let_go)
        self._backward_end = BackwardEnd(self._scan)
        self._plan = budget.Plan({}, 0)
        self._seconds = budget.allowance(0, share)
        self._first_vector: Any = None  # if there is one, its gradient shows a surge
        self._is_on_host = True
        self._are_parameters_new = False
        self._reads_the_end = False  # of the next batch's tensors, instead of their beginning

        # What is normal in this job.
        self._usual = oddities.UsualBatches()
        feed.usual_values = self._usual
        self._surges = Surges()
        self._masks: set[str] = set()
        self._dormant: set[str] = set()

        # The current batch, and those whose values are still on the device.
        self._passes = 0
        self._scans: list[Scan] = []
        self._pending: deque[Pending] = deque()

        self._reset_counts()

    def _reset_counts(self) -> None:
        self._batches = 0
        self._misses = 0  # batches in which our hooks saw no backward pass
        self._review_at = 0
        self._batches_at_review = 0
        self._time_of_review = time.monotonic()

    def start(self) -> None:
        self._reset_counts()
        self._is_stopped = False
        with unobserved():
            self._review()

    def stop(self) -> None:
        self._is_stopped = True
        self._pending.clear()
        self._parameters.release()

    def on_batch(self, batch: Any, loss: Any) -> None:
        """Read a batch that has just ended. A non-finite loss on the host has set `is_alert` by now."""
        self._batches += 1
        is_routine = self._passes and self._is_on_host and self._batches < self._review_at
        if self._passes > 1:
            self._losses.rule_out()
        if is_routine and not (self._scans or self.is_alert) and self._take_if_ordinary(loss):
            self._passes = 0
            self._surges.sizes = None
            return
        if self._error:
            raise self._error
        if not (self._is_stopped or is_capturing()):
            with unobserved():
                self._read_batch(batch, loss)
                self._collect()
        self._passes = 0
        self._scans = []
        self._surges.sizes = None

    def _take_if_ordinary(self, loss: Any) -> bool:
        with torch._C.DisableTorchFunction():
            if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim:
                return self._losses.take_if_ordinary(loss.item())
            is_tensor = issubclass(type(loss), torch.Tensor)
            if is_tensor and not field(loss, "is_cpu"):
                return False
        if loss is None:
            return True
        number = number_in(loss) if is_tensor else loss  # such as a subclass, or a loss for each sample
        return type(number) is not float or self._losses.take_if_ordinary(number)

    def settle(self, wait: bool) -> None:
        """Deliver what is left, and the state in which the last update has left the weights."""
        if is_capturing():
            return
        with unobserved():
            step = self._run.step
            if self._scans:  # of a batch that never ended
                self._pending.append(Pending(step + 1, self._scans, self._passes))
            elif self._parameters.trained and (wait or self._is_on_host):
                weights = self._take_scan(self._parameters.trained, with_gradients=False)
                self._pending.append(Pending(step + 1, [weights], 0))
            self._passes = 0
            self._scans = []
            deadline = time.monotonic() + (_LAST_PATIENCE if wait else 0)
            self._collect()
            while self._pending and time.monotonic() < deadline:  # synchronising would hang with a stuck device
                time.sleep(0.001)
                self._collect()

    @never_compiled
    def _scan(self) -> None:
        """Read the parameters after a backward pass.

        Autograd calls this, so an error is kept for `on_batch` to raise, where it does not reach the job.
        """
        try:
            self._passes += 1
            with self._run.driver.own_work(), unobserved():
                self._read_parameters()
        except Exception as error:
            reraise_if_from_handler(error)
            self._error = error
            self._review_at = 0

    def _read_parameters(self) -> None:
        is_routine = self._is_on_host and not (self.is_alert or self.is_thorough)
        if is_routine:
            size = 0.0 if self._first_vector is None else size_of_gradient(self._first_vector)
            is_review_due = self._batches + 1 >= self._review_at
            if is_review_due or size > self._surges.threshold:
                self._surges.look(size, self._plan.always)
        chosen = self._plan.take_turn() if self._plan.in_turn else self._plan.always
        if is_routine and self._pass_quick_test(chosen):
            return
        if len(self._scans) < _MAX_SCANS and not is_capturing():
            follows_up = self._is_on_host and self.may_follow_up
            is_whole = self.is_thorough or self.origin_of or follows_up
            self._scans.append(self._take_scan(self._parameters.trained if is_whole else chosen))

    def _pass_quick_test(self, chosen: dict[str, Any]) -> bool:
        gradients = [
            weight.grad if type(weight) in PLAIN else gradient_of(weight)  # which is slower
            for weight in chosen.values()
        ]
        if self._plan.in_turn:
            gradients += self._plan.samples().values()
        weights = chosen
        if self._masks:
            weights = {name: weight for name, weight in chosen.items() if name not in self._masks}
        if self._plan.has_large_weights:
            weights = dict(readable_weights(weights.items()))
        return is_sum_finite([*gradients, *weights.values()])

    @collections_put_off()
    def _take_scan(self, chosen: dict[str, Any], with_gradients: bool = True) -> Scan:
        bridge = self._run.bridge
        is_whole = chosen is self._parameters.trained
        is_first = self._are_parameters_new
        self._are_parameters_new = False
        gradients = {}
        if with_gradients:
            gradients = {name: gradient_of(weight) for name, weight in chosen.items()}
            if not is_whole:
                gradients = self._plan.samples() | gradients
        any_weight = next(iter(chosen.values()), None)
        frozen = dict(self._parameters.frozen(bridge)) if is_whole else {}
        return Scan(
            number=self._passes,
            gradients=Magnitudes(gradients.items()),
            weights=Magnitudes(readable_weights([*chosen.items(), *frozen.items()])),
            statistics=Magnitudes(self._parameters.statistics(bridge) if is_whole else ()),
            frozen=frozenset(frozen),
            is_complete=self._parameters.are_all and not self._plan.in_turn,
            is_first=is_first,
            is_sharded=shard(any_weight) is not any_weight,
            is_half=any_weight is not None and field(any_weight, "dtype") is torch.float16,
            origin=self.origin_of([*gradients.values()]) if self.origin_of else None,
        )

    def _read_batch(self, batch: Any, loss: Any) -> None:
        is_due = self._batches >= self._review_at
        is_late = not self._passes
        if is_late:  # our hooks saw no backward pass, so look at what is left of it
            self._misses += 1
            if self._misses.bit_count() == 1:  # at each power of two
                self._review(more_hooks=True)
            self._scan()
        pending = Pending(self._run.step + 1, self._scans, self._passes, is_late)
        pending.add_loss(loss)
        pending.fetch = self._feed.just_used()
        pending.gradient_sizes = self._surges.sizes
        if pending.has_several_losses:
            self._losses.rule_out()
        stands_out = self._losses.stands_out(pending.loss_on_the_host)
        if stands_out and self._is_on_host and not self._scans:
            pending.updated_weights = Magnitudes(readable_weights(self._parameters.trained.items()))
        if self.origin_of:
            pending.origin_of_loss = self.origin_of([loss])
            pending.origin_of_weights = self.origin_of([*self._parameters.trained.values()])
        is_bad = self.may_follow_up and pending.is_faulty()
        if is_due or self.origin_of or not self._is_on_host or is_bad or stands_out:
            self._add_batch(pending, batch, is_due)
        if self.keep_batch and (is_bad or self._losses.is_a_jump(pending.loss_on_the_host or 0.0)):
            self.keep_batch(pending.step, batch)
        if len(self._pending) < _MAX_PENDING:
            self._pending.append(pending)
        if self._scans:
            self.is_thorough = False
        if is_due:
            self._review()

    def _add_batch(self, pending: Pending, batch: Any, is_due: bool) -> None:
        """Measure the batch's own tensors, and add the result to `pending`.

        On a device a fault shows only when the batch is gone, so there each batch is read as far as the budget goes.
        """
        if pending.is_faulty():
            tensors = oddities.readable(contents(batch), oddities.BYTES_IN_MEMORY)
        else:  # padding, which may be NaN in every batch, can lie at either end
            bytes_at_each_end = Budget.bytes // 2
            tensors = oddities.readable(contents(batch), bytes_at_each_end, self._reads_the_end)
            self._reads_the_end = self._is_on_host and not self._reads_the_end
        at_once = {}
        if self.origin_of:
            at_once = tensors
        elif self._is_on_host or is_due:
            at_once = {key: tensor for key, tensor in tensors.items() if tensor.is_cpu}
        pending.profile = oddities.profile(at_once) if at_once else None
        later = {}
        seconds_left = self._seconds
        for key, tensor in tensors.items():
            if key in at_once:
                continue
            cost = budget.seconds_to_read(tensor)
            if cost <= seconds_left:
                later[key] = tensor
                seconds_left -= cost
        pending.batch = Magnitudes(later.items())

    def _collect(self) -> None:
        """Deliver, in order, the readings that have reached the host."""
        while self._pending and self._pending[0].has_arrived(wait=self.origin_of is not None):
            pending = self._pending.popleft()
            reading = pending.reading(self._masks, self._dormant)
            profile = pending.whole_profile()
            if profile is not None:
                is_faulty = reading.gradients or reading.has_bad_loss
                if is_faulty or self._losses.stands_out(reading.loss):
                    odd = sources.with_samples(self._usual.oddities(profile), pending.fetch)
                    batch = sources.describe_batch(odd, pending.fetch, self._feed)
                    reading = attrs.evolve(reading, oddities=odd, batch=batch)
                else:
                    self._usual.add(profile)
            self._deliver(reading)

    @collections_put_off()
    def _review(self, more_hooks: bool = False) -> None:
        """Follow changes in what is trained, and in the time that a batch takes. It is done ever more rarely."""
        if self._batches >= self._review_at:
            self._time_batches()
        has_changed = self._parameters.refresh(self._run.bridge)
        trained = self._parameters.trained
        was_on_host = self._is_on_host
        self._is_on_host = all(map(_is_on_host, trained.values()))
        if has_changed or self._is_on_host != was_on_host or self._seconds != self._plan.seconds:
            earlier_plan = self._plan
            self._plan = budget.Plan(trained, self._seconds)
            self._plan.carry_on_from(earlier_plan)
        if not self._parameters.are_all:
            self._run.budget.leave_out(part_left_out(), "numerics")
        self._first_vector = budget.first_short_vector(trained)
        if has_changed:  # so read the state in which they begin
            self._are_parameters_new = True
            self.is_thorough = True
            self.is_alert = True
        if more_hooks:
            self._hook_more_parameters()
        elif has_changed:
            self._backward_end.follow(self._parameters.firsts)

    def _time_batches(self) -> None:
        """Set the time for reading from the batches since the last review, and schedule the next."""
        now = time.monotonic()
        if self._batches_at_review:  # the first batch may have compiled the model
            batches = max(self._batches - self._batches_at_review, 1)
            batch_seconds = (now - self._time_of_review) / batches
            self._seconds = budget.allowance(batch_seconds, self._share)
        self._batches_at_review = self._batches
        self._time_of_review = now
        self._review_at = self._batches + min(max(self._batches, 1), _LONGEST_BETWEEN_REVIEWS)

    def _hook_more_parameters(self) -> None:
        """Also hook a parameter that has a gradient, and a few across the model, as the first ones may get none."""
        weights = list(self._parameters.trained.values())
        used = [weight for weight in weights if gradient_of(weight) is not None]
        stride = max(len(weights) // 3, 1)
        self._backward_end.follow([*self._parameters.firsts, *used[:1], *weights[::-stride]])

    def _let_go(self) -> None:
        self._plan = budget.Plan({}, 0)
        self._first_vector = None
        self._backward_end.remove()


def _is_on_host(weight: Any) -> bool:
    return bool(field(weight, "is_cpu") or field(weight, "is_meta"))
