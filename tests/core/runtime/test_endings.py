"""However an unchanged script ends, the record has the cause, the rank, the step and the line."""

from pathlib import Path

import pytest

from fkat_core import RunFolder
from harness.jobs import free_port, wait_until

JOBS = Path(__file__).with_name("jobs")
LOOP = (JOBS / "unchanged_loop.py").read_text()


def verdict(jobs):
    crash = jobs.summary()["crash"]
    return crash["cause"], crash["rank"], crash["step"], crash["location"]


@pytest.mark.parametrize(
    ("fault", "main", "status", "cause", "message"),
    [
        ("exit_with_text", "train", 1, "exit", "exited with code 1: diverged"),
        ("builtin_exit", "with_finally", 3, "exit", "exited with code 3"),
        ("exit_3", "in_child", 0, "exit", "exited with code 3"),
        ("key_error", "exiting_on_error", 2, "exception", "KeyError: 'label'"),
        ("key_error", "in_torch_child", 1, "exception", "KeyError: 'label'"),
        ("key_error", "in_child", 0, "exception", "KeyError: 'label'"),
        ("key_error", "in_thread", 0, "exception", "KeyError: 'label'"),
    ],
)
def test_an_end_that_python_keeps_no_trace_of(jobs, fault, main, status, cause, message):
    jobs.run(LOOP, fault, main, FKAT_PLUGINS="none", expect=status)
    assert verdict(jobs) == (cause, 0, 5, jobs.line(f"# {fault}"))
    assert (jobs.summary()["steps"], jobs.summary()["crash"]["message"]) == (4, message)


@pytest.mark.parametrize("main", ["catching_exit", "catching_exit then_raising", "catching_exit_then_exiting"])
def test_an_exit_that_is_caught_is_no_crash_and_keeps_nothing_alive(jobs, main):
    jobs.run(LOOP, "exit_1", *main.split(), FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["crash"]) == ("finished", None)


def test_the_launcher_knows_that_an_exit_was_caught_though_the_script_ends_in_the_same_statement(jobs):
    jobs.fkat("run", jobs.write(LOOP), "exit_1", "catching_exit_then_raising", FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["crash"]) == ("finished", None)


@pytest.mark.parametrize("fault", ["exit_1", "system_exit", "break", "os_exit"])
def test_a_rank_that_leaves_is_blamed_and_not_the_one_that_misses_it(jobs, fault):
    jobs.run_ranks(2, LOOP, fault, "train", FKAT_PLUGINS="crash", expect=None)
    wait_until(lambda: not jobs.survivors())
    assert verdict(jobs) == ("exit", 1, 5, jobs.line("# exit_1") if fault == "exit_1" else None)
    assert [(victim["rank"], victim["role"]) for victim in jobs.summary()["crash"]["victims"]] == [(0, "waiting")]


@pytest.mark.parametrize("plugins", ["crash", "none"])
def test_a_pool_that_ends_its_workers_is_no_crash(jobs, plugins):
    jobs.fkat("run", JOBS / "trains_in_a_pool.py", FKAT_PLUGINS=plugins)
    summary = jobs.summary()
    assert (summary["status"], summary["crash"]) == ("finished", None)
    assert [(own["status"], own["steps"]) for own in summary["subprocesses"]] == [("finished", 7)]


def test_an_exception_before_any_run_has_begun(jobs):
    jobs.fkat("run", jobs.write("import os\nopen('absent.pt')  # here"), expect=1)
    assert verdict(jobs) == ("exception", 0, 0, jobs.line("# here"))
    assert "absent.pt" in jobs.summary()["crash"]["message"]


def test_a_rank_that_raises_before_its_run_has_begun_is_blamed(jobs):
    script = (JOBS / "raises_before_its_run.py").read_text()
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs.fkat("run", *torchrun, jobs.write(script), FKAT_PLUGINS="crash", expect=1)
    assert verdict(jobs) == ("exception", 1, 0, jobs.line("# here"))


def test_the_time_before_an_exec_counts_once(jobs):
    jobs.run(JOBS / "execs_itself.py", fresh=True, FKAT_PLUGINS="none")
    first, second = RunFolder(jobs.run_folder).processes
    assert jobs.summary()["wall_seconds"] == pytest.approx(second.last_event("end")["time"] - first.started)
