"""Has one process of the job deal with each occurrence, and sees its message through."""

import json
from collections.abc import Callable, Sequence

import attrs

from fkat_core import Rejected, Run, StandAside
from fkat_notify._claim import Claim
from fkat_notify._ledger import Entry, Ledger, Occurrence
from fkat_notify._messages import Message
from fkat_notify._view import View

Channel = Callable[[bytes], None]


@attrs.frozen
class Decision:
    """Without a `message`, the occurrence is only noted, so that no other rank looks into it."""

    occurrence: Occurrence
    message: Message | None = None
    is_ours: bool = True


class Dispatcher:
    def __init__(self, run: Run, view: View, channels: Sequence[Channel], events: Sequence[str]) -> None:
        self._run, self._view, self._channels, self._events = run, view, channels, events
        self._claim, self._ledger = Claim(), Ledger()
        self._decision: Decision | None = None
        self._unreached: list[Channel] = []
        self._relayed: Entry | None = None

    def dispatch(self, occurrence: Occurrence, decide: Callable[[], Decision | None]) -> None:
        """Raises StandAside while another process is at it, so that we take over if that one dies."""
        self.retry()
        self._view.avoid_frozen_mount()
        if not occurrence.is_news_after(last := self.latest(occurrence.subject)):
            if last and last.needs_relay and last != self._relayed:
                self._announce(last)
            return
        try:
            if not self._claim.take(self._view.ledger_folder):
                raise StandAside
            self._view.is_alone = False
        except OSError:
            self._view.is_alone = True
        try:
            self._view.refresh()
            if self.is_news(occurrence) and (decision := decide()):
                is_wanted = decision.message and decision.is_ours and decision.occurrence.event in self._events
                self._decision, self._unreached = decision, list(self._channels if is_wanted else ())
        finally:
            if not self._decision:
                self._claim.release()
        self.retry()

    def latest(self, subject: str) -> Entry | None:
        self._ledger.read(self._view.ledger_folder)
        return self._ledger.latest(subject, self._view.first, self._view.last)

    def is_news(self, occurrence: Occurrence) -> bool:
        """For the holder of the claim, who also listens to the nodes that have folders of their own."""
        view = self._view
        if view.is_partial and (heard := self._run.shared(f"notify {occurrence.subject}")):
            entry = Entry(**heard)
            if entry.time > view.first:  # or it is of an earlier attempt
                here = attrs.evolve(entry, first=view.first, last=view.last, is_ours=False, needs_relay=False)
                self._ledger.add(view.ledger_folder, here)
        return occurrence.is_news_after(self.latest(occurrence.subject))

    def retry(self) -> None:
        """The claim is kept while a destination is down, or every rank would try it in turn."""
        if not (decision := self._decision):
            return
        if self._claim.is_lost:
            self.close()
            raise StandAside
        failure: Exception | None = None
        for channel in list(self._unreached):
            try:
                channel(json.dumps(decision.message and attrs.asdict(decision.message)).encode() + b"\n")
            except Rejected as refusal:
                self._run.warn(f"the message on {decision.occurrence.event} is dropped: {refusal}")
            except OSError as error:
                failure = failure or error
                continue
            self._unreached.remove(channel)
        if failure:
            raise failure
        self._note(decision)
        self.close()

    def close(self) -> None:
        self._decision = None
        self._claim.release()

    def _note(self, decision: Decision) -> None:
        view = self._view
        is_for_others = decision.is_ours and view.is_partial
        entry = Entry(
            **attrs.asdict(decision.occurrence),
            first=view.first,
            last=view.last,
            rank=decision.message.rank if decision.message else None,
            is_ours=decision.is_ours,
            needs_relay=is_for_others and self._run.reopened,
        )
        self._ledger.add(view.ledger_folder, entry)
        if is_for_others:
            self._announce(entry)

    def _announce(self, entry: Entry) -> None:
        self._relayed = entry
        if not self._run.reopened:
            self._run.share(f"notify {entry.subject}", attrs.asdict(entry))
