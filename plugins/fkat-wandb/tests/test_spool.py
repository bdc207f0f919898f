"""The entries that wait for W&B, across full files, a relay and a kill."""

import json
from types import SimpleNamespace

import pytest

from fkat_wandb import _ledger, _spool
from fkat_wandb._spool import Spool


@pytest.fixture
def spool_of(tmp_path, monkeypatch):
    """Makes the spool of a rank, in a job of two whose files are full after a few entries."""
    posted = {}

    def make(rank, node="shared"):
        run = SimpleNamespace(
            rank=rank,
            world_size=2,
            reopened=False,
            folder=tmp_path / node,
            process_folder=tmp_path / node / "ranks" / str(rank) / "process",
            post=lambda _, value: posted.update({rank: json.loads(json.dumps(value))}),
            collect=lambda _: posted,
            warn=pytest.fail,
        )
        spool = Spool(run)
        spool.append([])
        return spool

    monkeypatch.setattr(_spool, "_FULL_SIZE", 30)
    return make


def deliver(spool, safe_after=0):
    with spool.reading(safe_after) as entries:
        numbers = [entry["number"] for entry in entries]
    spool.remove_delivered(is_last=False)
    return numbers


@pytest.mark.parametrize(("node", "most_files"), [("shared", 2), ("other", 16)])
def test_each_entry_arrives_once_and_the_files_stay_few(spool_of, node, most_files):
    writer = spool_of(0)
    peer = spool_of(1, node)
    arrived = []
    for number in range(100):
        peer.append([{"number": number}])
        peer.post()
        if number % 2:
            arrived += deliver(writer)
    assert arrived == list(range(100))
    assert len(list(peer.folder.glob("*.jsonl"))) <= most_files


def test_a_successor_gets_again_only_what_was_not_safe_yet(spool_of, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(_ledger, "time", SimpleNamespace(monotonic=lambda: clock.now))
    killed = spool_of(0)
    for number in range(10):
        clock.now = number
        killed.append([{"number": number}])
        assert deliver(killed, safe_after=3) == [number]
    assert deliver(spool_of(1)) == [7, 8, 9]
