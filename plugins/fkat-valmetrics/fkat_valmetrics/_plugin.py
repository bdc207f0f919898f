"""Keeps each validation's metrics as an artifact, and copies those artifacts to the user's URL."""

from pathlib import Path
from typing import Any

import attrs

from fkat_core import Artifact, Run, Stage, StandAside, hookimpl, option
from fkat_valmetrics import _names
from fkat_valmetrics._destination import Destination
from fkat_valmetrics._encoding import encode


class ValidationMetrics:
    """Writes what was logged, after each validation, as a JSON file of its own and as the `latest` one."""

    @attrs.frozen
    class Options:
        url: str | None = option(None, "A path or an fsspec URL that gets the files too, such as s3://bucket/metrics")
        storage_options: dict[str, Any] = option({}, "Arguments of the filesystem, such as endpoint_url")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._destination: Destination | None = None

    @hookimpl
    def on_start(self) -> None:
        if url := self._options.url:
            # Resolved now, as the script may change its working directory.
            url = url if "://" in url else str(Path(url).expanduser().absolute())
            self._destination = Destination(url, self._options.storage_options)

    @hookimpl
    def on_stage_end(self, run: Run, stage: Stage) -> None:
        if stage != "validation":
            return
        results = run.bridge.validation_results()  # on every rank, as the framework may reduce them here
        if run.rank != 0:
            return
        if results is None:
            raise StandAside("this loop does not tell fkat its validation results." if self._destination else "")
        content = encode(results)
        name = f"validation-metrics-epoch={run.bridge.epoch or 0}-step={run.step}.json"
        folder = run.folder / "artifacts" / _names.PREFIX
        free = next(version for version in _names.versions(name) if not (folder / version).exists())
        run.log_artifact(f"{_names.PREFIX}/{free}", content)
        run.log_artifact(f"{_names.PREFIX}/{_names.LATEST}", content)

    @hookimpl
    def publish_artifact(self, artifact: Artifact) -> None:
        """As a sink, so that the core supplies the thread, the retries, the deadline at exit and `fkat sync`."""
        prefix, _, name = artifact.key.partition("/")
        if self._destination and prefix == _names.PREFIX:
            put = self._destination.replace if name == _names.LATEST else self._destination.add
            put(name, artifact.path.read_bytes())
