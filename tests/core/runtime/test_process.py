"""The observed process keeps its signals, threads, streams and exit status."""

import signal
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
ALWAYS_ON = {"fresh": True, "FKAT_PLUGINS": "crash,doctor,hardware,fsspec", "FKAT_FSSPEC_URL": "mirror"}


IN_A_STEP = JOBS / "in_a_step.py"


def test_a_blocked_signal_stays_pending(jobs):
    job = jobs.run(IN_A_STEP, "--during", "block_sigterm_for_a_while", expect=-signal.SIGTERM, **ALWAYS_ON)
    assert job.stdout == "True\n"


def test_a_script_that_waits_for_all_threads_does_not_wait_for_ours(jobs):
    assert jobs.run(IN_A_STEP, "--during", "join_all_threads", **ALWAYS_ON).stdout == "1\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "--before enable_faulthandler --during segfault",
        "--during enable_faulthandler segfault",
        "--during enable_faulthandler --after segfault",
    ],
    ids=["before the run", "in it", "in it, with the fault after it"],
)
def test_the_scripts_own_faulthandler_gets_its_file(jobs, arguments):
    jobs.run(IN_A_STEP, *arguments.split(), expect=-signal.SIGSEGV, **ALWAYS_ON)
    assert "in string_at" in (jobs.folder / "mine.txt").read_text()


@pytest.mark.parametrize("launcher", ["", "-m fkat_core run"], ids=["alone", "fkat run"])
@pytest.mark.parametrize("streams", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full", "2>&1 | true"])
@pytest.mark.parametrize("status", [0, 7])
def test_streams_that_cannot_be_written_change_neither_status_nor_record(jobs, launcher, streams, status):
    jobs.write(IN_A_STEP.read_text())
    script = f"train.py --during write_from_native_code --status {status}"
    command = f"set -o pipefail; {sys.executable} {launcher} {script} {streams}"
    jobs.start_command("bash", "-c", command, FKAT_PLUGINS="crash", PYTHONUNBUFFERED=None).wait(status)
    assert (jobs.summary()["steps"], jobs.summary()["damaged"]) == (3, [])


def test_what_a_forked_child_logs_is_refused_aloud_and_damages_nothing(jobs):
    job = jobs.run(IN_A_STEP, "--during", "log_in_a_child", fresh=True, FKAT_PLUGINS="none")
    summary = jobs.summary()
    assert ("child" in summary["metrics"], summary["tags"], summary["artifacts"]) == (False, {}, [])
    assert (summary["damaged"], job.stderr.count("forked child")) == ([], 1)


def test_reading_another_threads_stack_is_safe_beside_garbage_collection(jobs):
    assert jobs.run(JOBS / "reads_stacks_beside_gc.py", fresh=True).stdout == "_bootstrap _bootstrap True\n"


def test_a_sampled_function_frees_its_variables_as_it_returns(jobs):
    assert jobs.run(JOBS / "returns_while_sampled.py").stdout == "0 300\n"


def test_no_rank_prints_a_trace_when_the_first_takes_the_store_away_and_a_new_group_still_agrees(jobs):
    first, second = jobs.run_ranks(2, JOBS / "makes_a_second_group.py", FKAT_PLUGINS="none")
    assert "c10d" not in first.stderr + second.stderr
    assert first.stdout == second.stdout


@pytest.mark.parametrize("bridge", ["loop", "lightning"])
def test_a_signal_handlers_exception_reaches_the_job_from_every_line_of_a_step(jobs, bridge):
    job = jobs.run(
        JOBS / "interrupted_at_every_line.py",
        bridge,
        FKAT_PLUGINS="doctor,flops,hardware,loop,shutdown",
        FKAT_FLOPS_SCHEDULE="steps 1",
    )
    assert (job.stdout, jobs.summary()["plugin_errors"]) == ("True\n", [])


def test_sigterm_to_a_child_that_has_only_just_been_forked_ends_the_child_and_not_the_run(jobs):
    arguments = ["--before", "terminate_each_child", "--during", "print_a_childs_status"]
    assert jobs.run(IN_A_STEP, *arguments, fresh=True, FKAT_PLUGINS="shutdown").stdout == "15\n"
    assert jobs.summary()["status"] == "finished"
