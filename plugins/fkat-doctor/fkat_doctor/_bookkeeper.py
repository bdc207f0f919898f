"""Keeps the account of time in the run folder, with each second at a line that the user can change."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import attrs

from fkat_core import Finding, Frame, Run
from fkat_doctor import _account
from fkat_doctor._account import Row
from fkat_doctor._evidence.device import DeviceState
from fkat_doctor._evidence.lines import location_fields
from fkat_doctor._evidence.time_use import Entry, Ledger
from fkat_doctor._evidence.user_code import SETTINGS, UserCode
from fkat_doctor._evidence.workers import Workers

if TYPE_CHECKING:
    from fkat_doctor._evidence.collector import Evidence

_ROWS_KEPT = 120
_SOONEST = 1.0
_RAREST = 120.0
_BEFORE_PACKAGE = re.compile(r".*-packages/")


class Bookkeeper:
    def __init__(self, run: Run, ledger: Ledger, workers: Workers) -> None:
        self._kept = run.evidence()
        self._ledger = ledger
        self._workers = workers
        self._explained: dict[object, str] = {}
        self._began = time.monotonic()
        self._due = self._began + _SOONEST

    def note_findings(self, findings: Iterable[Finding]) -> None:
        """The lines whose time a check has explained, so that no rule reports them again."""
        for finding in findings:
            if finding.cost and finding.location:
                self._explained[finding.identity] = finding.location

    def write_if_due(self, evidence: "Evidence") -> bool:
        """So that a job that is killed has an account. Returns whether it has written."""
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + min(max((now - self._began) / 4, _SOONEST), _RAREST)
        self.write(evidence)
        return True

    def write(self, evidence: "Evidence | None") -> None:
        seconds: dict[Entry, float] = defaultdict(float)
        for entry, its_seconds in self._resolved(evidence.user_code if evidence else None):
            device: DeviceState | None = "busy" if entry.device not in (None, "idle") else None
            seconds[entry._replace(in_trainer=False, for_workers=False, device=device)] += its_seconds
        _fold_cheapest(seconds, library=None)
        _fold_cheapest(seconds, line=None, is_plain_work=False)
        rows = [self._row(entry, total) for entry, total in seconds.items()]
        self._kept.put(_account.KEY, {"rows": rows, "recorded": self._ledger.recorded, "steps": self._ledger.steps})
        if evidence:
            self._kept.put("explained", sorted(set(self._explained.values())))
            self._kept.put("threads", evidence.sampler.other_threads.as_data())
            self._kept.put("has_device", evidence.device.is_in_use)

    def _row(self, entry: Entry, seconds: float) -> Row:
        seen = self._ledger.steps_with(entry.line)
        library = location_fields(entry.library)
        if library:
            library["location"] = _BEFORE_PACKAGE.sub("", library["location"])
        return Row(
            entry.part,
            entry.activity,
            round(seconds, 4),
            device_is_busy=entry.device is not None,
            library=library or None,
            is_plain_work=entry.is_plain_work,
            steps=seen.distinct,
            first_step=seen.first,
            **location_fields(entry.line),
        )

    def _resolved(self, code: UserCode | None) -> Iterator[tuple[Entry, float]]:
        """A wait for workers goes to their lines, and a trainer's own work to the line that sets it up."""
        in_workers = self._workers.between(0, time.monotonic()).lines
        workers_total = sum(in_workers.values())
        for entry, seconds in self._ledger.entries().items():
            if entry.for_workers and entry.activity == "input" and workers_total:
                for line, cost in in_workers.items():
                    yield entry._replace(line=line, library=None), seconds * cost / workers_total
            else:
                setting = code.setting(SETTINGS.get(entry.activity, ())) if code and entry.in_trainer else None
                yield entry._replace(line=setting or entry.line), seconds


def _fold_cheapest(seconds: dict[Entry, float], **forgotten: Frame | bool | None) -> None:
    """Let all but the costliest entries forget some detail, so that they join."""
    for entry in sorted(seconds, key=seconds.__getitem__)[:-_ROWS_KEPT]:
        cheap = seconds.pop(entry)
        seconds[entry._replace(**forgotten)] += cheap  # type: ignore[arg-type]


def with_users_line(finding: Finding, evidence: "Evidence") -> Finding:
    """In place of the line that calls `fit`, the one that sets up what the trainer was doing."""
    if finding.location and finding.phase in SETTINGS:
        entries = evidence.time_use.whole_run.entries()
        calls_of_fit = {entry.line for entry in entries if entry.in_trainer}
        if finding.location in {line.location for line in calls_of_fit if line}:
            return attrs.evolve(finding, **location_fields(evidence.user_code.setting(SETTINGS[finding.phase])))
    return finding
