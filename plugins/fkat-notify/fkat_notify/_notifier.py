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
from fkat_notify._options import Destination, Options
from fkat_notify._verdict import Verdict
from fkat_notify._view import View


class Notifier:
    def __init__(self, run: Run, options: Options, destination: Destination) -> None:
        channels: list[Channel] = []
        if destination.url:
            channels.append(functools.partial(_webhook.post, destination.url, options.timeout))
        if destination.command:
            channels.append(functools.partial(_command.run, destination.command, options.timeout))
        self._run, self._settle, self._events = run, options.settle, options.events
        self._view = View(run)
        self._dispatcher = Dispatcher(run, self._view, channels, [*options.events, "withdrawn"])
        self.retry, self.close = self._dispatcher.retry, self._dispatcher.close

    def failed(self, event: Literal["crash", "hang"], crash: Crash) -> None:
        standing = self._view.own().crash
        is_withdrawn = standing is None or standing.time > crash.time
        # Of a hang that is over, only a lone rank still knows whose fault it was.
        if not is_withdrawn or (event == "hang" and self._run.world_size == 1):
            occurrence = Occurrence(event, HEALTH, crash.time)
            self._dispatcher.dispatch(occurrence, lambda: self._blame(occurrence, crash, is_withdrawn))

    def _blame(self, occurrence: Occurrence, crash: Crash, is_withdrawn: bool) -> Decision | None:
        run, view, begun = self._run, self._view, time.monotonic()
        verdict = Verdict(attrs.asdict(crash)) if is_withdrawn else None
        while True:
            waited = time.monotonic() - begun
            if not is_withdrawn:
                verdict = _verdict.find(run, view) or verdict
            turn, is_ours = _verdict.turn(verdict, view, run.world_size)
            if waited >= turn * self._settle:
                break
            if verdict is None and view.own().crash is None:
                if run.world_size > 1:
                    return None
                break
            if not self._wait(occurrence, min(begun + turn * self._settle, time.monotonic() + self._settle)):
                return None
        verdict = verdict or Verdict(attrs.asdict(crash), is_victims=run.world_size > 1)
        # Our hang is the job's crash if we wait for a dead rank, or if we speak for another node when all is over.
        is_late = run.closing and run.status == "failed" and (verdict.is_victims or verdict.rank not in view.ranks)
        if (is_late or not verdict.crash["stuck"]) and "crash" in self._events:
            occurrence = attrs.evolve(occurrence, event="crash")
        return Decision(occurrence, _messages.failure(run, occurrence.event, verdict), is_ours)

    def _wait(self, occurrence: Occurrence, until: float) -> bool:
        """False as soon as another node has told it."""
        while self._dispatcher.is_news(occurrence):
            if (left := until - time.monotonic()) <= 0:
                return True
            time.sleep(min(left, 0.25))
        return False

    def recovered(self) -> None:
        if event := self._view.own().last_event("recovered"):
            occurrence = Occurrence("recovered", HEALTH, event["time"])
            self._dispatcher.dispatch(occurrence, lambda: self._all_clear(occurrence))

    def _all_clear(self, occurrence: Occurrence) -> Decision | None:
        """None if other ranks stay stuck. The last of them to move on gets here too."""
        deadline = time.monotonic() + _verdict.PATIENCE * self._settle
        while (crash := self._view.summary()["crash"]) and crash["stuck"] and crash["time"] < occurrence.time:
            if time.monotonic() > deadline:
                return None
            time.sleep(self._settle / 3)
        if not (told := self._dispatcher.latest(HEALTH)):
            return None
        return Decision(occurrence, _messages.recovery(self._run, told.event, told.rank), told.is_ours)

    def found(self, finding: Finding) -> None:
        """Once, whichever ranks have it and however its figures change. Not at all if it is withdrawn by now."""
        subject = _subject(attrs.asdict(finding))
        if subject not in map(_subject, self._view.own().events("finding")):
            return
        occurrence = Occurrence("finding", subject, time.time())

        def decide() -> Decision | None:
            turn = 0 if 0 in self._view.ranks else _verdict.own_turn(self._view, self._run.world_size)
            is_news = self._wait(occurrence, time.monotonic() + turn * self._settle)
            return Decision(occurrence, _messages.finding(self._run, finding)) if is_news else None

        self._dispatcher.dispatch(occurrence, decide)

    def withdrawn(self, finding: Finding) -> None:
        """If it was told, and no rank has it any more."""
        occurrence = Occurrence("withdrawn", _subject(attrs.asdict(finding)), time.time())

        def decide() -> Decision | None:
            if occurrence.subject in map(_subject, self._view.summary()["findings"]):
                return None
            return Decision(occurrence, _messages.withdrawal(self._run, finding))

        self._dispatcher.dispatch(occurrence, decide)

    def ended(self, is_sync: bool) -> None:
        """What the end of this process means, though no hook has said it."""
        if is_sync and not self._view.ledger_folder.exists():
            return  # a mirror, which does not show what was sent
        run, own = self._run, self._view.own()
        if run.status == "failed":
            # A death in a hang is no second crash in the record.
            if (crash := own.crash) and crash.cause == "hang" and "crash" in self._events:
                self.failed("crash", crash)
            return
        # A run that began before its ranks knew each other ends without a step, and gives way to another.
        if run.rank == 0 and run.status in self._events and own.events("first_step"):
            occurrence = Occurrence("stopped" if run.status == "stopped" else "finished", "end", time.time())
            self._dispatcher.dispatch(occurrence, lambda: self._conclude(occurrence))

    def _conclude(self, occurrence: Occurrence) -> Decision:
        summary = self._view.summary()
        has_failed = summary["status"] == "failed"  # on another rank, which says so
        return Decision(occurrence, None if has_failed else _messages.end(self._run, occurrence.event, summary))


def _subject(finding: Mapping[str, Any]) -> str:
    """The same for all ranks' copies of a finding."""
    return f"finding {finding['kind']} {finding.get('key') or finding.get('location')} {finding.get('trial') or 1}"
