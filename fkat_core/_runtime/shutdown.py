"""The order in which a session ends."""

import contextlib
import os
import threading
import time
from typing import NoReturn

from fkat_core._events import Crash
from fkat_core._runtime import identity
from fkat_core._runtime.session import Session
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._system import processes
from fkat_core._system.helpers import dismiss_keeper
from fkat_core._system.signals import sigterm_put_off
from fkat_core._system.stacks import format_stack, stack_of, user_frame

_HURRIED_REPORTS = 10.0  # after a signal, someone is waiting for the process to go


class Shutdown:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._once = threading.Lock()

    def finish(self, aborting: bool = False) -> None:
        if not self._once.acquire(blocking=False):
            return
        session, outcome = self._session, self._session.outcome
        left_at = outcome.whereabouts()
        if not aborting:
            if outcome.crash is None and session.progress.thread == threading.get_ident():
                session.driver.detach()
            session.driver.abandon()
        if not outcome.crash and (hang := Process(session.writer.folder).crash) and hang.cause == "hang":
            outcome.recover("hang")  # the watcher has not noticed yet
        outcome.close(left_at)
        for timer in session.timers.of_plugins:
            timer.cancel()
        session.timers.free_shared_thread(at_once=True)  # the heartbeat will stop, and requests have to go on
        session.clock_jumps.look()
        session.heartbeat.step_times.log()
        session.curves.write(is_last=True)
        session.provenance.finish()
        session.wake_sinks()
        session.plugins.call("on_finish")
        session.judging.conclude()
        try:
            with contextlib.nullcontext() if aborting else sigterm_put_off(session.reporter.give_up):
                self._drain()
        finally:
            self._release(aborting)

    def abort(self, message: str, exit_code: int) -> NoReturn:
        """From a background thread: the training thread is stuck."""
        session, requests = self._session, self._session.requests
        frames = stack_of(session.progress.thread)
        own, heard = user_frame(frames), requests.stop_heard
        signal = "SIGTERM" if "SIGTERM" in (requests.signals.caught, heard and heard.signal) else None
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
        """In a forked child, which owns nothing of the run."""
        self._once.acquire(blocking=False)
        self._session.writer.disown()
        if not self._session.outcome.closing:
            self._session.heartbeat.dumps.release()
        self._session.requests.signals.after_fork()

    def _drain(self) -> None:
        session, outcome, options = self._session, self._session.outcome, self._session.settings.core
        is_hurried = any(reason and reason.signal for reason in (outcome.crash, outcome.stop))
        session.reporter.close(
            min(options.report_deadline, _HURRIED_REPORTS) if is_hurried else options.report_deadline
        )
        session.heartbeat.timer.cancel()
        session.reporter.salvage(session.progress.training_step)
        session.heartbeat.dumps.remove_if_empty()
        if session.has_spread and not outcome.crash:
            session.log_spread()
        session.writer.state()
        session.writer.event("end", status=outcome.status)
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
            session.last_losses.close()
            dismiss_keeper()
            identity.note_end_of_record()

    def _wait_for_child_ranks(self, patience: float) -> None:
        """Lightning's first rank starts the others and does not wait for them, but its caller waits for it."""
        place, ranks = self._session.place, self._session.writer.run_folder / layout.RANKS
        begun = time.monotonic()
        for rank in () if place.local_rank else range(place.rank + 1, min(place.world_size, place.rank + 64)):
            children = [f for f in ranks.glob(f"{rank}/[!.]*") if Process(f).info.get("parent") == os.getpid()]
            if not children:
                return
            while (child := Process(max(children))).is_running:
                if time.monotonic() - begun > (patience if child.last_event("closing") else 2):
                    break
                if child.last_event("end") and not (child.folder / layout.DELIVERED).exists():
                    break
                time.sleep(0.05)
