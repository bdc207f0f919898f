"""Twelve ordinary faults, each at step 5 of a real two-rank Lightning job."""

import contextlib
import json
import signal

import pytest

from fkat_core import Crash, RunFolder
from fkat_core._summary.blame import culprit_first
from harness.jobs import free_port, wait_until
from harness.old_kernel import CAN_FILTER

SCRIPT = """
    import ctypes, multiprocessing, os, signal, sys, time
    from harness import old_kernel
    from harness.tiny import *
    if "KERNEL" in os.environ:
        old_kernel.become(os.environ["KERNEL"])

    class Faulty(Model):
        def at(self, step):
            if step == 5 and self.global_rank == {rank}:
                {fault}  # here

    trainer().fit(Faulty(), loader(40, num_workers={workers}))
"""

KILL_WORKER = "os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL); time.sleep(60)"
DEATHS = {
    "exception on rank 0": (0, "raise ValueError('bad batch')", "exception", None, 1),
    "exception on rank 1": (1, "raise ValueError('bad batch')", "exception", None, 1),
    "segfault": (1, "ctypes.string_at(0)", "signal", "SIGSEGV", -signal.SIGSEGV),
    "abort": (1, "os.abort()", "signal", "SIGABRT", -signal.SIGABRT),
    "SIGKILL": (1, "os.kill(os.getpid(), signal.SIGKILL)", "signal", "SIGKILL", -signal.SIGKILL),
    "os._exit": (1, "os._exit(3)", "exit", None, 3),
    "Ctrl-C": (1, "signal.raise_signal(signal.SIGINT)", "interrupted", "SIGINT", 1),
    "killed worker": (1, KILL_WORKER, "exception", None, 1),
}
HANGS = {
    "sleep": "time.sleep(1000)",
    "held GIL": "ctypes.PyDLL(None).sleep(1000)",
    "lone collective": "torch.distributed.recv(torch.zeros(1), src=0, tag=7)",
    "spin": "sum(1 for _ in iter(int, 1))",
}


OLD = pytest.mark.skipif(not CAN_FILTER, reason="needs seccomp on x86-64 or ARM64")


def on_each_kernel(names):
    """5.x differs from today's only in what it tells of a death that ran no Python."""
    silent = [name for name in names if name in ("segfault", "abort", "SIGKILL", "os._exit")]
    old = [*((name, "4.18") for name in names), *((name, "5.x") for name in silent)]
    cases = [*((name, None) for name in names), *(pytest.param(*case, marks=OLD) for case in old)]
    return pytest.mark.parametrize(("name", "kernel"), cases)


def start(jobs, rank, fault, ranks=2, **env):
    script = SCRIPT.format(rank=rank, fault=fault, workers=int(fault == KILL_WORKER))
    return jobs.start_ranks(ranks, script, FKAT_PLUGINS="crash", **env)


@on_each_kernel(DEATHS)
def test_a_death_is_blamed_on_its_rank_and_step(jobs, name, kernel):
    rank, fault, cause, signal_name, status = DEATHS[name]
    ranks = start(jobs, rank, fault, KERNEL=kernel)
    ranks[rank].wait(status)
    ranks[1 - rank].wait(1)
    wait_until(lambda: not jobs.survivors())

    summary = jobs.summary()
    crash = summary["crash"]
    assert (summary["status"], summary["steps"]) == ("failed", 4)
    assert (crash["cause"], crash["rank"], crash["step"], crash["phase"]) == (cause, rank, 5, "forward")
    assert (crash["signal"], crash["exit_code"]) == (signal_name, 3 if cause == "exit" else None)
    assert [(victim["rank"], victim["role"]) for victim in crash["victims"]] == [(1 - rank, "waiting")]
    assert "train.py" in crash["stack"]
    if name not in ("SIGKILL", "os._exit"):
        assert crash["location"] == jobs.line("# here")
    assert summary["tags"]["error"] == crash["message"]
    info = json.loads(summary["tags"]["crash_info"])
    assert (info["rank"], info["pid"]) == (rank, ranks[rank].pid)
    (report,) = jobs.artifacts("crash", rank=rank)
    last_steps = json.loads(report.read_text())["last_steps"]
    assert [step["number"] for step in last_steps] == [1, 2, 3, 4]
    assert all(step["rss"] > 0 and step["phases"]["forward"] > 0 for step in last_steps)
    assert report.parent.name == "crashes"


@on_each_kernel(HANGS)
def test_in_a_hang_the_odd_rank_comes_first(jobs, name, kernel):
    ranks = start(jobs, 1, HANGS[name], ranks=3 if name == "sleep" else 2, FKAT_CRASH_HANG_TIMEOUT="3s", KERNEL=kernel)
    jobs.wait_for(lambda summary: summary["steps"] == 4)
    # The others' verdict may name the rank before its own watcher has said where it is.
    wait_until(lambda: all(one.crash and one.crash.step == 5 for one in RunFolder(jobs.run_folder).ranks.values()))
    summary = jobs.summary()
    crash = summary["crash"]
    assert (summary["status"], summary["steps"]) == ("running", 4)
    assert (crash["cause"], crash["rank"], crash["location"]) == ("hang", 1, jobs.line("# here"))
    assert {victim["role"] for victim in crash["victims"]} == {"waiting"}
    assert all(job.returncode is None for job in ranks)
    assert summary["time"]["wait"] + summary["time"]["backward"] + summary["time"]["forward"] > 3  # the hang itself

    if name in ("sleep", "held GIL"):
        shown = jobs.fkat("stacks", jobs.run_folder).stdout
        assert "# here" in shown.split("\n\nRank")[0 if name == "sleep" else 1]
    for job in ranks:
        with contextlib.suppress(ProcessLookupError):  # it has missed the first
            job.signal(signal.SIGKILL)
    wait_until(lambda: not jobs.survivors())
    summary = jobs.summary()
    assert (summary["status"], summary["crash"]["cause"], summary["crash"]["rank"]) == ("failed", "hang", 1)


def test_a_rank_in_a_collective_is_seen_as_waiting_through_dpsyncs_wrapper(jobs):
    script = """
        import time, torch, torch.distributed as dist, fkat_core
        dist.init_process_group("gloo")
        with fkat_core.Run() as run:
            for step in run.steps(range(1, 100)):
                if step == 5 and run.rank == 1:
                    with run.phase("checkpoint"):
                        time.sleep(1000)
                dist.all_reduce(torch.zeros(1))
    """
    jobs.start_ranks(2, script, FKAT_PLUGINS="crash,dpsync", FKAT_CRASH_HANG_TIMEOUT="2s")
    crash = jobs.wait_for(lambda s: s["crash"] and s["crash"]["step"] == 5 and s["crash"]["victims"])["crash"]
    assert (crash["rank"], "unseen_like_importlib_bootstrap" in crash["victims"][0]["stack"]) == (1, True)


def test_sigterm_under_lightning_keeps_lightnings_exit_code(jobs):
    script = SCRIPT.format(rank=0, fault="signal.raise_signal(signal.SIGTERM)", workers=0)
    jobs.run(script, FKAT_PLUGINS="crash", expect=0)
    summary = jobs.summary()
    assert (summary["status"], summary["crash"]["cause"], summary["crash"]["step"]) == ("failed", "terminated", 5)


def test_under_torchrun_the_first_death_is_blamed_and_not_the_ranks_that_it_ends(jobs):
    script = jobs.write(
        """
        import os, signal, time, torch.distributed as dist, fkat_core
        with fkat_core.Run() as run:
            dist.init_process_group("gloo")
            for step in run.steps(range(1, 100)):
                if step == 5:
                    os.kill(os.getpid(), signal.SIGKILL) if run.rank else time.sleep(100)
                dist.barrier()
        """
    )
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = jobs.fkat("run", *torchrun, script, FKAT_PLUGINS="crash", FKAT_RUN_ID=None, expect=1)
    assert "Rank 1 died at step 5." in job.stderr
    (folder,) = (jobs.folder / "fkat-runs").iterdir()
    assert [(victim["rank"], victim["cause"]) for victim in jobs.summary(folder)["crash"]["victims"]] == [
        (0, "terminated")
    ]
    assert jobs.survivors() == []


@pytest.mark.parametrize(("death", "later", "blamed"), [("SIGKILL", 0.2, 1), ("SIGKILL", 30, 0), ("SIGABRT", 0.2, 0)])
def test_a_death_that_is_seen_just_after_a_sigterm_has_caused_it(death, later, blamed):
    terminated = Crash("terminated", 0, 5, "", signal="SIGTERM", time=100)
    assert culprit_first([terminated, Crash("signal", 1, 5, "", signal=death, time=100 + later)])[0].rank == blamed
