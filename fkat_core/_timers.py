"""Work that repeats on a clock, off the training thread."""

import threading
from collections.abc import Callable


class Timer:
    """Calls a function every `interval` seconds, on a thread of its own. The interval may be changed."""

    def __init__(
        self, name: str, interval: float, function: Callable[[], object], on_wake: Callable[[], object]
    ) -> None:
        self.interval = interval
        self._function = function
        self._on_wake = on_wake
        self._wake = threading.Event()
        self._cancelled = False
        self._thread = threading.Thread(target=self._loop, name=f"fkat-{name}", daemon=True)
        self._thread.start()
        self.native_id = self._thread.native_id

    def trigger(self) -> None:
        """Make the next call now. Returns at once."""
        self._wake.set()

    def cancel(self) -> None:
        """Make no more calls. Waits up to two seconds for one that is under way."""
        self._cancelled = True
        self._wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join(2)

    def _loop(self) -> None:
        while not self._cancelled:
            self._wake.wait(min(self.interval, threading.TIMEOUT_MAX))
            self._wake.clear()
            if not self._cancelled:
                self._on_wake()
                self._function()
