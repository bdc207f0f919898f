"""What is known of each DataLoader: whether it is for training, and how far ahead it is read."""

from enum import Enum, auto
from typing import Any

from fkat_loop._losses.validation import Data
from fkat_torch.objects import ByIdentity

_MAX_LOOKAHEAD = 64


class Purpose(Enum):
    """What a loader has been seen to be used for."""

    UNKNOWN = auto()
    TRAINING = auto()
    VALIDATION = auto()


class Loader:
    """A DataLoader, over all its passes."""

    def __init__(self) -> None:
        self.purpose = Purpose.UNKNOWN
        self.length: int | None = None


class Pass:
    """One iterator over a loader. A training loader may have a pass for validation too."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.fetched = 0
        self.unused = 0
        """Batches fetched since the last one that was trained on."""
        self.uncounted = 0
        """Those of them that were taken for training, and so are missing from a validation's count."""
        self.trains = False
        self.follows_eval = False
        """`eval()` was called just before it, so the model's mode is not merely left over from another pass."""
        self.is_evaluated = False
        """The model was put in `eval` mode for one of its batches."""
        self.data = Data(is_trained_on=loader.purpose is Purpose.TRAINING, batches=0)
        self.is_over = False
        self.is_ahead = False
        """A wrapper holds one batch back, as Accelerate's does, so one more follows the pass's end."""
        self.held: Any = None
        """The batch that is held back. A pass's second batch is kept here too, until we know whether it was."""

    def mark_training(self) -> None:
        self.trains = True
        self.loader.purpose = Purpose.TRAINING


class Loaders:
    """All the job's loaders and their passes, and how many batches training fetches before it uses one."""

    def __init__(self) -> None:
        self.passes: ByIdentity[Pass] = ByIdentity()
        """The passes, by their iterators."""
        self.prefetched = Pass(Loader())
        """Stands for all batches that come from another thread."""
        self.doubtful: Pass | None = None
        """A pass that is not taken for training, only because no backward pass came. A late one corrects that."""
        self._loaders: ByIdentity[Loader] = ByIdentity()
        self._lookahead = 2  # the most batches that training is known to fetch before it uses one

    def new_pass(self, dataloader: Any) -> Pass:
        loader = self._loaders.get(dataloader) or self._loaders.set(dataloader, Loader())
        return Pass(loader)

    def add_iterator(self, iterator: Any) -> Pass:
        """Begin a pass for an iterator whose making was not seen."""
        return self.passes.set(iterator, Pass(Loader()))

    def is_overdue(self, source: Pass) -> bool:
        """Whether training would have run a backward pass by now."""
        return source.unused >= self._lookahead

    def looks_like_validation(self, source: Pass) -> bool:
        if source.is_evaluated and source.unused:
            return True
        purpose = source.loader.purpose
        if purpose is Purpose.UNKNOWN:
            return source.unused >= self._lookahead
        return purpose is Purpose.VALIDATION

    def learn_training(self, source: Pass, is_first: bool) -> None:
        """Mark a pass as training, and learn from its unused batches how far training reads ahead.

        `is_first` means that this is the job's first backward pass or update, whose count replaces the initial guess.
        """
        source.mark_training()
        source.is_ahead = source.unused == source.fetched == 2
        known = 1 if is_first else self._lookahead
        self._lookahead = max(known, min(source.unused, _MAX_LOOKAHEAD))
