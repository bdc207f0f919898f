"""Decides which MLflow run gets the record: the job's, or one of our own."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import attrs

from fkat_core import NoDestination, Run, StandAside
from fkat_mlflow import _names, _rest, _uri
from fkat_mlflow._library import LibraryClient
from fkat_mlflow._refusal import Refused

_JOINED = "mlflow"  # shared by rank 0: each of the job's runs, and since when it is in use
_ID_TAG = "fkat.run_id"
_WAIT_AT_START = 10.0  # for a script that has imported MLflow to start its run, before we make our own
_WAIT_AT_EXIT = 10.0  # for rank 0 to name or create the run


@attrs.frozen
class Target:
    client: _rest.RestClient | LibraryClient
    run_id: str
    is_ours: bool


def may_have_run(run: Run) -> bool:
    """Whether the job shows any sign of using MLflow. A script may import it late, and on rank 0 alone."""
    if run.reopened:
        return bool(run.shared(_JOINED))
    return "mlflow" in sys.modules or run.has_heard(_JOINED) or _logger(run) is not None


class Destination:
    def __init__(self, run: Run, own_uri: str | None, experiment: str) -> None:
        self._run = run
        self._own_uri = own_uri
        self._experiment = experiment
        self._own: Target | None = None
        self._clients: dict[str, _rest.RestClient | LibraryClient] = {}
        self._uris = {own_uri} if own_uri else set()  # with their credentials, which are never shared
        self._has_logger = False
        self._joined = list(run.shared(_JOINED) or []) if run.rank == 0 else []  # read now: the folder may freeze
        self._deleted_runs: set[str] = set()
        self._is_experiment_deleted = False
        self._began = time.monotonic()
        self._closing_since: float | None = None

    @property
    def _may_join(self) -> bool:
        return self._has_logger or may_have_run(self._run)

    def look_for_jobs_run(self) -> None:
        """Uses no network and reads no file, as the training thread calls it. Only rank 0 knows a run's id."""
        run = self._run
        if logger := _logger(run):
            self._has_logger = True
            uri, run_id = logger._tracking_uri, logger._run_id  # `run_id` could create a run
        elif not run.reopened and (active := _active_run()):
            uri, run_id = sys.modules["mlflow"].get_tracking_uri(), active.info.run_id
        else:
            return
        self._uris = {uri := _uri.absolute(uri), *self._uris}
        if run.rank == 0 and run_id and not (self._joined and self._joined[-1]["run_id"] == run_id):
            self._joined = [*self._joined, {"uri": _uri.public(uri), "run_id": run_id, "since": time.time()}]
            run.share(_JOINED, self._joined)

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
        """Around requests about a run. One that turns out to be deleted gets no more of them."""
        try:
            yield
        except Refused as refusal:
            if not refusal.is_about_deletion:
                raise
            self._deleted_runs.add(target.run_id)
            raise StandAside from None  # the call comes again, and `at` then knows what to do

    def runs_to_end(self) -> list[Target]:
        """The one in use, and ours if the script opened its own only after we had made that."""
        targets = [self._own] if self._own else []
        with contextlib.suppress(NoDestination):
            targets.append(self.current())
        return [target for target in dict.fromkeys(targets) if target.run_id not in self._deleted_runs]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _in_use_at(self, when: float) -> Target:
        run = self._run
        if self._may_join and not run.shared(_JOINED):
            self.look_for_jobs_run()
        if self._may_join and (joined := run.shared(_JOINED)):
            entry = next((entry for entry in reversed(joined) if entry["since"] <= when), joined[0])
            return Target(self._client(entry["uri"]), entry["run_id"], is_ours=False)
        if self._has_logger and run.rank:
            self._wait_for_rank_0()
        if not self._own_uri:
            raise NoDestination
        is_early = time.monotonic() < self._began + _WAIT_AT_START and not run.closing and not run.step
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
        """Every process finds it by its tag, so a requeue on other nodes does too."""
        run, client = self._run, self._client(_uri.public(uri))
        identity = self._experiment, _ID_TAG, _names.key(run.id)
        run_id = client.find_run(*identity, False)
        if run_id and run.rank == 0 and not run.reopened:
            client.set_status(run_id, "RUNNING")  # not on a new run, which another rank may have failed by then
        elif not run_id and (run.rank == 0 or (run.reopened and self._has_waited_enough())):
            run_id = client.find_run(*identity, True)
        if not run_id:
            if not run.reopened:
                self._wait_for_rank_0()
            raise StandAside
        return Target(client, run_id, is_ours=True)

    def _wait_for_rank_0(self) -> None:
        raise LookupError("rank 0 has not opened the MLflow run") if self._has_waited_enough() else StandAside

    def _has_waited_enough(self) -> bool:
        if self._run.closing:
            self._closing_since = self._closing_since or time.monotonic()
        return self._closing_since is not None and time.monotonic() > self._closing_since + _WAIT_AT_EXIT

    def _client(self, address: str) -> _rest.RestClient | LibraryClient:
        if address not in self._clients:
            known = list(self._uris)
            with contextlib.suppress(KeyError, ValueError):
                known.append(_uri.absolute(os.environ["MLFLOW_TRACKING_URI"]))
            uri = max([address, *(uri for uri in known if _uri.public(uri) == address)], key=len)
            self._clients[address] = _rest.RestClient(uri) if _rest.can_reach(uri) else LibraryClient(uri)
        return self._clients[address]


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
