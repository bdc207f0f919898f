"""Which thread's events count, and where it is."""

from threading import get_ident

from fkat_loop._extent import Extent
from fkat_loop._probes import probes


class TrainingThread:
    """The thread that trains. The events of other threads are ignored, and so are its own while it is muted."""

    def __init__(self) -> None:
        self.ident = get_ident()
        self.muted = False
        """It is inside a fetch, a backward pass, a save or fkat itself, whose inner events mean nothing."""
        self.extent = Extent()
        self._has_prefetch_thread = False

    def has_left_its_loops(self) -> bool:
        """Return whether this thread has left the training loops. Another thread calls this.

        It is False while the thread is muted, as a fetch, a backward pass or a save may hang outside the loops too.
        """
        return not self.muted and self.extent.is_left_by(self.ident)

    def follow_caller(self) -> None:
        """Take the calling thread as the training thread, which need not be the one that imported torch."""
        self.ident = get_ident()

    def note_prefetch_thread(self) -> None:
        """Start watching waits on queues and futures, as another thread reads a loader and hands its batches over."""
        if not self._has_prefetch_thread:
            self._has_prefetch_thread = True
            probes.cover_handovers()
