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
    """What to send about an occurrence. Without a `message` it is only noted, so that no other rank looks into it."""

    occurrence: Occurrence
    message: Message | None = None
    is_ours: bool = True


class Dispatcher:
    """Sends each message once for the whole job. It takes the claim, sends, and notes that in the ledger."""

    def __init__(
        self,
        run: Run,
        view: View,
        channels: Sequence[Channel],
        events: Sequence[str],
    ) -> None:
        self._run = run
        self._view = view
        self._channels = channels
        self._events = events
        self._claim = Claim()
        self._ledger = Ledger()
        self._decision: Decision | None = None
        self._unreached: list[Channel] = []
        self._relayed: Entry | None = None

    def dispatch(self, occurrence: Occurrence, decide: Callable[[], Decision | None]) -> None:
        """If the occurrence is news, take the claim, ask `decide` what to say, and send that.

        Raises StandAside while another process has the claim, so that we take over if that one dies.
        """
        self.retry()
        self._view.avoid_frozen_mount()
        last = self.latest(occurrence.subject)
        if not occurrence.is_news_after(last):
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
            decision = decide() if self.is_news(occurrence) else None
            if decision:
                self._decision = decision
                self._unreached = list(self._channels) if self._is_wanted(decision) else []
        finally:
            if not self._decision:
                self._claim.release()
        self.retry()

    def latest(self, subject: str) -> Entry | None:
        self._ledger.read(self._view.ledger_folder)
        return self._ledger.latest(subject, self._view.first, self._view.last)

    def is_news(self, occurrence: Occurrence) -> bool:
        """Whether the occurrence has yet to be dealt with, here or on a node with a run folder of its own.

        It is for the holder of the claim.
        """
        view = self._view
        heard = self._run.shared(f"notify {occurrence.subject}") if view.is_partial else None
        if heard:
            entry = Entry(**heard)
            if entry.time > view.first:  # or it is of an earlier attempt
                here = attrs.evolve(
                    entry,
                    first=view.first,
                    last=view.last,
                    is_ours=False,
                    needs_relay=False,
                )
                self._ledger.add(view.ledger_folder, here)
        return occurrence.is_news_after(self.latest(occurrence.subject))

    def retry(self) -> None:
        """Send the pending message to the channels that have not had it, then note it and release the claim.

        The claim is kept while a channel is down, or every rank would try it in turn.
        """
        decision = self._decision
        if not decision:
            return
        if self._claim.is_lost:
            self.close()
            raise StandAside
        message = attrs.asdict(decision.message) if decision.message else None
        body = json.dumps(message).encode() + b"\n"
        failure: Exception | None = None
        for channel in list(self._unreached):
            try:
                channel(body)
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

    def _is_wanted(self, decision: Decision) -> bool:
        if decision.message is None:
            return False
        return decision.is_ours and decision.occurrence.event in self._events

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
