"""The ranks' agreement, with a seeded chance deciding whose turn it is before each use of the store."""

import queue
import random
import threading

import pytest

from fkat_core import Place
from fkat_core._cluster.agreement import Agreement


class Store:
    """torch.distributed's, as far as it is used."""

    def __init__(self):
        self.values = {}

    def set(self, key, value):
        self.values[key] = str(value).encode()

    def get(self, key):
        return self.values[key]

    def check(self, keys):
        return all(key in self.values for key in keys)

    def add(self, key, amount):
        self.set(key, total := int(self.values.get(key, 0)) + amount)
        return total

    def compare_set(self, key, expected, value):
        if self.values.get(key, b"") == expected.encode():
            self.set(key, value)
        return self.values[key]


class Rank:
    """Its polling thread is real, and moves on by one call to the store each time that `poll_a_little` is called."""

    def __init__(self, rank, world_size, store):
        self.heard, self.acted, self.warnings = [], [], []
        self.agreement = Agreement(
            Place(rank, rank, world_size), 1, self.heard.append, self.warnings.append, lambda: self
        )
        self.wants_to_leave = self.has_left = False
        self._store, self._go, self._paused = store, queue.SimpleQueue(), queue.SimpleQueue()
        self._training = self._train()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()
        self._paused.get(timeout=60)

    def __getattr__(self, method):
        def call(*arguments):
            assert threading.current_thread() is self._thread, "training touched the network"
            self._pause()
            return getattr(self._store, method)(*arguments)

        return call

    def poll_a_little(self):
        self._go.put(True)
        if error := self._paused.get(timeout=60):
            raise error

    def train_a_little(self):
        if not self.wants_to_leave:
            next(self._training)

    def end(self):
        self._go.put(False)
        self._thread.join()

    def _train(self):
        """As the driver does it. No collective holds the ranks together."""
        while True:
            self.agreement.position += 1
            yield
            if self.agreement.attention:
                while (messages := self.agreement.due()) is None:
                    yield
                self.acted += [(self.agreement.position, message) for message in messages]
            yield

    def _pause(self):
        self._paused.put(None)
        if not self._go.get():
            raise GeneratorExit

    def _poll(self):
        try:
            while True:
                self._pause()
                if not self.wants_to_leave:
                    self.agreement.poll()
                elif not self.has_left:
                    self.agreement.leave()
                    self.has_left = True
        except GeneratorExit:
            pass
        except BaseException as error:
            self._paused.put(error)


class Job:
    def __init__(self, seed):
        self.chance, self.store = random.Random(seed), Store()
        size = self.chance.randint(2, 5)
        self.ranks = [Rank(rank, size, self.store) for rank in range(size)]
        self._moves = [move for rank in self.ranks for move in (rank.poll_a_little, rank.train_a_little)]
        self._speeds = [self.chance.choice([1, 1, 3, 10]) for _ in self._moves]

    def run(self, moves):
        for move in self.chance.choices(self._moves, self._speeds, k=moves):
            move()

    def run_until(self, condition):
        for _ in range(2000):
            if condition():
                return
            self.run(10)
        pytest.fail("the ranks are deadlocked")


@pytest.fixture(params=range(40))
def job(request):
    yield (job := Job(request.param))
    for rank in job.ranks:
        rank.end()


def test_all_ranks_act_on_each_request_once_and_at_the_same_boundary(job):
    asked_at = {}
    for number in range(4):
        job.run(job.chance.randrange(150))
        asker = job.chance.choice(job.ranks).agreement
        asker.submit({"kind": "profile", "number": number})
        asked_at[number] = asker.position
    job.run_until(lambda: all(len(rank.acted) >= 4 for rank in job.ranks))
    job.run(200)
    first, *others = ({message["number"]: at for at, message in rank.acted} for rank in job.ranks)
    assert [len(rank.acted) for rank in job.ranks] == [len(rank.heard) for rank in job.ranks] == [4] * len(job.ranks)
    assert others == [first] * len(others)
    assert all(first[number] >= position for number, position in asked_at.items())
    assert not any(rank.warnings or rank.agreement.attention for rank in job.ranks)


def test_a_stop_that_several_ranks_ask_for_is_one_stop(job):
    job.run(job.chance.randrange(200))
    for rank in job.chance.sample(job.ranks, job.chance.randint(1, len(job.ranks))):
        if not rank.heard:
            rank.agreement.submit({"kind": "stop"})
        job.run(job.chance.randrange(10))
    job.run_until(lambda: all(rank.acted for rank in job.ranks))
    job.run(300)
    assert [rank.acted for rank in job.ranks] == [job.ranks[0].acted[:1]] * len(job.ranks)


def test_a_message_that_needs_no_agreement_reaches_all_and_holds_up_none(job):
    job.chance.choice(job.ranks).agreement.submit({"kind": "shared"})
    job.run_until(lambda: all(rank.agreement.due() == [] for rank in job.ranks) and all(r.heard for r in job.ranks))
    job.run(100)
    assert [(len(rank.heard), rank.acted) for rank in job.ranks] == [(1, [])] * len(job.ranks)


def test_a_rank_that_leaves_during_a_vote_keeps_nobody_from_stopping(job):
    job.run_until(lambda: job.store.values.get(f"fkat/1/{len(job.ranks)}/0/members") == b"%d" % len(job.ranks))
    leaver, asker = job.chance.sample(job.ranks, 2)
    asker.agreement.submit({"kind": "stop"})
    job.run(job.chance.randrange(100))
    leaver.wants_to_leave = True
    job.run_until(lambda: leaver.has_left and asker.acted)
    staying = [rank for rank in job.ranks if rank is not leaver]
    positions = [rank.agreement.position for rank in staying]
    job.run_until(
        lambda: all(rank.agreement.position > then + 2 for rank, then in zip(staying, positions, strict=True))
    )
    assert [message["kind"] for _, message in asker.acted] == ["stop"]


def test_a_store_that_is_gone_before_the_first_use_raises_nothing_in_the_job():
    class Gone:
        def __getattr__(self, name):
            raise RuntimeError("Connection reset by peer")

    agreement = Agreement(Place(1, 1, 2), 1, print, print, Gone)
    agreement.leave()
    assert agreement.collect("anything") == {}
