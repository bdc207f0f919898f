"""Our part of torch.distributed's store: a client of our own, and keys that no earlier workers have used."""

import contextlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from fkat_core._cluster.ranks import Place

SUPERSEDED = "superseded"


class Channel:
    """A log of messages for one generation of workers.

    torchrun's store outlasts its workers, and nothing in their environment numbers the generations alike on all
    nodes. So each rank takes a seat in the first generation that has it free, and closes those in which it is taken.
    """

    def __init__(self, place: Place, run_number: int, find_store: Callable[[], Any]) -> None:
        self.prefix = ""
        """Of this generation's keys. Empty until this rank has a seat."""
        self._place = place
        self._base = f"fkat/{run_number}/{place.world_size}/"
        self._find_store = find_store
        self._client: tuple[weakref.ref[Any], Any] | None = None
        self._joining = threading.RLock()

    def exists(self) -> bool:
        return self._find_store() is not None

    def open(self) -> Any:
        """The store, with our seat taken. None without a process group."""
        if (jobs := self._find_store()) is None:
            return None
        with self._joining:
            store = self._own_client(jobs)
            if not self.prefix:
                self._take_seat(store)
        return store

    def append(self, store: Any, message: dict[str, Any], prefix: str | None = None) -> None:
        prefix = prefix or self.prefix
        store.set(f"{prefix}{store.add(f'{prefix}length', 1)}", json.dumps(message))

    def abandon(self, store: Any) -> None:
        """Some seats were never taken, and must not be by the workers of a restart."""
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            store.add(f"{self.prefix}closed", 1)

    def move_on(self) -> None:
        """Our seat was one that an earlier generation had left free."""
        self.prefix = ""

    def next_group(self) -> None:
        self._base, self.prefix, self._client = f"{self._base}next/", "", None

    def _take_seat(self, store: Any) -> None:
        for generation in itertools.count():
            prefix = f"{self._base}{generation}/"
            if store.add(f"{prefix}closed", 0):
                continue
            if store.add(f"{prefix}seat/{self._place.rank}", 1) == 1:
                store.add(f"{prefix}members", 1)
                self.prefix = prefix
                return
            if store.add(f"{prefix}closed", 1) == 1:
                self.append(store, {"kind": SUPERSEDED}, prefix)

    def _own_client(self, jobs: Any) -> Any:
        """The job's is locked while it waits in `get`. Only a TCPStore's clone is a mere client, that hosts nothing."""
        if not self._client or self._client[0]() is not jobs:
            innermost, clone = jobs, None
            while type(innermost).__name__ == "PrefixStore":
                innermost = innermost.underlying_store
            if type(innermost).__name__ == "TCPStore":
                with contextlib.suppress(AttributeError):  # before torch 2.8
                    clone = jobs.clone()
            self._client = weakref.ref(jobs), clone
        return self._client[1] or jobs
