"""Has plugins judge this process's record while it runs, and keeps their findings in step with what they say."""

import threading
import time

import attrs

from fkat_core._engine.trials import RunTrials
from fkat_core._events import Finding
from fkat_core._plugins.guard import Plugin
from fkat_core._plugins.manager import Plugins
from fkat_core._store.events import from_event, latest_of
from fkat_core._store.evidence import Evidence
from fkat_core._store.process import Process
from fkat_core._store.process_record import ProcessRecord
from fkat_core._store.reader import RunFolder
from fkat_core._store.record import Record
from fkat_core._summary.diagnosis import verdict_of
from fkat_core._system.collector import collections_put_off

_PATIENCE = 10.0  # seconds to wait for a `judge` that is stuck on a timer, which must not hold up the end
_PROMPT_CHANGES = 10  # this many versions of a finding are recorded with no pause
_PAUSE = 0.1  # between later changes to a finding, as a share of its age


@attrs.define
class _Changes:
    """Limits how often a changing finding is recorded again, as the journal keeps every version."""

    first_at: float
    last_at: float = 0.0
    count: int = 0

    def allow_another(self, now: float) -> bool:
        return self.count < _PROMPT_CHANGES or now - self.last_at >= _PAUSE * (now - self.first_at)


class Judging:
    """Calls each plugin's `judge`, records what is new in its answer, and withdraws what is gone."""

    def __init__(self, record: Record, plugins: Plugins, trials: RunTrials, world_size: int) -> None:
        self._record = record
        self._writer = record.writer
        self._plugins = plugins
        self._trials = trials
        self._world_size = world_size
        self._lock = threading.RLock()
        self._evidence: dict[str, Evidence] = {}
        self._standing: dict[str, dict[tuple[object, ...], Finding]] = {}  # by plugin, and then by identity
        self._changes: dict[object, _Changes] = {}
        self._is_concluded = False

    def restore(self, process: Process) -> None:
        for event in process.events("finding", "ignored"):
            plugin = event.get("judge")
            if isinstance(plugin, str):
                finding = from_event(Finding, event)
                self._standing.setdefault(plugin, {})[finding.identity] = finding

    def evidence_of(self, plugin: str) -> Evidence:
        return self._evidence.setdefault(plugin, Evidence(self._writer, plugin))

    def judge(self, plugin: Plugin) -> list[Finding]:
        with self._lock:
            return self._judge(plugin, is_over=self._is_concluded)  # a profiler's report may come after the end

    def conclude(self) -> None:
        """Call each plugin's `judge` once more, now that the record is complete."""
        self._is_concluded = True
        if not self._lock.acquire(timeout=_PATIENCE):
            return
        try:
            for plugin in self._plugins.active():
                if plugin.implements("judge"):
                    self._judge(plugin, is_over=True)
        finally:
            self._lock.release()

    def _judge(self, plugin: Plugin, is_over: bool) -> list[Finding]:
        kept = self._evidence.get(plugin.name)  # this copy is complete even if the disk is full
        evidence = kept.read() if kept else None
        record = ProcessRecord(Process(self._writer.folder), plugin.name, is_over, self._peers, evidence)
        with collections_put_off():
            findings = verdict_of(plugin, record)
        if findings is None:
            return []
        findings = [self._trials.place(finding) for finding in findings]
        self._update(plugin.name, latest_of(findings), is_over)
        return findings

    def _update(self, plugin: str, found: dict[tuple[object, ...], Finding], is_over: bool) -> None:
        standing = self._standing.setdefault(plugin, {})
        for identity in [identity for identity in standing if identity not in found]:
            self._record.findings.withdraw(standing.pop(identity))
        now = time.monotonic()
        for identity, finding in found.items():
            changes = self._changes.setdefault(identity, _Changes(first_at=now))
            if standing.get(identity) != finding and (is_over or changes.allow_another(now)):
                changes.count += 1
                changes.last_at = now
                standing[identity] = finding
                self._record.findings.add(finding, self._world_size, judge=plugin)

    def _peers(self) -> list[Process]:
        if not self._writer.catch_up():  # the run folder is on a mount that does not answer
            return []
        for attempt in RunFolder(self._writer.run_folder).attempts:
            if any(process.folder == self._writer.target for process in attempt):
                return attempt
        return []
