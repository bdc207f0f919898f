from harness.jobs import wait_until

MARKUP = "<b>[red]bold</b>"


def test_watch_follows_a_run_to_its_end(jobs):
    script = f"""
        import itertools, os, time, fkat_core
        with fkat_core.Run() as run:
            run.log_metrics({{{MARKUP!r}: 1}})
            for _ in run.steps(itertools.takewhile(lambda _: not os.path.exists("done"), itertools.count())):
                time.sleep(0.01)
    """
    jobs.start(script, fresh=True, FKAT_PLUGINS="none")
    jobs.wait_for(lambda summary: summary["steps"] > 3)
    watching = jobs.start_fkat("watch", COLUMNS=100)
    wait_until(lambda: "Run run running" in watching.stdout)
    (jobs.folder / "done").touch()
    assert "Run run finished" in watching.wait().stdout
    assert MARKUP in watching.stdout
