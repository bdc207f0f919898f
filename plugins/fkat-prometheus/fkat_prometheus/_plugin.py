"""Decides what each rank sends, and when."""

import time

from fkat_core import Finding, Process, Run, StandAside, hookimpl
from fkat_prometheus import _address, _options
from fkat_prometheus._attempts import Attempts
from fkat_prometheus._crashes import current_crash, withdrawn_crashes
from fkat_prometheus._findings import Findings
from fkat_prometheus._outbox import Outbox
from fkat_prometheus._progress import LiveProgress, recorded_progress
from fkat_prometheus._series import Group

_REPEAT_AFTER = 300.0


class PrometheusSink:
    """Sends progress, step times, findings and crashes to a Pushgateway, or to a file for node_exporter."""

    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._crashes: list[Group] = []
        self._crash_has_changed = False
        self._has_closed = False
        self._told: dict[str, Group] = {}  # findings, by kind
        self._repeat_at = 0.0

    @hookimpl
    def on_start(self, run: Run) -> None:
        options = self._options
        if not (options.url or options.textfile) or Process(run.process_folder).is_subprocess:
            raise StandAside
        self._outbox = Outbox(run, options)
        self._findings = Findings(run.rank)
        if options.url:
            _address.check(options.url)
        if run.rank == 0 and options.textfile and options.textfile.suffix not in ("", ".prom"):
            run.warn(f"node_exporter reads only files that end in .prom, and will pass over {options.textfile.name}.")
        self._progress: LiveProgress | None = None
        if run.rank == 0 and not run.reopened:
            self._progress = LiveProgress(run, options.interval)

    @hookimpl
    def publish_finding(self, run: Run, finding: Finding) -> None:
        if not run.reopened:
            self._findings.add(finding, time.time())

    @hookimpl
    def publish_withdrawal(self, run: Run, finding: Finding) -> None:
        self._findings.withdraw(finding.kind, Process(run.process_folder))

    @hookimpl
    def on_crash(self) -> None:
        self._crash_has_changed = True

    @hookimpl
    def on_recover(self) -> None:
        self._crash_has_changed = True

    @hookimpl
    def flush_sink(self, run: Run) -> None:
        is_closing = run.closing
        if not run.reopened:
            self._gather_news(run, is_closing)
        elif not self._has_closed:
            self._gather_record(run)
        self._has_closed = is_closing
        self._outbox.send()

    @hookimpl
    def on_finish(self) -> None:
        self._outbox.close()

    def _gather_news(self, run: Run, is_closing: bool) -> None:
        if self._progress:
            self._outbox.put(self._progress.news())
        # A hang is over too if the run has come to a good end.
        has_just_closed = is_closing and not self._has_closed
        if self._crash_has_changed or (self._crashes and has_just_closed):
            self._gather_crashes(run)
        if time.monotonic() >= self._repeat_at:
            self._repeat(run)
        self._gather_findings(with_new_figures=is_closing or run.rank == 0)

    def _gather_crashes(self, run: Run) -> None:
        process = Process(run.process_folder)
        self._crashes = current_crash(run, process)
        self._outbox.put(withdrawn_crashes(process) + self._crashes)
        self._crash_has_changed = False

    def _repeat(self, run: Run) -> None:
        """Have crashes and findings sent again, to update their costs and refill a gateway that has restarted.

        The more ranks there are, the more seldom this is due.
        """
        self._repeat_at = time.monotonic() + max(_REPEAT_AFTER, run.world_size)
        # A withdrawal is not repeated, as another rank may still have a finding of that kind.
        self._told = {kind: told for kind, told in self._told.items() if not told.samples}
        self._outbox.put(self._crashes)

    def _gather_findings(self, with_new_figures: bool) -> None:
        for group in self._findings.groups():
            kind = group.labels["kind"]
            told = self._told.get(kind)
            has_come_or_gone = told is None or bool(told.samples) != bool(group.samples)
            if has_come_or_gone or (with_new_figures and told != group):
                self._told[kind] = group
                self._outbox.put([group])

    def _gather_record(self, run: Run) -> None:
        """Queue all that the run folder says of this process, even if it was sent, as a gateway keeps no history."""
        attempts = Attempts(run)
        if not attempts.is_superseded:
            if run.rank == 0:
                self._outbox.put([recorded_progress(run, attempts)])
            self._outbox.put(withdrawn_crashes(attempts.own))
        self._outbox.put(current_crash(run, attempts.own))
        events = attempts.own.events("finding")
        for event, finding in zip(events, attempts.own.findings, strict=True):
            self._findings.add(finding, event["time"])
        self._outbox.put(self._findings.groups())
