"""Starting a run in this process, and seeing to it at a fork and at exit."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from fkat_core._bridge import Bridge
from fkat_core._cluster import ranks
from fkat_core._cluster.ranks import Place
from fkat_core._plugins.loading import Imported, import_selected, load_built_in
from fkat_core._plugins.settings import Settings, load_settings
from fkat_core._runtime import identity, lineage
from fkat_core._runtime.exit_cause import ExitCause
from fkat_core._runtime.session import Session
from fkat_core._runtime.shutdown import Shutdown
from fkat_core._runtime.step_loop import StepLoop
from fkat_core._store.writer import Writer
from fkat_core._system import data_workers
from fkat_core._system.collector import collections_put_off
from fkat_core._system.data_workers import answer_for_stacks, in_dataloader_workers
from fkat_core._system.processes import reserve_standard_descriptors
from fkat_core._system.signals import call_at_exit
from fkat_core._system.stacks import let_own_imports_end
from fkat_core._system.threads import hide_own_threads
from fkat_core._system.wrapping import around_teardown

RunType = TypeVar("RunType")

_open: list["Lifetime[Any]"] = []
_inherited: list["Lifetime[Any]"] = []  # from before a fork. If collected, their profilers would stop and export


class Lifetime(Generic[RunType]):
    """Starts and ends the session behind a `Run`. The session is replaced if the run changes its rank."""

    def __init__(self, run: RunType, arguments: Mapping[str, object]) -> None:
        self.run = run
        self.arguments = arguments
        self.clock: Callable[[], float] = time.monotonic
        self.is_implicit = False  # a bridge has started it, and no `with` block will end it

    @functools.cached_property
    def session(self) -> Session:
        raise RuntimeError("the run has not started: write `with fkat_core.Run() as run:`")

    @property
    def is_open(self) -> bool:
        return self in _open

    @collections_put_off()
    def start(self, place: Place, proposed_id: str, bridge: Bridge) -> None:
        if self.is_open:
            raise RuntimeError("this run has already started")
        reserve_standard_descriptors()
        settings = load_settings(self.arguments)
        imported = import_selected(settings)
        run_number = ranks.next_run_number() if place.world_size > 1 else 0
        self._settle_id(settings, proposed_id, run_number)
        writer = self._open_record(settings, imported, place, run_number)

        plugins = imported._replace(loaded=[*load_built_in(settings), *imported.loaded])
        session = Session(settings, plugins, place, writer, {"run": self.run}, run_number, self.clock)
        self.session = session
        self.loop = StepLoop(session.driver, session.progress, session.outcome, session.shared)
        self.shutdown = Shutdown(session)
        self._exit_cause = ExitCause(session.driver, session.progress, session.outcome)
        self._patches = self._patch_the_process()
        self._ownership = lineage.Ownership(writer.run_folder, place)
        _open.append(self)
        _install_process_hooks()

        session.driver.attach(bridge)
        session.start()
        identity.announce(writer.run_folder, place)

    def _settle_id(self, settings: Settings, proposed_id: str, run_number: int) -> None:
        agreed = ranks.agree_on_run_id(proposed_id, run_number) if run_number else None
        common_id = settings.core.run_id or agreed
        self.job_id = common_id or proposed_id
        self._has_own_id = not common_id

    def _open_record(self, settings: Settings, imported: Imported, place: Place, run_number: int) -> Writer:
        own_folder = lineage.folder_if_subprocess(settings.core, place, self.job_id, run_number)
        description = identity.describe_process(place, imported.loaded, is_subprocess=own_folder is not None)
        writer = identity.open_writer(settings, own_folder or settings.core.dir / self.job_id, description)
        for message in settings.warnings:
            writer.warn(message)
        return writer

    def _patch_the_process(self) -> contextlib.ExitStack:
        session = self.session
        patches = hide_own_threads()
        if session.place.world_size > 1:
            patches.enter_context(around_teardown(session.requests.agreement.leaving_group))
        workers_file = str(session.writer.folder / data_workers.FILE)
        patches.enter_context(in_dataloader_workers(answer_for_stacks, workers_file))
        if self.is_implicit:
            self._exit_cause.listen(patches)
        return patches

    def join_peers(self, place: Place, bridge: Bridge) -> None:
        """Start the run again if it has only now learned its rank, or can only now agree on an id with the others.

        That happens to a run that began before `init_process_group`. Once a stage has begun, this does nothing.
        """
        old = self.session
        if place.world_size == 1 or old.progress.has_begun:
            return
        is_other_rank = (place.rank, place.world_size) != (old.place.rank, old.place.world_size)
        can_agree_on_id = self._has_own_id and ranks.store() is not None
        if not (is_other_rank or can_agree_on_id):
            return

        metrics = dict(old.writer.latest)
        tags = old.record.tags
        self.give_way()
        self.start(place, self.job_id, bridge)
        self.session.record.add_metrics(metrics, 0)
        self.session.scheduler.set_tags(self.session.record.add_tags(tags))

    def finish(self) -> None:
        if self.is_open:
            try:
                self.shutdown.finish()
            finally:
                _open.remove(self)
                self._patches.close()
                self._ownership.give_up()

    def give_way(self) -> None:
        """End the run to make room for another. Its record is deleted if no stage began and nothing crashed."""
        self.finish()
        if not self.session.progress.has_begun and not self.session.outcome.crash:
            self.session.writer.discard()

    def at_exit(self) -> None:
        self._wait_for_training_thread()
        if self.is_open:
            self._exit_cause.record()
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C gives up on reports and sinks
            self.finish()
        self._exit_cause.keep_exit_by_sigint()

    def _wait_for_training_thread(self) -> None:
        for thread in threading.enumerate():
            is_training = thread.ident == self.session.progress.thread
            if is_training and not thread.daemon and thread is not threading.current_thread():
                thread.join()

    def after_fork(self) -> None:
        self.shutdown.after_fork()
        self._patches.close()
        _inherited.append(self)
        _open.remove(self)


def innermost() -> Lifetime[Any] | None:
    """The lifetime of the run that is open in this process."""
    return _open[-1] if _open else None


@functools.cache
def _install_process_hooks() -> None:
    call_at_exit(_for_each_open_run(Lifetime.at_exit))
    os.register_at_fork(
        before=_for_each_open_run(lambda lifetime: lifetime.session.requests.signals.hold()),
        after_in_parent=_for_each_open_run(lambda lifetime: lifetime.session.requests.signals.release()),
        after_in_child=_for_each_open_run(Lifetime.after_fork),
    )
    os.register_at_fork(before=_for_each_open_run(lambda _: let_own_imports_end()))


def _for_each_open_run(action: Callable[[Lifetime[Any]], None]) -> Callable[[], None]:
    def act() -> None:
        for lifetime in _open[::-1]:
            action(lifetime)

    return act
