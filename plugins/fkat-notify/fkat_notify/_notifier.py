"""Turns what happened to this rank into what is worth saying about the job."""

import functools
import time
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from fkat_core import Crash, Finding, Run
from fkat_notify import _command, _messages, _verdict, _webhook
from fkat_notify._dispatcher import Channel, Decision, Dispatcher
from fkat_notify._ledger import HEALTH, Occurrence
from fkat_notify._options import Destination, Event, Options
from fkat_notify._verdict import Verdict
from fkat_notify._view import View


class Notifier:
    """Decides what to say of each thing that happens, and waits until it is this node's turn to say it."""

    def __init__(self, run: Run, options: Options, destination: Destination) -> None:
        channels: list[Channel] = []
        if destination.url:
            channels.append(functools.partial(_webhook.post, destination.url, options.timeout))
        if destination.command:
            channels.append(functools.partial(_command.run, destination.command, options.timeout))
        self._run = run
        self._settle = options.settle
        self._events = options.events
        self._view = View(run)
        self._dispatcher = Dispatcher(run, self._view, channels, [*options.events, "withdrawn"])

    def retry(self) -> None:
        self._dispatcher.retry()

    def close(self) -> None:
        self._dispatcher.close()

    def failed(self, event: Literal["crash", "hang"], crash: Crash) -> None:
        standing = self._view.own().crash
        is_withdrawn = standing is None or standing.time > crash.time
        # Of a hang that is over, only a lone rank still knows whose fault it was.
        if not is_withdrawn or (event == "hang" and self._run.world_size == 1):
            occurrence = Occurrence(event, HEALTH, crash.time)
            self._dispatcher.dispatch(occurrence, lambda: self._blame(occurrence, crash, is_withdrawn))

    def _blame(self, occurrence: Occurrence, crash: Crash, is_withdrawn: bool) -> Decision | None:
        """Keep judging as the ranks report, until it is our turn. None if there is nothing for us to say."""
        run = self._run
        view = self._view
        begun = time.monotonic()
        verdict = Verdict(attrs.asdict(crash)) if is_withdrawn else None
        while True:
            waited = time.monotonic() - begun
            if not is_withdrawn:
                verdict = _verdict.find(run, view) or verdict
            turn = _verdict.turn(verdict, view, run.world_size)
            delay = turn.delay * self._settle
            if waited >= delay:
                break
            if verdict is None and view.own().crash is None:
                if run.world_size > 1:
                    return None
                break
            next_look = min(begun + delay, time.monotonic() + self._settle)
            if not self._wait(occurrence, next_look):
                return None
        verdict = verdict or Verdict(attrs.asdict(crash), is_victims=run.world_size > 1)
        if self._is_a_crash_of_the_job(verdict) and "crash" in self._events:
            occurrence = attrs.evolve(occurrence, event="crash")
        return Decision(occurrence, _messages.failure(run, occurrence.event, verdict), turn.is_ours)

    def _is_a_crash_of_the_job(self, verdict: Verdict) -> bool:
        """Whether to report a crash, and not a hang.

        Our own hang counts as a crash if we wait for a dead rank, or if the job has failed and the fault is on another
        node.
        """
        if not verdict.crash["stuck"]:
            return True
        is_over = self._run.closing and self._run.status == "failed"
        return is_over and (verdict.is_victims or verdict.rank not in self._view.ranks)

    def _wait(self, occurrence: Occurrence, until: float) -> bool:
        """Wait `until` that time and return True, or return False as soon as another node has sent the message."""
        while self._dispatcher.is_news(occurrence):
            left = until - time.monotonic()
            if left <= 0:
                return True
            time.sleep(min(left, 0.25))
        return False

    def recovered(self) -> None:
        event = self._view.own().last_event("recovered")
        if event:
            occurrence = Occurrence("recovered", HEALTH, event["time"])
            self._dispatcher.dispatch(occurrence, lambda: self._all_clear(occurrence))

    def _all_clear(self, occurrence: Occurrence) -> Decision | None:
        """The message that the job has recovered. None while other ranks stay stuck: the last to move on sends it."""
        deadline = time.monotonic() + _verdict.PATIENCE * self._settle
        while self._is_stuck_since_before(occurrence):
            if time.monotonic() > deadline:
                return None
            time.sleep(self._settle / 3)
        told = self._dispatcher.latest(HEALTH)
        if not told:
            return None
        message = _messages.recovery(self._run, told.event, told.rank)
        return Decision(occurrence, message, told.is_ours)

    def _is_stuck_since_before(self, occurrence: Occurrence) -> bool:
        crash = self._view.summary()["crash"]
        return bool(crash and crash["stuck"] and crash["time"] < occurrence.time)

    def found(self, finding: Finding) -> None:
        """Report a finding once, whichever ranks have it and however its figures change, unless it is withdrawn."""
        subject = _subject(attrs.asdict(finding))
        if subject not in map(_subject, self._view.own().events("finding")):
            return
        occurrence = Occurrence("finding", subject, time.time())

        def decide() -> Decision | None:
            view = self._view
            delay = 0 if 0 in view.ranks else _verdict.own_turn(view, self._run.world_size)
            is_news = self._wait(occurrence, time.monotonic() + delay * self._settle)
            return Decision(occurrence, _messages.finding(self._run, finding)) if is_news else None

        self._dispatcher.dispatch(occurrence, decide)

    def withdrawn(self, finding: Finding) -> None:
        """Report that a finding is withdrawn, if it was reported and no rank has it any more."""
        occurrence = Occurrence("withdrawn", _subject(attrs.asdict(finding)), time.time())

        def decide() -> Decision | None:
            if occurrence.subject in map(_subject, self._view.summary()["findings"]):
                return None
            return Decision(occurrence, _messages.withdrawal(self._run, finding))

        self._dispatcher.dispatch(occurrence, decide)

    def ended(self, is_sync: bool) -> None:
        """Report what no hook does: that the job has finished, was stopped, or has died in a hang."""
        if is_sync and not self._view.ledger_folder.exists():
            return  # a mirror, which does not show what was sent
        run = self._run
        own = self._view.own()
        if run.status == "failed":
            # A death in a hang is no second crash in the record.
            crash = own.crash
            if crash and crash.cause == "hang" and "crash" in self._events:
                self.failed("crash", crash)
            return
        # A run that began before its ranks knew each other ends without a step, and gives way to another.
        if run.rank == 0 and run.status in self._events and own.events("first_step"):
            event: Event = "stopped" if run.status == "stopped" else "finished"
            occurrence = Occurrence(event, "end", time.time())
            self._dispatcher.dispatch(occurrence, lambda: self._conclude(occurrence))

    def _conclude(self, occurrence: Occurrence) -> Decision:
        summary = self._view.summary()
        if summary["status"] == "failed":  # on another rank, which says so
            return Decision(occurrence)
        return Decision(occurrence, _messages.end(self._run, occurrence.event, summary))


def _subject(finding: Mapping[str, Any]) -> str:
    """A finding's subject in the ledger, which is the same for all ranks' copies of it."""
    key = finding.get("key") or finding.get("location")
    trial = finding.get("trial") or 1
    return f"finding {finding['kind']} {key} {trial}"
