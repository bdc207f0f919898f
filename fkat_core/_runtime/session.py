"""One process's part in a run: what it consists of, and who is given what."""

import time
from collections.abc import Callable, Mapping

from fkat_core._cluster.ranks import LARGE_JOB, Place, is_sampled
from fkat_core._delivery.publisher import Publisher
from fkat_core._delivery.reporter import Reporter
from fkat_core._engine.budget import Budget
from fkat_core._engine.driver import Driver
from fkat_core._engine.outcome import Outcome
from fkat_core._engine.progress import Progress
from fkat_core._engine.requests import Requests
from fkat_core._engine.scheduler import Scheduler
from fkat_core._engine.trials import RunTrials
from fkat_core._plugins.catalogue import catalogue_of, misspellings
from fkat_core._plugins.guard import disable
from fkat_core._plugins.loading import Imported
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.settings import Settings
from fkat_core._runtime.clock_jumps import ClockJumps
from fkat_core._runtime.heartbeat import Heartbeat
from fkat_core._runtime.judging import Judging
from fkat_core._runtime.watcher import Watcher
from fkat_core._store.process import Process
from fkat_core._store.record import Record
from fkat_core._store.writer import Writer
from fkat_core._system.shared_state import SharedState
from fkat_core._system.timers import Timers

_TAG_INTERVAL = 5.0
_WAKE_INTERVAL = 1.0  # for sinks that have no destination yet


class Session:
    """Builds the parts of a run and connects them.

    That starts nothing, so a dead process's session can be built again to deliver for it.
    """

    def __init__(
        self,
        settings: Settings,
        imported: Imported,
        place: Place,
        writer: Writer,
        hook_arguments: Mapping[str, object],
        run_number: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.place = place
        self.writer = writer
        self.reopened = False
        self.is_large = place.world_size > LARGE_JOB
        self.thins_trackers = self.is_large and settings.core.tracker_ranks == "auto"
        writer.debugging = settings.core.debug
        for name, error in imported.broken.items():
            disable(writer, name, error, "while being imported")

        # What all the other parts use.
        shared = SharedState()
        progress = Progress(clock)
        record = Record(writer, place.rank, settings.core.ignore)
        plugins = Plugins(imported.loaded, writer, hook_arguments)
        self.shared = shared
        self.progress = progress
        self.record = record
        self.plugins = plugins
        self.timers = Timers(writer.blame)

        # What becomes of the record.
        self.reporter = Reporter(record, plugins, clock)
        self.publisher = Publisher(writer, place.rank, plugins, settings.core.exit_deadline, self._not_for_trackers())

        # The step path.
        awaits_all_reports = "report_deadline" in settings.core_given
        self.budget = Budget(place, progress, writer)
        self.scheduler = Scheduler(plugins, place, progress, writer, self.reporter, self.budget, awaits_all_reports)
        self.requests = Requests(place, run_number, progress, record, shared, plugins, self.scheduler)
        self.trials = RunTrials(progress, writer)
        self.outcome = Outcome(progress, record, plugins, self.requests, self.trials)
        self.driver = Driver(progress, writer, shared, plugins, self.scheduler, self.requests, self.outcome)

        # What goes on beside it.
        self.judging = Judging(record, plugins, self.trials, place.world_size)
        self.clock_jumps = ClockJumps(writer)
        self.heartbeat = Heartbeat(progress, record, shared, self.requests.signals)
        self.heartbeat.chores.append(self.clock_jumps.look)
        self.heartbeat.chores.append(self.reporter.take_up_postponed)
        self.watcher = Watcher(progress, record, shared, self.heartbeat)

    def start(self) -> None:
        self.heartbeat.start(self.timers)
        self.requests.start(self.timers)
        self.reporter.start()
        self.plugins.start()
        self._record_plugins()
        if self.record.findings.rules:
            self._record_ignoring()

        if self.scheduler.waits_for_tags:
            self.publisher.watch_tags(_TAG_INTERVAL)
        self.publisher.start(on_tags=self.requests.tracker_has if self.place.rank == 0 else None)
        if self.plugins.dormant():
            timer = self.timers.start("sinks", _WAKE_INTERVAL, self.wake_sinks, own_thread=False)
            self.timers.of_plugins.append(timer)

    def restore(self, process: Process) -> None:
        """Load what another process recorded, in order to act for it. It is called in place of `start`."""
        self.reopened = True
        self.outcome.restore(process)
        self.record.restore(process)
        self.trials.restore(process)
        self.judging.restore(process)
        last_step = process.last_step or 0
        self.progress.training.resume_at(last_step, batches=last_step)

    def wake_sinks(self) -> None:
        """Start the sinks that had no destination at first, and have one now."""
        for sink in self.plugins.dormant():
            if sink.wake():
                self._record_plugins()
                self.publisher.add(sink)

    def _not_for_trackers(self) -> set[str]:
        """The hooks that this rank does not call on experiment trackers, which a large job would swamp."""
        hooks = set()
        if self.thins_trackers and self.place.rank > 0:
            hooks.add("publish_metrics")
        if self.thins_trackers and not is_sampled(self.place):
            hooks.add("publish_artifact")
        return hooks

    def _record_plugins(self) -> None:
        self.writer.event("plugins", **self.plugins.by_kind(), **self.heartbeat.how_to_dump_stacks())

    def _record_ignoring(self) -> None:
        rules = self.record.findings.rules
        self.writer.event("ignoring", rules=rules)
        for warning in misspellings(rules, catalogue_of(self.plugins)):
            self.writer.warn(warning)
