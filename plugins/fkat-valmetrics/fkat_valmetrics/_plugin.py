"""Keeps each validation's metrics as an artifact, and copies those artifacts to the user's URL."""

import contextlib
import os
from typing import Any

import attrs

from fkat_core import Artifact, Location, Run, Stage, StandAside, hookimpl, option
from fkat_core.toolkit import connect
from fkat_valmetrics import _names
from fkat_valmetrics._destination import Destination
from fkat_valmetrics._encoding import encode


class ValidationMetrics:
    """Writes what was logged, after each validation, as a JSON file of its own and as the `latest` one."""

    @attrs.frozen
    class Options:
        """The settings of valmetrics."""

        url: Location | None = option(
            None, "A path or an fsspec URL that gets the files too, such as s3://bucket/metrics"
        )
        storage_options: dict[str, Any] = option({}, "Arguments of the filesystem, such as endpoint_url")

    def __init__(self, options: Options) -> None:
        self._options = options
        self.has_destination = bool(options.url)
        self._destination: Destination | None = None
        self._taken: set[str] = set()

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._url = self._options.url
        if run.rank == 0:
            with contextlib.suppress(OSError):  # read now, as training must not wait for the run folder's disk
                self._taken.update(os.listdir(run.folder / "artifacts" / _names.PREFIX))

    @hookimpl
    def on_stage_end(self, run: Run, stage: Stage) -> None:
        if stage != "validation":
            return
        results = run.bridge.validation_results()  # on every rank, as the framework may reduce them here
        if run.rank != 0:
            return
        if results is None:
            reason = "this loop does not tell fkat its validation results."
            raise StandAside(reason if self._url else "")
        content = encode(results)
        name = f"validation-metrics-epoch={run.bridge.epoch or 0}-step={run.step}.json"
        free = next(version for version in _names.versions(name) if version not in self._taken)
        self._taken.add(free)
        run.log_artifact(f"{_names.PREFIX}/{free}", content)
        run.log_artifact(f"{_names.PREFIX}/{_names.LATEST}", content)

    @hookimpl
    def publish_artifact(self, artifact: Artifact) -> None:
        """Copy one of our files to the URL. As a sink's hook, it gets a thread, retries, a deadline and `fkat sync`."""
        name = _name(artifact)
        if not (self._url and name):
            return
        destination = self._connect(self._url)
        if name == _names.LATEST:
            destination.replace(name, str(artifact.path))
        else:
            destination.add(name, str(artifact.path))

    @hookimpl
    def on_finish(self, run: Run) -> None:
        try:
            if self._url and run.reopened:
                self._add_missing(run, self._url)
        finally:
            if self._destination:
                self._destination.close()

    def _add_missing(self, run: Run, url: str) -> None:
        """Upload the files that the URL lacks, for `fkat sync`.

        A run of version 0.1 that had no url counts as delivered, and yet `fkat sync` may be given one.
        """
        paths = {}
        for artifact in run.artifacts:
            name = _name(artifact)
            if name and artifact.path.is_file():
                paths[name] = str(artifact.path)
        latest = paths.pop(_names.LATEST, None)
        added = [self._connect(url).add(name, path) for name, path in paths.items()]
        if latest and any(added):
            self._connect(url).replace(_names.LATEST, latest)

    def _connect(self, url: str) -> Destination:
        if not self._destination:
            self._destination = connect(Destination, url, self._options.storage_options)
        return self._destination


def _name(artifact: Artifact) -> str | None:
    prefix, _, name = artifact.key.partition("/")
    return name if prefix == _names.PREFIX else None
