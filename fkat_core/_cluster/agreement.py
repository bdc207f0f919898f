"""Gets a message to every rank, and has all ranks act on it after the same step.

Messages form a log in torch.distributed's store, which a background thread on each rank follows. For one
that needs agreement, that thread votes with the last step boundary that its rank has passed, and from then
on the rank waits at any later boundary until the result is known. The result is the highest vote, and
everyone acts at the first boundary past it.

So no rank can overshoot, the steps themselves never touch the network, and nothing relies on collectives
keeping the ranks together. Votes come from background threads, so a waiting rank cannot cause a deadlock.

The keys in the store, each under the channel's prefix:

    1, 2, ...               the messages of the log
    N/highest, N/votes      the highest vote on message N so far, and how many ranks have voted
    N/result                the boundary that was agreed, or "void" if the vote was called off
    members, gone           how many ranks have joined, and how many have stopped using the store
    stop/ROUND              how many ranks want to send that stop
    posted/KEY/RANK         a value that a rank has left for the others to collect
"""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from fkat_core._cluster import ranks
from fkat_core._cluster.channel import SUPERSEDED, Channel
from fkat_core._cluster.ranks import Place

Message = dict[str, Any]

AGREED_KINDS = frozenset(["stop", "profile", "tags"])
_JOIN_PATIENCE = 10.0  # after this, ranks that have not shown up are taken to run without fkat
_VOTE_PATIENCE = 120.0
_LEAVE_PATIENCE = 1.0
_VOID = "void"
_NO_VOTE_YET = -1

# A position is one number, which counts training steps, then evaluation passes since the last one, then batches.
_PASS = 1 << 32
_STEP = 1 << 48


@attrs.define(eq=False)
class _Pending:
    """A message that this rank has submitted or heard, and has not yet acted on."""

    message: Message
    vote: int
    """Until there is a result, this rank passes no later boundary."""
    since: float = attrs.field(factory=time.monotonic)
    index: int | None = None
    """Its place in the log, counted from 1, once this rank has read it there."""
    sent: bool = False
    result: int | None = None
    """The agreed position. Ranks act at the first boundary past it."""

    @property
    def is_stop(self) -> bool:
        return bool(self.message["kind"] == "stop")

    @property
    def needs_agreement(self) -> bool:
        return self.message["kind"] in AGREED_KINDS

    @property
    def is_in_log(self) -> bool:
        return self.index is not None

    @property
    def is_decided(self) -> bool:
        return self.result is not None

    @property
    def holds_training(self) -> bool:
        return not self.is_decided and self.needs_agreement

    def is_due_at(self, position: int) -> bool:
        return self.result is not None and self.result < position


class Agreement:
    """One rank's part in the exchange of messages, and in the votes on when to act on them.

    The training thread advances `position`, and calls `at_boundary` whenever `attention` is set. A background
    thread calls `poll`, which sends, receives and votes. `on_heard` gets each message as soon as it is known.
    """

    def __init__(
        self,
        place: Place,
        run_number: int,
        on_heard: Callable[[Message], None],
        warn: Callable[[str], None],
        find_store: Callable[[], Any] = ranks.store,
    ) -> None:
        self.position = 0
        """The last boundary that this rank has reached. The training thread sets it, then reads `attention`."""
        self.attention = False
        """Whether a message is pending, so that the training thread has to call `at_boundary`."""
        self.alone = place.world_size == 1
        self.wake: Callable[[], None] = lambda: None
        """Has the background thread poll at once."""
        self._place = place
        self._channel = Channel(place, run_number, find_store)
        self._on_heard = on_heard
        self._warn = warn
        self._using_store = threading.RLock()
        self._changed = threading.Condition()
        self._submitted: deque[_Pending] = deque()
        self._pending: list[_Pending] = []
        self._forget_store()

    def _forget_store(self) -> None:
        self._messages_read = 0
        self._stop_round = 0
        self._stop_is_in_log = False
        self._all_have_joined = False
        self._a_rank_has_left = False
        self._store_is_gone = False

    # The training thread's side

    def advance_to_next_step(self) -> None:
        self.position += _STEP - self.position % _STEP

    def advance_to_next_pass(self) -> None:
        self.position += _PASS - self.position % _PASS

    def advance_to_next_batch(self) -> None:
        self.position += 1

    def submit(self, message: Message) -> None:
        """Queue a message for all ranks. It takes no lock, so it is safe in any thread and in a signal handler."""
        pending = _Pending({**message, "rank": self._place.rank}, _NO_VOTE_YET)
        self._submitted.append(pending)
        self.attention = True
        pending.vote = self.position  # only now, so that no boundary goes by unnoticed

    def at_boundary(self) -> list[Message]:
        """The messages to act on now. Waits while a vote is still being counted."""
        with self._changed:
            while (messages := self.due()) is None:
                self.wake()
                self._changed.wait(0.01)
        return messages

    def due(self) -> list[Message] | None:
        """Take the messages to act on now. None if this rank may not pass its boundary yet."""
        with self._changed:
            self._take_submitted()
            if self._is_alone():
                self._decide_alone()
            if self._must_wait():
                return None

            due = [pending for pending in self._pending if pending.is_due_at(self.position)]
            self._pending = [pending for pending in self._pending if pending not in due]
            if any(pending.is_stop for pending in due):
                self._begin_next_stop_round()

            # Cleared first and checked afterwards, so that a submission in between is noticed.
            self.attention = False
            if self._pending or self._submitted:
                self.attention = True
            return [pending.message for pending in due]

    def _must_wait(self) -> bool:
        if self._submitted:
            return True
        holding = (pending for pending in self._pending if pending.holds_training)
        return any(pending.vote < self.position for pending in holding)

    # The background thread's side

    def poll(self) -> None:
        """Send what was submitted, read what is new, and see which votes are decided."""
        with self._changed:
            self._take_submitted()
        if not self._is_alone():
            with self._using_store, self._store() as store:
                if store:
                    self._exchange(store)
        with self._changed:
            if self._is_alone():
                self._decide_alone()
            self._changed.notify_all()

    @property
    def counting(self) -> bool:
        """Whether a message still waits to be sent, or for the result of its vote."""
        return any(not pending.is_decided for pending in self._pending)

    def _exchange(self, store: Any) -> None:
        if not self._all_have_joined:
            self._all_have_joined = self._members(store) >= self._place.world_size
        self._receive(store)
        if self._store_is_gone:
            return

        for pending in self._undecided():
            if not pending.sent:
                self._send(store, pending)
        if self._pending:
            self._receive(store)

        for pending in self._undecided():
            if pending.is_in_log and not self._store_is_gone:
                self._look_for_result(store, pending)

    def _send(self, store: Any, pending: _Pending) -> None:
        if not pending.needs_agreement:
            self._channel.append(store, pending.message)
            self._settle(pending, None)
        elif self._cannot_hold_a_vote(pending):
            self._settle(pending, pending.vote)
        elif self._all_have_joined:
            pending.sent = True
            if not pending.is_stop or self._is_first_to_stop(store):
                self._channel.append(store, pending.message)

    def _cannot_hold_a_vote(self, pending: _Pending) -> bool:
        if self._a_rank_has_left:
            return True
        return not self._all_have_joined and time.monotonic() - pending.since > _JOIN_PATIENCE

    def _is_first_to_stop(self, store: Any) -> bool:
        """Whether this rank is the first to ask for this stop. Of a thousand that get SIGTERM, only one sends it."""
        ranks_asking: int = store.add(self._key(f"stop/{self._stop_round}"), 1)
        return ranks_asking == 1

    def _receive(self, store: Any) -> None:
        while not self._store_is_gone:
            key = self._key(self._messages_read + 1)
            if not store.check([key]):
                break
            self._messages_read += 1
            self._handle(store, json.loads(store.get(key)))
        self._forget_repeated_stops()

    def _handle(self, store: Any, message: Message) -> None:
        if message["kind"] == SUPERSEDED:
            self._start_over()
        elif message["kind"] == "left":
            self._note_departure(store, message["rank"])
        elif message["kind"] in AGREED_KINDS:
            self._vote(store, message)
        elif message["rank"] != self._place.rank:
            self._on_heard(message)

    def _start_over(self) -> None:
        """This rank had joined an earlier generation of workers. Join the right one, and send everything again."""
        self._channel.move_on()
        self._channel.open()
        with self._changed:
            self._forget_store()
            for pending in self._pending:
                pending.sent = False
                pending.index = None

    def _note_departure(self, store: Any, rank: int) -> None:
        self._a_rank_has_left = True
        if rank != 0:
            return
        # The store goes away with rank 0, so this is the last chance to read results.
        in_log = [pending for pending in self._pending if pending.is_in_log]
        for pending in in_log:
            self._look_for_result(store, pending)
        self._let_go(store)

    # Voting

    def _vote(self, store: Any, message: Message) -> None:
        """Vote on the message that was read last."""
        with self._changed:
            self.attention = True
            self._take_submitted()
            # A rank that waits at a boundary for an earlier vote has not passed it yet.
            earlier_votes = (pending.vote for pending in self._pending if pending.holds_training)
            vote = min([self.position, *earlier_votes])
            self._forget_own_copy(message)
            self._pending.append(_Pending(message, vote, index=self._messages_read, sent=True))
            self._on_heard(message)
        self._cast(store, self._key(self._messages_read), vote)

    def _forget_own_copy(self, message: Message) -> None:
        """If this rank has sent the message, the copy from the log takes the place of its own."""
        for pending in self._pending:
            if pending.sent and not pending.is_in_log and pending.message == message:
                self._pending.remove(pending)
                return

    def _cast(self, store: Any, key: str, vote: int) -> None:
        """Raise the highest vote to ours. The last rank to vote makes the highest the result."""
        highest_key = f"{key}/highest"
        highest = _as_text(store.compare_set(highest_key, "", str(vote)))
        while int(highest) < vote:
            highest = _as_text(store.compare_set(highest_key, highest, str(vote)))

        votes = store.add(f"{key}/votes", 1)
        if votes == self._place.world_size:
            store.compare_set(f"{key}/result", "", _as_text(store.get(highest_key)))

    def _look_for_result(self, store: Any, pending: _Pending) -> None:
        """Settle a message if its vote has a result. Call off a vote that will get none."""
        key = self._key(f"{pending.index}/result")
        if self._a_rank_has_left or time.monotonic() - pending.since > _VOTE_PATIENCE:
            store.compare_set(key, "", _VOID)
        if pending.is_decided or not store.check([key]):
            return

        result = _as_text(store.get(key))
        if result != _VOID:
            self._settle(pending, int(result))
            return

        self._settle(pending, None)
        if pending.is_stop:
            self._begin_next_stop_round()
            self.submit(pending.message)
        elif not self._a_rank_has_left:
            kind = pending.message["kind"]
            self._warn(f"a {kind} request was dropped, because not every rank answered.")

    def _forget_repeated_stops(self) -> None:
        """Once a stop is in the log, drop this rank's own undecided stops, as that one stands for them all."""
        with self._changed:
            if any(pending.is_stop and pending.is_in_log for pending in self._pending):
                self._stop_is_in_log = True
            if self._stop_is_in_log:
                self._pending = [
                    pending
                    for pending in self._pending
                    if not pending.is_stop or pending.is_in_log or pending.is_decided
                ]

    def _begin_next_stop_round(self) -> None:
        self._stop_round += 1
        self._stop_is_in_log = False

    # The pending messages

    def _take_submitted(self) -> None:
        while self._submitted and self._submitted[0].vote != _NO_VOTE_YET:
            self._pending.append(self._submitted.popleft())

    def _undecided(self) -> list[_Pending]:
        return [pending for pending in self._pending if not pending.is_decided]

    def _is_alone(self) -> bool:
        return self.alone or self._store_is_gone or not self._channel.exists()

    def _decide_alone(self) -> None:
        for pending in list(self._pending):
            if not pending.is_decided:
                self._settle(pending, pending.vote)

    def _settle(self, pending: _Pending, result: int | None) -> None:
        """Give a message its result. With None, or if it needs no agreement, nothing is left to act on."""
        with self._changed:
            if not pending.is_in_log:
                self._on_heard(pending.message)
            pending.result = result
            is_finished = result is None or not pending.needs_agreement
            if is_finished and pending in self._pending:
                self._pending.remove(pending)

    # Values that ranks leave for each other

    def post(self, key: str, value: object) -> None:
        with self._store() as store:
            if store:
                store.set(self._posted_key(key, self._place.rank), json.dumps(value))

    def collect(self, key: str) -> dict[int, Any]:
        """What has been posted under the key so far, by rank."""
        with self._store() as store:
            if store:
                return self._read_posted(store, key)
        return {}

    def _read_posted(self, store: Any, key: str) -> dict[int, Any]:
        keys = {rank: self._posted_key(key, rank) for rank in range(self._place.world_size)}
        if not store.check(list(keys.values())):
            keys = {rank: name for rank, name in keys.items() if store.check([name])}
        if not keys:
            return {}
        values = store.multi_get(list(keys.values()))
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}

    def _posted_key(self, key: str, rank: int) -> str:
        return self._key(f"posted/{key}/{rank}")

    # Leaving

    def leave(self) -> None:
        """Tell the others not to wait for our votes, nor to use a store that goes away with rank 0."""
        with self._using_store, self._store() as store:
            if store:
                self._send_last_messages(store)
                self._let_go(store)
        self._a_rank_has_left = True

    @contextlib.contextmanager
    def leaving_group(self) -> Iterator[None]:
        """Wraps the end of the process group, after which the script may make another."""
        with self._using_store:
            self.leave()
            yield
            with self._changed:
                self._decide_alone()
                self._channel.next_group()
                self._forget_store()

    def _send_last_messages(self, store: Any) -> None:
        if self._members(store) < self._place.world_size:
            self._channel.abandon(store)
        self._take_submitted()
        for pending in self._pending:
            if pending.message["kind"] == "shared" and not pending.sent:
                self._channel.append(store, pending.message)
        if not self._a_rank_has_left or self._place.rank == 0:
            self._channel.append(store, {"kind": "left", "rank": self._place.rank})

    def _let_go(self, store: Any) -> None:
        """Stop using the store. Rank 0 keeps it up until all have, as using one that is gone prints a C++ trace."""
        self._store_is_gone = True
        deadline = time.monotonic() + _LEAVE_PATIENCE
        gone_key = self._key("gone")
        store.add(gone_key, 1)
        if self._place.rank != 0:
            return
        while store.add(gone_key, 0) < self._members(store) and time.monotonic() < deadline:
            time.sleep(0.01)

    # The store

    @contextlib.contextmanager
    def _store(self) -> Any:
        """Gives the store, or None. An error in the block means that the store is gone, and is not raised."""
        store = None
        with self._noticing_a_lost_store():
            if not self._store_is_gone and self._place.world_size > 1:
                store = self._channel.open()
        with self._noticing_a_lost_store():
            yield store

    @contextlib.contextmanager
    def _noticing_a_lost_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            # Its host has died, and every further try would print a C++ trace.
            self._store_is_gone = True

    def _key(self, name: str | int) -> str:
        return f"{self._channel.prefix}{name}"

    def _members(self, store: Any) -> int:
        """How many ranks have joined. Adding 0 reads a counter without waiting for it to exist."""
        members: int = store.add(self._key("members"), 0)
        return members


def _as_text(value: bytes) -> str:
    return bytes(value).decode()
