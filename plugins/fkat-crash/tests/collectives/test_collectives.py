"""Real gloo ranks that disagree about their collectives, at step 5."""

import signal
from pathlib import Path

import pytest

from fkat_core import RunFolder
from harness.jobs import free_port, wait_until

JOBS = Path(__file__).with_name("jobs")


def write_script(jobs):
    return jobs.write((JOBS / "disagreeing_ranks.py").read_text())


def start(jobs, ranks, rank, fault, *flags, **env):
    return jobs.start_ranks(ranks, write_script(jobs), rank, fault, *flags, FKAT_PLUGINS="crash", **env)


def verdict(jobs, ranks, folder=None):
    """Once it accounts for every rank."""
    is_whole = lambda crash: crash and crash["collective"] and len(crash["victims"]) == ranks - 1  # noqa: E731
    return jobs.wait_for(lambda s: is_whole(s["crash"]) and s["crash"]["step"] >= 4, folder)["crash"]


# By the job's function: ranks and the culprit; then the reason, the others' operation and the ranks that wait in it
HANGS = {
    "sleeps": (3, 1, "absent", "all_reduce", [0, 2]),
    "holds_the_gil": (3, 0, "absent", "all_reduce", [1, 2]),
    "lone_barrier": (4, 3, "mismatch", "all_reduce", [0, 1, 2]),
    "broadcast": (3, 2, "mismatch", "all_reduce", [0, 1]),
    "saves_alone": (3, 0, "mismatch", "all_reduce", [1, 2]),
    "dtype": (3, 1, "mismatch", "all_reduce", [0, 2]),
    "skips_its_subgroup": (4, 2, "other_group", "all_reduce", [1]),
    "alone_in_a_subgroup": (4, 1, "other_group", "all_reduce", [0, 2, 3]),
    "sleeps_in_a_subgroup": (4, 2, "absent", "all_reduce", [1]),
    "all_stacks_alike": (4, 2, "other_group", "all_reduce", [0, 1, 3]),
}

_OTHER_TENSORS = "calls all_reduce at HERE with other tensors or another group than it always has at this point."
DEPARTURES = {
    "lone_barrier": ["Rank 3 calls barrier at HERE, where it has always called all_reduce."],
    "broadcast": ["Rank 2 calls broadcast at HERE, where it has always called all_reduce."],
    "saves_alone": ["Rank 0 calls all_gather at HERE, where it has always called all_reduce."],
    "dtype": [f"Rank 1 {_OTHER_TENSORS}"],
    "skips_its_subgroup": [
        "Rank 2 has left out the all_reduce that it has always called at this point, and gone on to all_reduce at HERE."
    ],
    "alone_in_a_subgroup": [f"Rank 1 {_OTHER_TENSORS}"],
    "all_stacks_alike": [f"Rank 2 {_OTHER_TENSORS}"],
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_blamed_by_the_collectives(jobs, name):
    ranks, rank, reason, operation, waiting = HANGS[name]
    start(jobs, ranks, rank, name, FKAT_CRASH_HANG_TIMEOUT="2s")
    verdict(jobs, ranks)
    wait_until(lambda: RunFolder(jobs.run_folder).ranks[rank].crash)  # under a held GIL, the others name it sooner
    crash = verdict(jobs, ranks)
    found = crash["collective"]
    assert (crash["cause"], crash["rank"], crash["step"]) == ("hang", rank, 5)
    assert (found["reason"], found["operation"], found["sequence"]) == (reason, operation, 5)
    assert (found["missing_ranks"], found["waiting_ranks"]) == ([rank], waiting)
    assert crash["action"] == ("unknown" if reason == "absent" else "fix")
    assert f"# here: {name}" in crash["stack"]
    assert ("saves a checkpoint" in crash["message"]) == (name == "saves_alone")
    departures = [text for text in crash["unusual"] if text.startswith(f"Rank {rank} ")]
    assert [text.replace(crash["location"], "HERE") for text in departures] == DEPARTURES.get(name, [])


def test_a_rank_whose_data_runs_out_is_named_even_with_one_other(jobs):
    script = jobs.write((JOBS / "uneven_data.py").read_text())
    jobs.start_ranks(2, script, FKAT_PLUGINS="crash", FKAT_CRASH_HANG_TIMEOUT="2s")
    crash = verdict(jobs, 2)
    assert (crash["rank"], crash["location"], crash["collective"]["reason"]) == (1, jobs.line("# here"), "ran_out")
    assert "the data of rank 1 ran out" in crash["message"]
    assert "same number of batches" in crash["advice"]


def test_a_call_that_one_rank_makes_before_it_knows_that_its_epoch_is_over_is_no_lack_of_data(jobs):
    script = jobs.write((JOBS / "gathers_in_the_last_step.py").read_text())
    jobs.start_ranks(2, script, FKAT_PLUGINS="crash", FKAT_CRASH_HANG_TIMEOUT="2s")
    crash = verdict(jobs, 2)
    assert (crash["rank"], crash["location"], crash["collective"]["reason"]) == (0, jobs.line("# here"), "mismatch")


def test_the_batch_of_a_stuck_rank_is_told_beside_its_stray_call(jobs):
    script = jobs.write((JOBS / "stray_barrier_with_a_loader.py").read_text())
    jobs.start_ranks(3, script, FKAT_PLUGINS="crash", FKAT_CRASH_HANG_TIMEOUT="2s")
    verdict(jobs, 3)
    crash = jobs.wait_for(lambda summary: summary["crash"]["samples"])["crash"]
    (clue,) = crash["unusual"]
    assert clue == f"Rank 1 calls barrier at {jobs.line('# here')}, where it has always called all_reduce."


def test_a_deadlock_after_training_is_a_hang(jobs):
    flags = ["--rank-0-saves-afterwards", "--barrier-afterwards"]
    start(jobs, 3, 0, "healthy", *flags, FKAT_CRASH_HANG_TIMEOUT="2s")
    crash = verdict(jobs, 3)
    assert (crash["rank"], crash["collective"]["instead"]["operation"]) == (0, "all_gather")


def ended(jobs, ranks):
    for job in ranks:
        job.wait(None)
    wait_until(lambda: not jobs.survivors())
    return jobs.summary()["crash"]


@pytest.mark.parametrize("size", ["larger", "smaller"])
def test_a_wrong_shape_is_the_cause_whichever_rank_gloo_aborts(jobs, size):
    ranks = start(jobs, 3, 1, size)
    crash = ended(jobs, ranks)
    assert (ranks[1].returncode == -signal.SIGABRT) == (size == "smaller")
    assert (crash["rank"], crash["step"], crash["collective"]["missing_ranks"]) == (1, 5, [1])
    assert (crash["location"], crash["action"]) == (jobs.line(f"# here: {size}"), "fix")


def test_a_call_that_the_others_leave_without_is_its_callers_fault(jobs):
    crash = ended(jobs, start(jobs, 3, 0, "healthy", "--rank-0-saves-afterwards"))
    assert (crash["rank"], crash["collective"]["reason"], crash["action"]) == (0, "alone", "fix")


def test_the_verdict_is_on_each_nodes_disk_before_the_groups_timeout(jobs):
    """With the default hang timeout, which is far longer, and a folder for each rank. It stays through a slow crash."""
    script = write_script(jobs)
    port = free_port()
    common = {"WORLD_SIZE": 3, "LOCAL_RANK": 0, "MASTER_PORT": port, "TIMEOUT": 12}
    common |= {"FKAT_PLUGINS": "before,crash", "FKAT_LOCAL_PLUGINS": f"before={JOBS / 'slow_to_hear.py'}"}
    ranks = [jobs.start(script, 2, "sleeps", RANK=rank, FKAT_DIR=f"node{rank}", **common) for rank in range(3)]
    for rank in (0, 1):
        ranks[rank].wait(1)
        crash = jobs.summary(jobs.folder / f"node{rank}/run")["crash"]
        assert (crash["rank"], crash["location"]) == (2, jobs.line("# here: sleeps"))
        assert (crash["collective"]["missing_ranks"], crash["collective"]["waiting_ranks"]) == ([2], [0, 1])
        assert [victim["cause"] for victim in crash["victims"]] == ["hang"], "it was reported before the error"


def test_the_verdict_outlasts_a_long_clean_up_after_the_groups_timeout(jobs):
    script = write_script(jobs)
    common = {"WORLD_SIZE": 3, "LOCAL_RANK": 0, "MASTER_PORT": free_port(), "TIMEOUT": 12, "FKAT_PLUGINS": "crash"}
    ranks = [jobs.start(script, 2, "cleans_up_slowly", RANK=r, FKAT_DIR=f"node{r}", **common) for r in range(3)]
    ranks[0].wait(1)
    crash = jobs.summary(jobs.folder / "node0/run")["crash"]
    assert (crash["rank"], crash["location"]) == (2, jobs.line("# here: sleeps"))


def test_a_victims_abort_is_not_the_cause(jobs):
    """As NCCL's watchdog ends a rank that waits, from a thread of its own, and a launcher then ends the rest."""
    ranks = start(jobs, 3, 1, "victim_aborts", TIMEOUT=100, FKAT_CRASH_HANG_TIMEOUT="off")
    wait_until(lambda: len(list(jobs.run_folder.glob("ranks/*/*/collectives-verdict.json"))) == 3)
    (jobs.folder / "go").touch()
    ranks[0].wait(-signal.SIGABRT)
    for job in ranks[1:]:
        job.signal(signal.SIGTERM) if job.returncode is None else None
    crash = ended(jobs, ranks)
    assert (crash["rank"], crash["cause"], crash["location"]) == (1, "hang", jobs.line("# here: victim_aborts"))
    assert [(one["signal"], one["role"]) for one in crash["victims"] if one["rank"] == 0] == [("SIGABRT", "waiting")]


def test_a_wait_that_has_ended_is_not_held_against_a_later_crash(jobs):
    crash = ended(jobs, start(jobs, 3, 1, "waits_and_later_raises", FKAT_CRASH_HANG_TIMEOUT="6s"))
    assert (crash["rank"], crash["step"], crash["cause"]) == (0, 8, "exception")
    assert (crash["collective"]["missing_ranks"], crash["collective"]["sequence"]) == ([0], 9)
