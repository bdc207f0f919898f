"""The sink's hooks. All the rest is imported only when there is something to say."""

import functools
import time
from typing import TYPE_CHECKING

from fkat_core import Crash, Finding, Process, Run, StandAside, hookimpl
from fkat_notify import _options
from fkat_notify._options import Destination

if TYPE_CHECKING:
    from fkat_notify._notifier import Notifier

_TIME_TO_CATCH = 10.0


class Notify:
    """Sends one message for each crash and hang of the job, to a webhook that Slack accepts or to a command."""

    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._events = set(options.events)
        self._inherited = Destination.inherited()
        self._destination = Destination.of(options)
        self._has_failed = False
        self._has_ended = False
        self._destination.hand_down()  # here, as the watcher is started before our `on_start`

    @hookimpl(trylast=True)
    def on_start(self, run: Run) -> None:
        self._run = run
        if run.reopened:
            self._reopen(Process(run.process_folder))
        if not (self._destination and self._events) or Process(run.process_folder).is_subprocess:
            self.on_finish()
            raise StandAside

    def _reopen(self, process: Process) -> None:
        if not any("notify" in event["active"] for event in process.events("plugins")):
            self._events.clear()  # nobody asked for messages when it ran
        elif self._inherited:
            self._destination = self._inherited
        elif {"url", "command"} & set(process.info.get("options", {}).get("notify", ())):
            self._events.clear()
            self._run.warn("the run folder names a URL or a command, which fkat never records. Nothing is sent.")
        self._has_failed = bool(process.events("crash"))

    @functools.cached_property
    def _notifier(self) -> "Notifier":
        from fkat_notify._notifier import Notifier

        return Notifier(self._run, self._options, self._destination)

    @hookimpl
    def on_crash(self, run: Run, crash: Crash) -> None:
        self._has_failed = True
        is_hang = crash.cause == "hang" and crash.exit_code is None
        relevant = {"hang", "recovered"} if is_hang else {"crash"}
        if self._events.isdisjoint(relevant):
            return
        # A script may catch an error and train on, as in a search for the largest batch.
        if not (is_hang or run.closing) and time.time() - crash.time < _TIME_TO_CATCH:
            raise StandAside
        self._notifier.failed("hang" if is_hang else "crash", crash)

    @hookimpl
    def on_recover(self) -> None:
        if not self._events.isdisjoint({"crash", "hang", "recovered"}):
            self._notifier.recovered()

    @hookimpl
    def publish_finding(self, finding: Finding) -> None:
        if "finding" in self._events:
            self._notifier.found(finding)

    @hookimpl
    def publish_withdrawal(self, finding: Finding) -> None:
        if "finding" in self._events:
            self._notifier.withdrawn(finding)

    @hookimpl
    def flush_sink(self, run: Run) -> None:
        """Retry any unsent message, and report the job's end. That is done here, as `on_finish` is not tried again."""
        if "_notifier" in vars(self):
            self._notifier.retry()
        is_wanted = self._has_failed or (run.rank == 0 and run.status in self._events)
        if run.closing and run.status != "running" and is_wanted and not self._has_ended:
            self._notifier.ended(is_sync=run.reopened and not self._inherited)
            self._has_ended = True

    @hookimpl
    def on_finish(self) -> None:
        if "_notifier" in vars(self):
            self._notifier.close()
