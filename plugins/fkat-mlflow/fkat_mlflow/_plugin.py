"""Turns the record into an MLflow run's metrics, tags, artifacts and status."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import attrs

from fkat_core import (
    Artifact,
    Crash,
    Finding,
    Metrics,
    NoDestination,
    Process,
    Rejected,
    Run,
    RunFolder,
    Stage,
    hookimpl,
    option,
)
from fkat_core.toolkit import crash_tags, finding_tags, withdrawal_tags
from fkat_mlflow import _names, _uri
from fkat_mlflow._destination import Destination, Target, may_have_run
from fkat_mlflow._refusal import Refused, insist, send_all

_POINTS_A_REQUEST = 1000
_TAGS_A_REQUEST = 100
_WAIT_FOR_SERVER = 10.0  # to set the run's last status

TrackingUri = Annotated[str, _uri.from_settings]


class _Tag(NamedTuple):
    """One tag, as the job has set it or as MLflow holds it."""

    name: str
    text: str


class MlflowSink:
    """Adds every rank's metrics, tags, findings and artifacts to the job's MLflow run."""

    is_tracker = True

    @attrs.frozen
    class Options:
        """The settings of the MLflow sink."""

        tracking_uri: TrackingUri | None = option(None, "Where to make a run, for a job that has none of its own")
        experiment: str = option("fkat", "The experiment of that run")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._buffer: list[Metrics] = []
        self._originals: dict[_Tag, _Tag] = {}  # of the tags that had to be altered

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not (self._options.tracking_uri or may_have_run(run)):
            raise NoDestination
        self._destination = Destination(run, self._options.tracking_uri, self._options.experiment)
        self._destination.look_for_jobs_run()

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if stage == "train" or run.bridge.loggers:  # the script's next Trainer may bring another run
            self._destination.look_for_jobs_run()

    @hookimpl
    def publish_metrics(self, metrics: Metrics) -> None:
        self._buffer.append(metrics)

    @hookimpl
    def flush_sink(self) -> None:
        batch = self._buffer
        self._buffer = []
        self._destination.current()  # a run of our own exists even if nothing is logged
        points: dict[Target, list[dict[str, Any]]] = defaultdict(list)
        for metrics in batch:
            target = self._destination.at(metrics.time)
            # The job's own run gets the loss and the rest from the job.
            if target and (target.is_ours or not metrics.is_automatic):
                points[target] += _points(metrics)
        refusals = []
        for target, waiting in points.items():
            send = functools.partial(target.client.log_metrics, target.run_id)
            with self._destination.noticing_deletion(target):
                refusals += send_all(send, waiting, _POINTS_A_REQUEST)
        if refusals:
            raise Rejected(f"some points ({refusals[0]})")

    @hookimpl
    def publish_tags(self, tags: Mapping[str, str]) -> None:
        target = self._destination.current()
        with self._destination.noticing_deletion(target):
            self._send_tags(target, tags)

    @hookimpl
    def publish_finding(self, run: Run, finding: Finding) -> None:
        self.publish_tags(finding_tags(run, finding, "fkat.finding", "."))

    @hookimpl
    def publish_withdrawal(self, run: Run, finding: Finding) -> None:
        self.publish_tags(withdrawal_tags(run, finding, "fkat.finding", "."))

    @hookimpl
    def on_crash(self, run: Run, crash: Crash) -> None:
        if crash.cause != "hang" or run.status == "failed":  # a hang may pass
            self.publish_tags(crash_tags(run, crash, "fkat.crash", "."))

    @hookimpl
    def publish_artifact(self, run: Run, artifact: Artifact) -> None:
        target = self._destination.at(artifact.path.stat().st_mtime)
        if not target:
            return
        if run.rank == 0 and run.thins_trackers:
            run.warn("with over 16 ranks, only ranks 0, 1 and the last send artifacts. The run folder has all.")
        name = _names.artifact_path(artifact.key)
        try:
            with self._destination.noticing_deletion(target):
                target.client.upload(target.run_id, str(artifact.path), name)
        except Refused as refusal:
            if refusal.is_permanent:
                raise Rejected(f"the artifact {artifact.key} ({refusal})") from None
            raise

    @hookimpl
    def read_tags(self) -> Mapping[str, str] | None:
        target = self._destination.current()
        with self._destination.noticing_deletion(target):
            tags = target.client.describe(target.run_id)["tags"]
        found = {}
        for name, text in tags.items():
            if not name.startswith(("mlflow.", "fkat.")):
                stored = _Tag(name, text)
                original = self._originals.get(stored, stored)
                found[original.name] = original.text
        return found

    @hookimpl
    def on_finish(self, run: Run) -> None:
        try:
            insist(functools.partial(self._set_final_status, run), _WAIT_FOR_SERVER)
        finally:
            self._destination.close()

    def _set_final_status(self, run: Run) -> None:
        for target in self._destination.runs_to_end():
            status = _final_status(run, target.is_ours)
            if status:
                with self._destination.noticing_deletion(target):
                    _end(target, status)

    def _send_tags(self, target: Target, tags: Mapping[str, str]) -> None:
        def send(part: Sequence[_Tag]) -> None:
            target.client.set_tags(target.run_id, dict(part))

        fitted = [self._fit_tag(_Tag(name, text)) for name, text in tags.items()]
        refusals = send_all(send, fitted, _TAGS_A_REQUEST)
        # Long texts go last, so that an artifact store that is down keeps no crash report from arriving.
        for name, value in tags.items():
            text = _names.tag_text(value)
            if len(text) > _names.MAX_TAG:
                refusals += _upload_text(target, text, _names.whole_tag_path(name))
        if refusals:
            raise Rejected(f"a tag, or the whole text of a long one ({refusals[0]})")

    def _fit_tag(self, original: _Tag) -> _Tag:
        text = _names.tag_text(original.text)
        if len(text) > _names.MAX_TAG:
            text = _names.shortened(text, _names.whole_tag_path(original.name))
        fitted = _Tag(_names.key(original.name), text)
        if fitted != original:
            others = {old: was for old, was in self._originals.items() if old.name != fitted.name}
            self._originals = others | {fitted: original}
        return fitted


def _points(metrics: Metrics) -> list[dict[str, Any]]:
    timestamp = int(metrics.time * 1000)
    return [
        {"key": _names.key(name), "value": value, "timestamp": timestamp, "step": metrics.step}
        for name, value in metrics.by_rank.items()
    ]


def _upload_text(target: Target, text: str, path: str) -> list[Refused]:
    """Upload the text as an artifact. A permanent refusal or a 403 is returned, so that it holds up no later tags."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        try:
            target.client.upload(target.run_id, file.name, path)
        except Refused as refusal:
            if not refusal.is_permanent and refusal.status != 403:
                raise
            return [refusal]
    return []


def _end(target: Target, status: str) -> None:
    """Set the run's final status. One that is already final stands, unless a rank fails after our own run finished."""
    present = target.client.describe(target.run_id)["status"]
    has_failed_late = target.is_ours and present == "FINISHED" and status == "FAILED"
    if present == "RUNNING" or has_failed_late:
        target.client.set_status(target.run_id, status)


def _final_status(run: Run, is_ours: bool) -> str | None:
    """The status that this process should give the MLflow run, or None to leave it alone."""
    if run.status != "failed" and not (is_ours and run.rank == 0):
        return None
    # The run folder may lag behind this process's own record, and lie elsewhere.
    own = Process(run.process_folder)
    ranks = RunFolder(run.folder).ranks
    if ranks.get(run.rank, own).opened > own.opened:
        return None  # a requeue has taken over
    if run.status == "failed":
        # The job ends its own run, unless it never gets the chance.
        job_cannot_end_it = run.reopened or (run.crash and run.crash.stuck)
        return "FAILED" if is_ours or job_cannot_end_it else None
    has_crashed = any(peer.crash and peer.crash.time > own.started for peer in ranks.values())
    return "FAILED" if has_crashed else "FINISHED"
