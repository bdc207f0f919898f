"""Leaves the run's sampled seconds in its folder, each at a line that the user can change."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from fkat_core import Finding, Frame, Run
from fkat_core.toolkit import write_atomically
from fkat_doctor._evidence.lines import location_fields
from fkat_doctor._evidence.time_use import Entry, Ledger
from fkat_doctor._evidence.user_code import SETTINGS, UserCode
from fkat_doctor._evidence.workers import Workers
from fkat_doctor._summary import FILE, Row

if TYPE_CHECKING:
    from fkat_doctor._evidence.collector import Evidence

_LINES_KEPT = 100
_SOONEST, _RAREST = 1.0, 120.0


class HotspotFile:
    def __init__(self, run: Run, ledger: Ledger, workers: Workers) -> None:
        self._run = run
        self._ledger = ledger
        self._workers = workers
        self._began = time.monotonic()
        self._due = self._began + _SOONEST

    def write_if_due(self, code: UserCode) -> None:
        """So that a job that is killed has one."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + min(max((now - self._began) / 4, _SOONEST), _RAREST)
            self.write(code)

    def write(self, code: UserCode | None) -> None:
        if self._run.local_rank:  # a summary has the time of the folder's first rank
            return
        seconds: dict[tuple[str, str, bool, Frame | None], float] = defaultdict(float)
        for entry, line, its_seconds in self._resolved(code):
            seconds[entry.part, entry.activity, entry.device not in (None, "idle"), line] += its_seconds
        for key in sorted(seconds, key=seconds.__getitem__)[:-_LINES_KEPT]:
            cheap = seconds.pop(key)
            seconds[*key[:3], None] += cheap
        rows = [
            Row(part, activity, round(total, 4), is_busy, **location_fields(line))
            for (part, activity, is_busy, line), total in seconds.items()
        ]
        with contextlib.suppress(OSError):  # the core says so if the disk is full
            write_atomically(self._run.process_folder / FILE, json.dumps(rows).encode())

    def _resolved(self, code: UserCode | None) -> Iterator[tuple[Entry, Frame | None, float]]:
        in_workers = self._workers.between(0, time.monotonic()).lines
        for entry, seconds in self._ledger.entries().items():
            if entry.for_workers and entry.activity == "input" and (total := sum(in_workers.values())):
                yield from ((entry, line, seconds * cost / total) for line, cost in in_workers.items())
            else:
                setting = code.setting(SETTINGS.get(entry.activity, ())) if code and entry.in_trainer else None
                yield entry, setting or entry.line, seconds


def with_users_line(finding: Finding, evidence: "Evidence") -> Finding:
    """In place of the line that calls `fit`, the one that sets up what the trainer was doing."""
    if finding.location and finding.phase in SETTINGS:
        entries = evidence.time_use.whole_run.entries()
        if finding.location in {line.location for line in {one.line for one in entries if one.in_trainer} if line}:
            return attrs.evolve(finding, **location_fields(evidence.user_code.setting(SETTINGS[finding.phase])))
    return finding
