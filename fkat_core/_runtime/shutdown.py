"""The order in which a session ends."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import NoReturn

from fkat_core._events import Crash
from fkat_core._runtime import identity
from fkat_core._runtime.session import Session
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._system import processes
from fkat_core._system.helpers import dismiss_keeper
from fkat_core._system.own_cpu import own_cpu
from fkat_core._system.signals import sigterm_put_off
from fkat_core._system.stacks import format_stack, stack_of, user_frame

_HURRIED_REPORTS = 10.0  # after a signal, someone is waiting for the process to go
_MOST_CHILD_RANKS = 64
_PATIENCE_FOR_A_CHILD = 2.0  # seconds to wait for a child rank that has not begun to shut down


class Shutdown:
    """Ends a session: in order, at once because training is stuck, or in a forked child."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._once = threading.Lock()
        self._cpu_of_earlier_runs = own_cpu.seconds

    def finish(self, aborting: bool = False) -> None:
        if not self._once.acquire(blocking=False):
            return
        self._end_training(aborting)
        self._finish_plugins()
        try:
            with contextlib.nullcontext() if aborting else sigterm_put_off(self._session.reporter.give_up):
                self._drain()
        finally:
            self._release(aborting)

    def abort(self, message: str, exit_code: int) -> NoReturn:
        """Record where training is stuck, finish the run, and exit the process. A background thread calls this."""
        session = self._session
        frames = stack_of(session.progress.thread)
        own = user_frame(frames)
        signal = "SIGTERM" if session.requests.is_terminating else None
        session.heartbeat.dumps.dump()
        crash = Crash(
            "terminated" if signal else "hang",
            message=message,
            stack=format_stack(frames),
            location=own.location if own else None,
            signal=signal,
            exit_code=exit_code,
            stuck=True,
            **session.outcome.whereabouts(),
        )
        try:
            session.outcome.record_crash(crash)
            session.plugins.call("on_crash", crash=session.outcome.crash)
            self.finish(aborting=True)
            processes.kill_daemonic_children()
        finally:
            os._exit(exit_code)

    def after_fork(self) -> None:
        """Let go of the run in a forked child, which must not write to it or finish it."""
        self._once.acquire(blocking=False)
        self._session.writer.disown()
        if not self._session.outcome.closing:
            self._session.heartbeat.dumps.release()
        self._session.requests.signals.after_fork()

    def _end_training(self, aborting: bool) -> None:
        session = self._session
        outcome = session.outcome
        left_at = outcome.whereabouts()
        if not aborting:
            if outcome.crash is None and session.progress.thread == threading.get_ident():
                session.driver.detach()
            session.driver.abandon()
        if outcome.crash is None:
            recorded = Process(session.writer.folder).crash
            if recorded and recorded.cause == "hang":
                outcome.recover("hang")  # the watcher has not noticed yet
        outcome.close(left_at)

    def _finish_plugins(self) -> None:
        session = self._session
        for timer in session.timers.of_plugins:
            timer.cancel()
        session.timers.free_shared_thread(at_once=True)  # the heartbeat will stop, and requests have to go on
        session.clock_jumps.look()
        session.wake_sinks()
        session.plugins.call("on_finish")
        session.judging.conclude()

    def _drain(self) -> None:
        """Wait for the reports, close the record, and wait for the sinks."""
        session = self._session
        outcome = session.outcome
        options = session.settings.core

        patience = options.report_deadline
        if any(reason and reason.signal for reason in (outcome.crash, outcome.stop)):
            patience = min(patience, _HURRIED_REPORTS)
        session.reporter.close(patience)
        session.heartbeat.timer.cancel()
        session.reporter.salvage(session.progress.training_step)
        session.heartbeat.dumps.remove_if_empty()

        session.writer.write_state()
        cpu_seconds = max(own_cpu.seconds - self._cpu_of_earlier_runs, 0)
        session.writer.event("end", status=outcome.status, own_cpu_seconds=round(cpu_seconds, 3))

        is_readable = session.writer.catch_up(options.exit_deadline)
        session.publisher.close(forgets=not session.reporter.leftovers())  # `fkat sync` will add their reports
        session.requests.timer.cancel()  # only now, as sinks share their runs' ids between ranks
        session.requests.agreement.leave()
        if is_readable and not outcome.crash:
            self._wait_for_child_ranks(options.report_deadline + options.exit_deadline)

    def _release(self, aborting: bool) -> None:
        session = self._session
        session.heartbeat.timer.cancel()
        session.requests.timer.cancel()
        session.watcher.end()
        if not aborting:
            session.requests.signals.disarm()
            session.heartbeat.dumps.release()
            session.writer.close(session.settings.core.exit_deadline)
            session.shared.close()
            session.record.last_losses.close()
            dismiss_keeper()
            identity.note_end_of_record()

    def _wait_for_child_ranks(self, patience: float) -> None:
        """Wait for the ranks that this process has started to finish their records.

        Lightning's first rank starts the others and does not wait for them, and its caller waits only for the first.
        """
        place = self._session.place
        if place.local_rank != 0:
            return
        begun = time.monotonic()
        for rank in range(place.rank + 1, min(place.world_size, place.rank + _MOST_CHILD_RANKS)):
            folder = self._folder_of_child(rank)
            if folder is None:
                return
            while _is_worth_waiting_for(Process(folder), time.monotonic() - begun, patience):
                time.sleep(0.05)

    def _folder_of_child(self, rank: int) -> Path | None:
        """Return the folder of the newest process that this one has started for the rank, or None if there is none."""
        folders = self._session.writer.run_folder.glob(f"{layout.RANKS}/{rank}/[!.]*")
        children = [folder for folder in folders if Process(folder).info.get("parent") == os.getpid()]
        return max(children, default=None)


def _is_worth_waiting_for(child: Process, waited: float, patience: float) -> bool:
    if not child.is_running:
        return False
    if waited > (patience if child.last_event("closing") else _PATIENCE_FOR_A_CHILD):
        return False
    is_delivering = (child.folder / layout.DELIVERED).exists()
    return is_delivering or not child.last_event("end")
