"""Our part of torch.distributed's store: a client of our own, and keys that no earlier workers have used."""

import contextlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from fkat_core._cluster.ranks import Place

SUPERSEDED = "superseded"


class _Client(NamedTuple):
    """Our own connection to the job's store. `clone` is None if that store cannot be cloned."""

    job_store: weakref.ref[Any]
    clone: Any


class Channel:
    """A log of messages for one generation of workers.

    torchrun's store outlasts its workers, and nothing in their environment numbers the generations alike on all
    nodes. So each rank joins the first generation that lacks its rank, and closes those that have it already.
    """

    def __init__(self, place: Place, run_number: int, find_store: Callable[[], Any]) -> None:
        self.prefix = ""
        """What this generation's keys begin with. Empty until this rank has joined one."""
        self._place = place
        self._base = f"fkat/{run_number}/{place.world_size}/"
        self._find_store = find_store
        self._client: _Client | None = None
        self._joining = threading.RLock()

    def exists(self) -> bool:
        return self._find_store() is not None

    def open(self) -> Any:
        """The store, once this rank has joined a generation. None without a process group."""
        job_store = self._find_store()
        if job_store is None:
            return None
        with self._joining:
            store = self._own_client(job_store)
            if not self.prefix:
                self._join(store)
        return store

    def append(self, store: Any, message: dict[str, Any], prefix: str | None = None) -> None:
        prefix = prefix or self.prefix
        index = store.add(f"{prefix}length", 1)
        store.set(f"{prefix}{index}", json.dumps(message))

    def abandon(self, store: Any) -> None:
        """Close a generation that some ranks never joined, so that the workers of a restart do not join it."""
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            store.add(f"{self.prefix}closed", 1)

    def move_on(self) -> None:
        """Leave an earlier generation, which this rank could join only because its predecessor had not."""
        self.prefix = ""

    def next_group(self) -> None:
        """Use fresh keys for the script's next process group."""
        self._base = f"{self._base}next/"
        self.prefix = ""
        self._client = None

    def _join(self, store: Any) -> None:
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

    def _own_client(self, job_store: Any) -> Any:
        """A clone of the job's store client where possible, as the job's own is locked while it waits in `get`."""
        if not self._client or self._client.job_store() is not job_store:
            clone = _clone(job_store)
            self._client = _Client(weakref.ref(job_store), clone)
        return self._client.clone or job_store


def _clone(store: Any) -> Any:
    """A clone of the store, or None unless it is a TCPStore. Only that one's clone is a client that hosts nothing."""
    innermost = store
    while type(innermost).__name__ == "PrefixStore":
        innermost = innermost.underlying_store
    if type(innermost).__name__ == "TCPStore":
        with contextlib.suppress(AttributeError):  # before torch 2.8
            return store.clone()
    return None
