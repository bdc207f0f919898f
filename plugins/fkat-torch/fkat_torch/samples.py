"""Matches the batches of the job's DataLoaders with its steps, so that a bad step can name its samples."""

import contextlib
from typing import TYPE_CHECKING, Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from fkat_core import Run
from fkat_core.toolkit import never_compiled
from fkat_torch.loading import MOST_WAITING, Fetch, Pass
from fkat_torch.objects import attributes
from fkat_torch.patching import Args, Kwargs, wrap
from fkat_torch.shapes import Difference, UsualShapes

if TYPE_CHECKING:
    from fkat_torch.oddities import UsualBatches

_MOST_LOADERS = 8  # that feed one step


class Feed:
    """Follows the job's DataLoaders. Plugins share one, through `follow`."""

    def __init__(self, run: Run) -> None:
        self.usual_values: UsualBatches | None = None
        """A plugin that samples the values of healthy training batches leaves them here, for the others."""
        self._run = run
        self._users = 0
        self._account = run.budget.account("shapes")
        self._passes: list[Pass] = []
        self._first_reads: contextlib.ExitStack | None = None
        # The passes that feed the current batch. The one that was read last is at the end.
        self._sources: list[Pass] = []
        self._used: list[Fetch] = []
        # By the stage, and the pass's place among the sources.
        self._usual: dict[tuple[str | None, int], UsualShapes] = {}
        self._trial = 1
        self._undo = wrap(_BaseDataLoaderIter, "__init__", self._pass_begins)
        self._undo.callback(run.watch_batches(self._batch_ended))
        self._wait_for_first_reads()

    def just_used(self) -> Fetch | None:
        """From `on_batch`: the batch that has ended, if it came from one loader."""
        has_one_source = len(self._used) == len(self._sources) == 1
        if has_one_source and not self._has_fetched():
            return self._used[0]
        return None

    def in_use(self, error: BaseException | None = None) -> list[Fetch]:
        """The batch that the job is working on, or was when it raised. It has a part for each loader."""
        is_read_ahead = any(source.is_read_ahead for source in self._sources)
        if self._run.driver.in_batch or (self._has_fetched() and not is_read_ahead):
            upcoming = map(self._next_to_use, self._sources)
            found = [fetch for fetch in upcoming if fetch]
        elif self._run.bridge.trainer is None:
            # A plain loop's step ends at its update, and the loop's body goes on.
            found = [fetch for fetch in self._used if not fetch.source.is_over]
        else:
            found = []
        if error is None:
            return found
        return [fetch for fetch in found if not fetch.source.was_left_before(error)]

    def awaited(self) -> Fetch | None:
        """The batch that the job is waiting for, if it is waiting. Any thread may ask."""
        sources = self._sources
        return sources[-1].awaited() if sources else None

    def failed_with(self, error: BaseException) -> Fetch | None:
        """The batch in whose loading this error was raised."""
        failures = [source.failure for source in self._passes if source.failure]
        return next((fetch for identity, fetch in failures if identity == id(error)), None)

    def differences(self, fetch: Fetch) -> list[Difference]:
        """How a batch's shapes and types differ from its loader's earlier batches, or else from training's."""
        if fetch.layout is None:
            return []
        if fetch not in self._used:
            for earlier in self._used:  # which the next batch's end would have added
                if earlier.layout is not None and earlier.source.usual:
                    earlier.source.usual.add(earlier.layout)
        place = self._sources.index(fetch.source) if fetch.source in self._sources else 0
        usual = fetch.source.usual or self._usual.get((self._run.stage, place))
        if usual is not None and usual.latest is not None:
            return usual.differences(fetch.layout)
        training = self._usual.get(("train", place), UsualShapes())
        return training.differences(fetch.layout, is_training=False)

    def _pass_begins(self, args: Args, kwargs: Kwargs) -> None:
        if len(args) > 1:
            self._add_pass(args[0], has_workers=bool(attributes(args[1]).get("num_workers")))
            self._wait_for_first_reads()

    def _add_pass(self, iterator: Any, has_workers: bool) -> Pass:
        source = Pass(iterator, has_workers, self._account, self._is_read)
        alive = [other for other in self._passes if other.iterator() is not None]
        self._passes = [*alive, source]
        return source

    def _wait_for_first_reads(self) -> None:
        if self._first_reads is None:
            self._first_reads = wrap(_BaseDataLoaderIter, "__next__", self._may_be_a_first_read)

    def _may_be_a_first_read(self, args: Args, kwargs: Kwargs) -> None:
        iterator = args[0]
        source = next((known for known in self._passes if known.iterator() is iterator), None)
        if source is None:  # it was made before the run began
            source = self._add_pass(iterator, has_workers="_send_idx" in attributes(iterator))
        if not source.is_listening:
            source.start_listening()

    def _stop_waiting_for_first_reads(self) -> None:
        undo = self._first_reads
        self._first_reads = None
        if undo is not None:
            undo.close()

    @never_compiled
    def _is_read(self, source: Pass) -> None:
        """Note that a pass is being read, and update which passes feed the current batch.

        Several loaders may feed one step, as with `zip`. One that has ended or was dropped feeds none.
        """
        others = [other for other in self._sources if other is not source]
        for other in others:
            other.is_announced = False
        source.is_announced = True
        feeding = [other for other in others if other.has_fetched and not other.is_over]
        feeding = [other for other in feeding if other.iterator() is not None]
        self._sources = [*feeding, source][-_MOST_LOADERS:]

    def _batch_ended(self, batch: Any, loss: Any) -> None:
        """Note which fetches the batch has used. Every batch pays for this."""
        if self._first_reads and not self._has_unread_pass():
            self._stop_waiting_for_first_reads()
        for fetch in self._used:
            usual = fetch.source.usual
            if fetch.layout is not None and usual and fetch.layout is not usual.latest:
                usual.add(fetch.layout)
        self._used = []
        for source in self._sources:
            source.has_fetched = False
            if source.is_lost or not source.waiting:
                continue
            if source.usual is None:
                source.usual = self._usual_for(self._sources.index(source))
            if len(source.waiting) == 1:
                self._used.append(source.waiting.popleft())
                continue
            used = self._take_used(source, batch)
            if used is not None:
                self._used.append(used)

    def _has_unread_pass(self) -> bool:
        for source in self._passes:  # noqa: SIM110 (a generator would cost each batch more calls)
            if not source.is_listening and source.iterator() is not None:
                return True
        return False

    def _has_fetched(self) -> bool:
        """Whether any loader has been read since the last batch ended."""
        return any(source.has_fetched for source in self._sources)

    def _take_used(self, source: Pass, batch: Any) -> Fetch | None:
        """Of several waiting fetches, remove and return the one that the batch used. None if that is unknown.

        A trainer uses each batch in turn. A plain loop may skip some, but it passes on the loader's own object.
        """
        waiting = source.waiting
        if len(waiting) == MOST_WAITING:  # the oldest have been forgotten
            source.is_lost = True
            return None
        if self._run.bridge.trainer is None:
            fetches = list(waiting)
            places = [place for place, fetch in enumerate(fetches) if fetch.identity == id(batch)]
            if not places:
                # If there is no batch, the loop had only passed over the first few.
                source.is_lost = batch is not None
                waiting.clear()
                return None
            for _ in range(places[-1]):
                waiting.popleft()
        source.is_read_ahead = len(waiting) > 1
        return waiting.popleft()

    def _next_to_use(self, source: Pass) -> Fetch | None:
        waiting = list(source.waiting)
        if not waiting or source.is_lost:
            return None
        has_trainer = self._run.bridge.trainer is not None
        if source.is_read_ahead or (has_trainer and self._run.stage is not None):
            return waiting[0]
        if source.is_over:
            return None
        may_be_read_ahead = source.usual is None and len(waiting) == 2 and not has_trainer
        return waiting[0] if may_be_read_ahead and waiting[0].tensors() else waiting[-1]

    def _usual_for(self, place: int) -> UsualShapes:
        if self._trial != self._run.trials.number:
            self._trial = self._run.trials.number
            self._usual = {}
        return self._usual.setdefault((self._run.stage, place), UsualShapes())

    def _close(self) -> None:
        self._undo.close()
        self._stop_waiting_for_first_reads()
        for source in self._passes:
            source.stop_listening()


_feeds: dict[int, Feed] = {}


def follow(run: Run, undo: contextlib.ExitStack) -> Feed:
    """The run's one `Feed`, until every plugin has closed its `undo`. Call it before the loaders are iterated."""
    if id(run) not in _feeds:
        _feeds[id(run)] = Feed(run)
    feed = _feeds[id(run)]
    feed._users += 1

    def leave() -> None:
        feed._users -= 1
        if not feed._users:
            _feeds.pop(id(run))._close()

    undo.callback(leave)
    return feed
