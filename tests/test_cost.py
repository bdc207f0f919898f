"""What a job pays with every plugin at its defaults, in counts. Times are for `make bench`."""

from harness.jobs import wait_until


def test_a_rank_with_no_sink_settles_at_three_threads_of_ours(jobs):
    script = """
        from fkat_core.toolkit import own_threads
        from harness import tiny_jobs
        steps, settled = iter(range(1, 20)), ["fkat-doctor", "fkat-heartbeat", "fkat-timers"]
        tiny_jobs.lightning(lambda: next(steps, 0) or sorted(one.name for one in own_threads()) != settled)
    """
    jobs.run(script, FKAT_PLUGINS="all")
    assert {"doctor", "hardware", "flops", "audit", "shutdown", "valmetrics"} <= {*jobs.summary()["plugins"]}
    wait_until(lambda: not jobs.survivors())


def test_reports_share_an_interpreter_and_one_that_dies_harms_no_other(jobs):
    plugin = """
        import contextlib, os, fkat_core
        default_schedule = "steps 1"
        def note(folder, name): (folder / name).write_text(f"{os.getppid()} {os.getpid()}")
        def die(folder, takes_all): os.kill(0 if takes_all else os.getpid(), 9)

        @fkat_core.hookimpl
        @contextlib.contextmanager
        def on_schedule_fire(window):
            yield
            (window.folder / "raw").touch()
            for name, takes_all in ("a", False), ("b", True):
                window.report_with(note, name=name)
                window.report_with(die, takes_all=takes_all)
            window.report_with(note, name="c")
    """
    script = """
        import fkat_core
        with fkat_core.Run(plugins="many", local_plugins={"many": "many.py"}, report_deadline="2m") as run:
            list(run.steps(range(3)))
    """
    jobs.write(plugin, "many.py")
    assert "die failed: exit status -9" in jobs.run(script, fresh=True).stderr
    a, b, c = (jobs.artifacts("many", f".{name}")[0].read_text().split() for name in "abc")
    assert (a[0] == b[0] != c[0], a[1] != b[1]) == (True, True)
    wait_until(lambda: not jobs.survivors())


def test_a_steady_job_is_watched_less_and_still_has_its_pause_and_its_death_explained(jobs):
    script = """
        import os, time, fkat_core
        def steps(heartbeat):
            yield from iter(lambda: heartbeat.interval < 1, False)
            while not os.path.exists("found"):
                yield from [*range(100), "slow"]
            print(run.step, flush=True)
            os.kill(os.getpid(), 9)

        with fkat_core.Run(plugins="doctor,crash") as run:
            for batch in run.steps(steps(run._session.heartbeat.timer)):
                time.sleep(0.03)
                if batch == "slow":
                    time.sleep(1.5)  # here
    """
    job = jobs.start(script)
    jobs.wait_for(lambda summary: jobs.line("# here") in [one["location"] for one in summary["findings"]])
    jobs.write("", "found")
    last_step = int(job.wait(-9).stdout)
    summary = jobs.wait_for(lambda summary: summary["crash"] and summary["crash"]["signal"])
    assert (summary["crash"]["signal"], summary["steps"]) == ("SIGKILL", last_step)
