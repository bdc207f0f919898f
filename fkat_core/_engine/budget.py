"""What work that nobody asked for may cost: in time, memory, disk and address space."""

import time
import tracemalloc
from collections.abc import Callable

from fkat_core._cluster.ranks import Place, local_world_size
from fkat_core._engine.progress import Progress
from fkat_core._plugins.guard import calling
from fkat_core._store.writer import Writer
from fkat_core._system import processes, room
from fkat_core._system.accelerator import device_of
from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._text.units import format_bytes
from fkat_core._window import Window

_LONGEST_SAVING = 3600.0  # beyond its advance, an account saves at most its share of this many seconds

_LEAST_MEMORY = 20_000_000
_SHARE_OF_MEMORY = 0.015
_LONGEST_WINDOW_BATCHES = 8
_LONGEST_WINDOW_SECONDS = 30.0

_HOST_HEADROOM = 400_000_000  # for each rank of the node, as the process that makes the reports counts too
_MOST_RANKS_COUNTED = 8
_DEVICE_HEADROOM = 300_000_000
_DISK_HEADROOM = 250_000_000  # likewise for each rank. It is some twenty times what all default windows write
_ADDRESS_HEADROOM = 2_000_000_000  # profilers' libraries and threads reserve far more than they use


class Account:
    """Limits the time that a plugin spends on repeated work.

    It starts with `advance` seconds, and earns a `share` of each second that passes.
    """

    def __init__(self, share: float = 0.01, advance: float = 0.5) -> None:
        self._share = share
        self._most = advance + _LONGEST_SAVING * share
        self._seconds = advance
        self._updated = time.monotonic()

    @property
    def has_time(self) -> bool:
        """Whether work may begin. That work may overdraw the account, and the next then has to wait."""
        self.spend(0.0)
        return self._seconds > 0

    def spend(self, seconds: float) -> None:
        """Take the seconds that some work took out of the account."""
        now = time.monotonic()
        saved = self._seconds + (now - self._updated) * self._share
        self._seconds = min(saved, self._most) - seconds
        self._updated = now


class Budget:
    """Limits the work that plugins do without being asked. A plugin that reaches a limit inspects less, and says so.

    One inspection covers at most `tensors` parameters, follows references to at most `objects` values,
    and reads at most `bytes` of a batch, or of weights that may not be in memory.
    """

    tensors = 1024
    objects = 20_000
    bytes = 8_000_000

    def __init__(self, place: Place, progress: Progress, writer: Writer) -> None:
        self._place = place
        self._progress = progress
        self._writer = writer
        self._accounts: dict[str, Account] = {}
        self._left_out: set[str] = set()

    @property
    def memory(self) -> int:
        """The bytes by which a window may grow the process."""
        return max(_LEAST_MEMORY, int(_SHARE_OF_MEMORY * processes.resident_bytes()))

    def account(self, name: str, share: float = 0.01, advance: float = 0.5) -> Account:
        """Return the account of this name, usually a plugin's. The first call sets its `share` and `advance`."""
        if name not in self._accounts:
            self._accounts[name] = Account(share, advance)
        return self._accounts[name]

    def leave_out(self, what: str, plugin: str | None = None) -> None:
        """Have the summary say, once, what the calling plugin has not looked at and why."""
        caller = calling.get()
        plugin = plugin or (caller.name if caller else "core")
        if f"{plugin} {what}" not in self._left_out:
            self._left_out.add(f"{plugin} {what}")
            self._writer.event("left_out", plugin=plugin, message=what)

    def is_spent(self, window: Window, seconds: float, growth: int) -> bool:
        """Whether a default window must close, after so many seconds and so much growth of the process."""
        is_too_long = window.batches >= _LONGEST_WINDOW_BATCHES or seconds > _LONGEST_WINDOW_SECONDS
        return is_too_long or growth > (window.allowance or 0)

    def obstacle(self) -> str | None:
        """Return the reason to skip a window that no person has asked for, or None if it may open."""
        if tracemalloc.is_tracing():
            return "tracemalloc is on, and would count a profiler's memory as the job's"
        return self.shortage()

    def shortage(self) -> str | None:
        """Say what is too scarce for a window, as in "disk space is short (8 MB free)". None if nothing is."""
        ranks = min(local_world_size() or self._place.world_size, _MOST_RANKS_COUNTED)
        needs: list[tuple[str, Callable[[], float], int]] = [
            ("host memory", room.host_memory, _HOST_HEADROOM * ranks),
            ("disk space", lambda: room.disk(self._writer.folder), _DISK_HEADROOM * ranks),
            ("address space", room.address_space, _ADDRESS_HEADROOM),
        ]
        device = device_of(getattr(self._progress.bridge, "model", None))
        if device is not None and device.type == "cuda":  # asking about any other would create a context there
            needs.append(("GPU memory", lambda: room.device_memory(device), _DEVICE_HEADROOM))
        for name, measure, headroom in needs:
            try:
                free = measure()
            except RuntimeError as error:  # a fault of the device, which the job will meet in a call of its own
                reraise_if_from_handler(error)
                return f"the free {name} is unknown"
            if free < headroom:
                return f"{name} is short ({format_bytes(max(free, 0))} free)"
        return None
