"""Learns from one step how the backward passes of the next follow each other."""

_MOST_REMEMBERED = 4096


class Backwards:
    """Predicts whether another forward pass follows a backward pass, as nothing announces one."""

    def __init__(self) -> None:
        self.just_ended = False
        """Nothing has been fetched or updated since the last backward pass."""
        self.are_used_up = False
        """The last step had backward passes, and no other has begun since it ended."""
        self.has_updated = False
        """An optimizer stepped inside the last pass, in a gradient hook."""
        self._count = 0
        self._followed: set[int] = set()  # the numbers of this step's passes that another followed
        self._followed_before: set[int] = set()

    def begin(self) -> None:
        if self.just_ended and self._count < _MOST_REMEMBERED:
            self._followed.add(self._count)
        self._count += 1
        self.are_used_up = False
        self.has_updated = False

    def end(self) -> bool:
        """Returns whether another forward pass followed at this point of the last step."""
        self.just_ended = True
        return self._count in self._followed_before

    def next_step(self) -> None:
        self.are_used_up = self._count > 0
        self._count = 0
        self.just_ended = False
        if self._followed or self._followed_before:
            self._followed_before = self._followed
            self._followed = set()
