"""What one iteration has taught us about the next."""

import weakref
from typing import Any


class Optimizers:
    """Says when all have had their turn. Those that share their first parameter, as wrappers do, are one."""

    def __init__(self) -> None:
        self.stepped: set[int] = set()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._expected: set[int] | None = None

    def live(self) -> list[Any]:
        return list(self._known.values())

    def add(self, optimizer: Any) -> None:
        self._known[id(optimizer)] = optimizer
        self._expected = None

    def has_stepped(self, optimizer: Any) -> bool:
        return _key(optimizer) in self.stepped

    def note(self, optimizer: Any) -> None:
        key = _key(optimizer)
        if self._expected is not None and key not in self._expected:
            self._known[id(optimizer)] = optimizer  # it may have been unpickled
            self._expected.add(key)
        self.stepped.add(key)

    def all_stepped(self) -> bool:
        if self._expected is None:
            self._expected = set(map(_key, self.live()))
        return self.stepped >= self._expected

    def expect_no_others(self) -> None:
        self._expected = set(self.stepped)


def _key(optimizer: Any) -> int:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            return id(parameter)
    return 0


class Backwards:
    """Predicts whether another forward pass follows a backward pass, as nothing announces one."""

    def __init__(self) -> None:
        self.just_ended = False
        """Nothing has been fetched or updated since the last one."""
        self._count = 0
        self._followed: set[int] = set()
        self._followed_before: set[int] = set()

    def begin(self) -> None:
        if self.just_ended and self._count < 4096:
            self._followed.add(self._count)
        self._count += 1

    def end(self) -> bool:
        self.just_ended = True
        return self._count in self._followed_before

    def next_step(self) -> None:
        self._count, self.just_ended = 0, False
        if self._followed or self._followed_before:
            self._followed_before, self._followed = self._followed, set()


class Loader:
    """A DataLoader, over all its passes."""

    def __init__(self) -> None:
        self.trains: bool | None = None
        self.length: int | None = None


class Pass:
    """One iterator over a loader."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.fetched = 0
        self.unused = 0
        """Batches fetched since the last one that was trained on."""
        self.trains = False
        self.is_over = False
        self.held: Any = None
        self.is_ahead = False
        """A wrapper holds one batch back, so one more follows the pass's end."""
