"""What a job pays with every plugin at its defaults, in counts. Times are for `make bench`."""

from pathlib import Path

from harness.jobs import wait_until

JOBS = Path(__file__).with_name("jobs")


def test_a_rank_with_no_sink_settles_at_three_threads_of_ours(jobs):
    jobs.run(JOBS / "waits_for_its_threads.py", FKAT_PLUGINS="all")
    assert {"doctor", "hardware", "flops", "audit", "shutdown", "valmetrics"} <= {*jobs.summary()["plugins"]}
    wait_until(lambda: not jobs.survivors())


def test_a_forked_worker_copies_few_pages_for_us(jobs):
    job = JOBS / "counts_its_workers_pages.py"
    alone = int(jobs.run(job, fresh=True).stdout)
    observed = int(jobs.fkat("run", job, FKAT_PLUGINS="all").stdout)
    assert observed - alone < 1800


def test_reports_share_an_interpreter_and_one_that_dies_harms_no_other(jobs):
    plugin = (JOBS / "many_reports.py").read_text()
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
    script = (JOBS / "steady_job.py").read_text()
    job = jobs.start(script)
    jobs.wait_for(lambda summary: jobs.line("# here") in [one["location"] for one in summary["findings"]])
    jobs.write("", "found")
    last_step = int(job.wait(-9).stdout)
    summary = jobs.wait_for(lambda summary: summary["crash"] and summary["crash"]["signal"])
    assert (summary["crash"]["signal"], summary["steps"]) == ("SIGKILL", last_step)
