"""However an unchanged script ends, the record has the cause, the rank, the step and the line."""

import pytest

from fkat_core import RunFolder
from harness.jobs import free_port, wait_until

# The first line is what `fkat run` does on import, which has already happened in a forked job.
LOOP = """
from fkat_loop._attach import attach; attach()
import multiprocessing, os, sys, threading, torch, weakref, torch.distributed as dist
from harness.tiny import loader, network

def train(*_):
    model = network()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(loader(8), 1):
        loss = torch.nn.functional.mse_loss(model(x), y)
        if step == 5 and os.environ.get("RANK", "1") == "1":
            {fault}  # here
        loss.backward()
        optimizer.step()

{main}
"""
RAISE = "raise KeyError('label')"
IN_CHILD = "child = multiprocessing.get_context('fork').Process(target=train); child.start(); child.join()"


def loop(fault, main="train()"):
    return LOOP.format(fault=fault, main=main)


def verdict(jobs):
    crash = jobs.summary()["crash"]
    return crash["cause"], crash["rank"], crash["step"], crash["location"]


@pytest.mark.parametrize(
    ("fault", "main", "status", "cause", "message"),
    [
        ("sys.exit('diverged')", "train()", 1, "exit", "exited with code 1: diverged"),
        ("exit(3)", "try: train()\nfinally: print('tidy')", 3, "exit", "exited with code 3"),
        ("sys.exit(3)", IN_CHILD, 0, "exit", "exited with code 3"),
        (RAISE, "try: train()\nexcept KeyError: sys.exit(2)", 2, "exception", "KeyError: 'label'"),
        (
            RAISE,
            "torch.multiprocessing.start_processes(train, start_method='fork')",
            1,
            "exception",
            "KeyError: 'label'",
        ),
        (RAISE, IN_CHILD, 0, "exception", "KeyError: 'label'"),
        (RAISE, "threading.Thread(target=train).start()", 0, "exception", "KeyError: 'label'"),
    ],
)
def test_an_end_that_python_keeps_no_trace_of(jobs, fault, main, status, cause, message):
    jobs.run(loop(fault, main), FKAT_PLUGINS="none", expect=status)
    assert verdict(jobs) == (cause, 0, 5, jobs.line("# here"))
    assert (jobs.summary()["steps"], jobs.summary()["crash"]["message"]) == (4, message)


@pytest.mark.parametrize("afterwards", ["", "raise SystemExit(0)", "sys.exit()"])
def test_an_exit_that_is_caught_is_no_crash_and_keeps_nothing_alive(jobs, afterwards):
    fault = "globals().update(alive=weakref.ref(loss)); sys.exit(1)"
    main = f"try: train()\nexcept SystemExit: pass\nassert alive() is None\n{afterwards}"
    jobs.run(loop(fault, main), FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["crash"]) == ("finished", None)


@pytest.mark.parametrize("fault", ["sys.exit(1)", "raise SystemExit(1)", "break", "os._exit(0)"])
def test_a_rank_that_leaves_is_blamed_and_not_the_one_that_misses_it(jobs, fault):
    jobs.run_ranks(2, loop(fault), FKAT_PLUGINS="crash", expect=None)
    wait_until(lambda: not jobs.survivors())
    assert verdict(jobs) == ("exit", 1, 5, jobs.line("# here") if fault == "sys.exit(1)" else None)
    assert [(victim["rank"], victim["role"]) for victim in jobs.summary()["crash"]["victims"]] == [(0, "waiting")]


@pytest.mark.parametrize("plugins", ["crash", "none"])
def test_a_pool_that_ends_its_workers_is_no_crash(jobs, plugins):
    script = """
        import multiprocessing, time, fkat_core
        def trial(steps):
            driver = fkat_core.script_run(fkat_core.Bridge()).driver
            driver.start_stage("train")
            for _ in range(steps):
                driver.batch_arrived()
                driver.end_batch()
            multiprocessing.util.Finalize(None, time.sleep, [100], exitpriority=0)  # until SIGTERM
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(trial, [3, 4])
    """
    jobs.fkat("run", jobs.write(script), FKAT_PLUGINS=plugins)
    summary = jobs.summary()
    assert (summary["status"], summary["crash"]) == ("finished", None)
    assert [(own["status"], own["steps"]) for own in summary["subprocesses"]] == [("finished", 7)]


def test_an_exception_before_any_run_has_begun(jobs):
    jobs.fkat("run", jobs.write("import os\nopen('absent.pt')  # here"), expect=1)
    assert verdict(jobs) == ("exception", 0, 0, jobs.line("# here"))
    assert "absent.pt" in jobs.summary()["crash"]["message"]


def test_a_rank_that_raises_before_its_run_has_begun_is_blamed(jobs):
    script = """
        import os, pathlib, time, fkat_core
        if os.environ["RANK"] == "0":
            with fkat_core.Run():
                pathlib.Path("begun").touch()
                time.sleep(100)
        while not os.path.exists("begun"):
            time.sleep(0.05)
        open("absent.pt")  # here
    """
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs.fkat("run", *torchrun, jobs.write(script), FKAT_PLUGINS="crash", expect=1)
    assert verdict(jobs) == ("exception", 1, 0, jobs.line("# here"))


def test_the_time_before_an_exec_counts_once(jobs):
    script = """
        import os, sys, fkat_core
        with fkat_core.Run() as run:
            list(run.steps(range(3)))
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    jobs.run(script, fresh=True, FKAT_PLUGINS="none")
    first, second = RunFolder(jobs.run_folder).processes
    assert jobs.summary()["wall_seconds"] == pytest.approx(second.last_event("end")["time"] - first.started)
