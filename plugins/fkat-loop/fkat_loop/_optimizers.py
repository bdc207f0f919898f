"""The job's optimizers, and which of them have stepped in this step."""

import contextlib
import weakref
from itertools import islice
from typing import Any

from fkat_torch.models import param_groups
from fkat_torch.objects import attributes

_COUNTS_READ = 16  # few step counts are read, as each may be on a device
_MOST_TURNS = 10  # that a critic takes on one batch
_MAX_NEW = 1000  # limits `Optimizers.new`, which nobody empties while another bridge drives


class Optimizers:
    """Knows the optimizers, and says when all have had their turn in a step.

    Those that share their first parameter, as wrappers do, count as one.
    """

    def __init__(self) -> None:
        self.stepped: set[int] = set()
        self.any_seen = False
        """An optimizer was made or has stepped. If not, the loop updates its weights by hand."""
        self.new: list[weakref.ref[Any]] = []
        """Those that were made, or have turned up, since `take_new`."""
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._expected: set[int] | None = None
        # Unlike `stepped`, these two hold the optimizers' own ids.
        self._stepped_now: set[int] = set()
        self._stepped_before: set[int] = set()
        self._turns = 1

    def live(self) -> list[Any]:
        return list(self._known.values())

    def add(self, optimizer: Any) -> None:
        self._known[id(optimizer)] = optimizer
        self._expected = None
        self.any_seen = True
        self._stepped_before.discard(id(optimizer))  # that was another, which has gone
        self.new = [*self.new[-_MAX_NEW:], weakref.ref(optimizer)]

    def take_new(self) -> list[Any]:
        new = [reference() for reference in self.new]
        self.new = []
        return [optimizer for optimizer in new if optimizer is not None]

    def keep_only(self, optimizers: list[Any]) -> None:
        """Forget the others, which are an earlier trial's. One that steps after all turns up as new."""
        by_id = {id(optimizer): optimizer for optimizer in optimizers}
        self._known = weakref.WeakValueDictionary(by_id)
        self._expected = set(map(key_of, optimizers))

    def steps_in_state(self) -> int:
        """Return the highest step count in the optimizers' states, or 0. It reads the first few counts of each.

        Adam and its kin keep a count for each weight, and SGD keeps none.
        """
        holders: list[Any] = []
        for optimizer in self.live():
            holders += first_states(optimizer)
            holders += islice(param_groups(optimizer), _COUNTS_READ)
        counts = [held["step"] for held in holders if isinstance(held, dict) and "step" in held]
        # Some optimizer's `step` may be something other than a count.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return int(max(counts, default=0))
        return 0

    def has_stepped(self, optimizer: Any) -> bool:
        return key_of(optimizer) in self.stepped

    def take_another_turn(self) -> bool:
        """Count a repeated update, and return whether it still belongs to this step, as those of a GAN's critic do."""
        self._turns += 1
        return self._turns <= _MOST_TURNS

    def note(self, optimizer: Any) -> None:
        key = key_of(optimizer)
        if self._expected is not None and key not in self._expected:
            self._expected.add(key)
            if id(optimizer) not in self._known:  # it may have been unpickled
                self._known[id(optimizer)] = optimizer
                self.new.append(weakref.ref(optimizer))
        self.stepped.add(key)
        self._stepped_now.add(id(optimizer))

    def next_step(self) -> None:
        self.stepped.clear()
        self._turns = 1
        self._stepped_before = self._stepped_now
        self._stepped_now = set()

    def join_last_step(self, optimizer: Any) -> bool:
        """Count an optimizer as part of the last step. False if it has had its turn in that step."""
        if id(optimizer) in self._stepped_before:
            return False
        self._stepped_before.add(id(optimizer))
        return True

    def all_stepped(self) -> bool:
        if self._expected is None:
            self._expected = set(map(key_of, self.live()))
        return self.stepped >= self._expected

    def expect_no_others(self) -> None:
        self._expected = set(self.stepped)


def first_states(optimizer: Any) -> list[Any]:
    """Return the optimizer's state for each of its first few parameters."""
    state = attributes(optimizer).get("state")
    return list(islice(dict.values(state), _COUNTS_READ)) if isinstance(state, dict) else []


def key_of(optimizer: Any) -> int:
    """A number that is the same for an optimizer and its wrappers."""
    for group in param_groups(optimizer):
        for parameter in group["params"]:
            return id(parameter)
    return id(optimizer)
