"""Decides which MLflow run gets the record: the job's, or one of our own."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import attrs

from fkat_core import NoDestination, Run, StandAside
from fkat_mlflow import _names, _rest, _uri
from fkat_mlflow._library import LibraryClient
from fkat_mlflow._refusal import Refused

_JOINED = "mlflow"  # shared by rank 0: each of the job's runs, and since when it is in use
_ID_TAG = "fkat.run_id"
_WAIT_AT_START = 10.0  # for a script that has imported MLflow to start its run, before we make our own
_WAIT_AT_EXIT = 10.0  # for rank 0 to name or create the run


_Client = _rest.RestClient | LibraryClient


@attrs.frozen
class Target:
    """An MLflow run, the client that reaches it, and whether we made it."""

    client: _Client
    run_id: str
    is_ours: bool


def may_have_run(run: Run) -> bool:
    """Whether the job shows any sign of using MLflow. A script may import it late, and on rank 0 alone."""
    if run.reopened:
        return bool(run.shared(_JOINED))
    return "mlflow" in sys.modules or run.has_heard(_JOINED) or _logger(run) is not None


class Destination:
    """Finds the job's MLflow runs, shares them with the other ranks, and gives the one for each moment."""

    def __init__(self, run: Run, own_uri: str | None, experiment: str) -> None:
        self._run = run
        self._own_uri = own_uri
        self._experiment = experiment
        self._own: Target | None = None
        self._clients: dict[str, _Client] = {}
        self._uris = {own_uri} if own_uri else set()  # with their credentials, which are never shared
        self._has_logger = False
        # This is read now, as the folder may freeze later.
        self._joined = list(run.shared(_JOINED) or []) if run.rank == 0 else []
        self._deleted_runs: set[str] = set()
        self._is_experiment_deleted = False
        self._began = time.monotonic()
        self._closing_since: float | None = None

    @property
    def _may_join(self) -> bool:
        return self._has_logger or may_have_run(self._run)

    def look_for_jobs_run(self) -> None:
        """Join the job's MLflow run, if it has one. Only rank 0 knows a run's id, and shares it with the others.

        This uses no network and reads no file, as the training thread calls it.
        """
        run = self._run
        logger = _logger(run)
        if logger:
            self._has_logger = True
            self._join(logger._tracking_uri, logger._run_id)  # `run_id` could create a run
        elif not run.reopened:
            active = _active_run()
            if active:
                self._join(sys.modules["mlflow"].get_tracking_uri(), active.info.run_id)

    def current(self) -> Target:
        """The run that is in use. Raises StandAside while that is not known yet, and NoDestination if there is none."""
        target = self._in_use_at(math.inf)
        if target.run_id in self._deleted_runs:
            raise NoDestination(
                f"the MLflow run {target.run_id} has been deleted. If you restore it, `fkat sync` delivers the rest."
            )
        return target

    def at(self, when: float) -> Target | None:
        """The run that was in use at that time. None if it has been deleted, and the job has gone on to another."""
        self.current()
        target = self._in_use_at(when)
        if target.run_id in self._deleted_runs:
            self._run.warn(f"the MLflow run {target.run_id} has been deleted, so its part is only in the run folder.")
            return None
        return target

    @contextlib.contextmanager
    def noticing_deletion(self, target: Target) -> Iterator[None]:
        """Wrap requests about a run. If the server says that it is deleted, note that, so that it gets no more."""
        try:
            yield
        except Refused as refusal:
            if not refusal.is_about_deletion:
                raise
            self._deleted_runs.add(target.run_id)
            raise StandAside from None  # the call comes again, and `at` then knows what to do

    def runs_to_end(self) -> list[Target]:
        """The run in use, and ours too if the script opened its own only after we had made that."""
        targets = [self._own] if self._own else []
        with contextlib.suppress(NoDestination):
            targets.append(self.current())
        distinct = dict.fromkeys(targets)
        return [target for target in distinct if target.run_id not in self._deleted_runs]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _join(self, uri: str, run_id: str | None) -> None:
        uri = _uri.absolute(uri)
        self._uris = {uri, *self._uris}
        if self._run.rank != 0 or not run_id:
            return
        if self._joined and self._joined[-1]["run_id"] == run_id:
            return
        entry = {"uri": _uri.public(uri), "run_id": run_id, "since": time.time()}
        self._joined = [*self._joined, entry]
        self._run.share(_JOINED, self._joined)

    def _in_use_at(self, when: float) -> Target:
        run = self._run
        if self._may_join and not run.shared(_JOINED):
            self.look_for_jobs_run()
        joined = run.shared(_JOINED) if self._may_join else None
        if joined:
            entry = _entry_at(joined, when)
            return Target(self._client(entry["uri"]), entry["run_id"], is_ours=False)
        if self._has_logger and run.rank:
            self._wait_for_rank_0()
        if not self._own_uri:
            raise NoDestination
        has_just_begun = time.monotonic() < self._began + _WAIT_AT_START
        is_early = has_just_begun and not run.closing and not run.step
        if self._may_join and is_early:
            raise StandAside
        return self._own or self._open_own_run(self._own_uri)

    def _open_own_run(self, uri: str) -> Target:
        if not self._is_experiment_deleted:
            try:
                self._own = self._own_run(uri)
            except Refused as refusal:
                if not refusal.is_about_deletion:
                    raise
                self._is_experiment_deleted = True
            else:
                return self._own
        raise NoDestination(
            f'the MLflow experiment "{self._experiment}" has been deleted. '
            "Restore it or set FKAT_MLFLOW_EXPERIMENT to another, and `fkat sync` delivers the record."
        )

    def _own_run(self, uri: str) -> Target:
        """Find or create the run that fkat makes for this job. Raises StandAside while it waits for rank 0 to do so.

        Every process finds the run by its tag, so a requeue on other nodes does too.
        """
        run = self._run
        client = self._client(_uri.public(uri))
        find_run = functools.partial(client.find_run, self._experiment, _ID_TAG, _names.key(run.id))
        run_id = find_run(False)
        if run_id and run.rank == 0 and not run.reopened:
            client.set_status(run_id, "RUNNING")  # not on a new run, which another rank may have failed by then
        elif not run_id and self._may_create_run():
            run_id = find_run(True)
        if not run_id:
            if not run.reopened:
                self._wait_for_rank_0()
            raise StandAside
        return Target(client, run_id, is_ours=True)

    def _may_create_run(self) -> bool:
        return self._run.rank == 0 or (self._run.reopened and self._has_waited_enough())

    def _wait_for_rank_0(self) -> NoReturn:
        """Have the core call again later, until it is time to give up."""
        if self._has_waited_enough():
            raise LookupError("rank 0 has not opened the MLflow run")
        raise StandAside

    def _has_waited_enough(self) -> bool:
        if self._closing_since is None and self._run.closing:
            self._closing_since = time.monotonic()
        if self._closing_since is None:
            return False
        return time.monotonic() > self._closing_since + _WAIT_AT_EXIT

    def _client(self, address: str) -> _Client:
        if address not in self._clients:
            uri = self._with_credentials(address)
            client_class = _rest.RestClient if _rest.can_reach(uri) else LibraryClient
            self._clients[address] = client_class(uri)
        return self._clients[address]

    def _with_credentials(self, address: str) -> str:
        """The address that rank 0 has shared, with its credentials put back if this process knows them."""
        known = list(self._uris)
        with contextlib.suppress(KeyError, ValueError):
            known.append(_uri.absolute(os.environ["MLFLOW_TRACKING_URI"]))
        spellings = [uri for uri in known if _uri.public(uri) == address]
        return max([address, *spellings], key=len)


def _entry_at(joined: list[dict[str, Any]], when: float) -> dict[str, Any]:
    """The entry of the run that was in use at that time. Anything before the first run belongs to that run."""
    begun = [entry for entry in joined if entry["since"] <= when]
    return begun[-1] if begun else joined[0]


def _logger(run: Run) -> Any:
    for logger in run.bridge.loggers:
        if any(cls.__name__ == "MLFlowLogger" for cls in type(logger).__mro__):
            return logger
    return None


def _active_run() -> Any:
    """`active_run` sees only the calling thread's. The module may be in the middle of being imported."""
    fluent = sys.modules.get("mlflow.tracking.fluent")
    find = getattr(fluent, "_get_latest_active_run", None) or getattr(fluent, "active_run", None)
    return find() if find else None
