"""Delivers one process's record to the sinks, each on its own thread.

There is no queue: a sink reads the run folder at its own pace, and a cursor on disk says how far it has
come. So memory is bounded, and another process can take over where a dead one left off.
"""

import random
import threading
import time
from collections.abc import Callable, Collection, Mapping

from fkat_core._delivery.delivery import Delivery
from fkat_core._plugins.guard import Plugin
from fkat_core._plugins.manager import Plugins
from fkat_core._store.writer import Writer
from fkat_core._system.threads import start_thread
from fkat_core._text.messages import say

TagListener = Callable[[str, Mapping[str, str]], None]

_PAUSE = 1.0  # between two rounds of a sink
_MAX_PAUSE = 10.0  # while it fails
_MAX_PAUSE_AT_EXIT = 2.0


class Publisher:
    """Runs the sinks' threads, and at the end gives them `patience` seconds to deliver the rest."""

    def __init__(
        self, writer: Writer, rank: int, plugins: Plugins, patience: float, not_for_trackers: Collection[str]
    ) -> None:
        self.tag_interval: float | None = None
        self._writer = writer
        self._rank = rank
        self._plugins = plugins
        self._patience = patience
        self._not_for_trackers = not_for_trackers  # the hooks that are not called on trackers
        self._closing = threading.Event()
        self._last_round = threading.Event()
        self._deadline = float("inf")
        self._finishes = True
        self._forgets = True
        self._on_tags: TagListener | None = None
        self._jitter = random.Random()  # the job's own random stream is not ours to draw from
        self._threads: dict[Delivery, threading.Thread] = {}

    def watch_tags(self, seconds: float) -> None:
        self.tag_interval = min(seconds, self.tag_interval or seconds)

    def start(self, done: Collection[str] = (), on_tags: TagListener | None = None) -> None:
        """Start a thread for each sink.

        `done` names the sinks that have had everything, unless they left a cursor file. `on_tags` gets trackers' tags.
        """
        self._on_tags = on_tags
        for sink in self._plugins.sinks():
            self.add(sink, already_done=sink.name in done)

    def add(self, sink: Plugin, already_done: bool = False) -> None:
        delivery = Delivery(sink, self._writer, self._rank, already_done, self._not_for_trackers)
        self._threads[delivery] = start_thread(sink.name, self._work, delivery)

    def close(self, finishes: bool = True, forgets: bool = True) -> dict[str, str]:
        """Deliver the rest. Returns, by sink, why something is still missing.

        With `finishes`, the sinks' `on_finish` is called. With `forgets`, those that are done lose their cursor files.
        """
        begun = time.monotonic()
        self._deadline = begun + self._patience
        self._finishes = finishes
        self._forgets = forgets
        self._closing.set()
        self._name_the_slow(by=begun + min(1, self._patience / 2))

        # Sinks write to the record too, so a mirror is complete only after a round that follows theirs.
        for delivery in self._threads:
            delivery.caught_up.wait(begun + 0.8 * self._patience - time.monotonic())
        self._last_round.set()
        for thread in self._threads.values():
            thread.join(max(self._deadline - time.monotonic(), 0))
        return self._settle_accounts()

    def _name_the_slow(self, by: float) -> None:
        slow = []
        for delivery in self._threads:
            if not delivery.caught_up.wait(by - time.monotonic()):
                slow.append(delivery.sink.name)
        if slow:
            say(f"waiting up to {self._patience:g} s for delivery to {', '.join(slow)}.")

    def _settle_accounts(self) -> dict[str, str]:
        missing = {}
        for delivery in self._threads:
            if delivery.why_no_destination:
                missing[delivery.sink.name] = delivery.why_no_destination
            elif not delivery.is_complete:
                problem = delivery.problem or f"not done after {self._patience:g} s"
                missing[delivery.sink.name] = problem
                self._writer.blame(delivery.sink.name, f"{problem}. `fkat sync` delivers the rest from the run folder.")
            elif self._forgets:
                delivery.forget()
        return missing

    def _work(self, delivery: Delivery) -> None:
        self._deliver_until_closing(delivery)
        complete = self._insist(delivery)
        delivery.caught_up.set()
        self._last_round.wait()
        complete = complete and self._insist(delivery)
        if self._finishes:
            delivery.finish()
        delivery.is_complete = complete and not delivery.problem

    def _deliver_until_closing(self, delivery: Delivery) -> None:
        on_tags = self._on_tags
        tag_interval = self.tag_interval if on_tags else None
        read_tags_at = 0.0
        pause = _PAUSE
        while True:
            wait = min(pause, tag_interval) if tag_interval else pause
            if self._closing.wait(max(wait, delivery.retry_after)) or not delivery.sink.active:
                return
            has_failed = not delivery.deliver() and delivery.problem
            pause = min(2 * pause, _MAX_PAUSE) if has_failed else _PAUSE

            may_ask = not delivery.retry_after and time.monotonic() >= read_tags_at
            if on_tags and tag_interval and may_ask:
                read_tags_at = time.monotonic() + tag_interval * self._jitter.uniform(0.8, 1.0)
                tags = delivery.read_tags()
                if tags is not None:
                    on_tags(delivery.sink.name, tags)

    def _insist(self, delivery: Delivery) -> bool:
        """Try to deliver until the deadline, with ever longer pauses."""
        pause = 0.1
        while delivery.sink.active and time.monotonic() + delivery.retry_after < self._deadline:
            time.sleep(delivery.retry_after)
            if delivery.deliver():
                return True
            if delivery.why_no_destination:
                if self._forgets:
                    delivery.set_aside()
                return False
            pause = min(2 * pause, _MAX_PAUSE_AT_EXIT) if delivery.problem else 0.2
            time.sleep(pause)
        return False
