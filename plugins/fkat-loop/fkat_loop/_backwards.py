"""Learns from one step how the backward passes of the next follow each other."""


class Backwards:
    """Predicts whether another forward pass follows a backward pass, as nothing announces one."""

    def __init__(self) -> None:
        self.just_ended = False
        """Nothing has been fetched or updated since the last one."""
        self.are_used_up = False
        """A step has ended with an update from them, and no other has come since."""
        self.has_updated = False
        """An optimizer stepped inside the last one, in a gradient hook."""
        self._count = 0
        self._followed: set[int] = set()
        self._followed_before: set[int] = set()

    def begin(self) -> None:
        if self.just_ended and self._count < 4096:
            self._followed.add(self._count)
        self._count += 1
        self.are_used_up = self.has_updated = False

    def end(self) -> bool:
        self.just_ended = True
        return self._count in self._followed_before

    def next_step(self) -> None:
        self.are_used_up = self._count > 0
        self._count, self.just_ended = 0, False
        if self._followed or self._followed_before:
            self._followed_before, self._followed = self._followed, set()
