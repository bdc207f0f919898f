"""The summary owns up to what fkat has cost, also outside the training thread."""

from pathlib import Path

import pytest

from fkat_core import RunFolder, summarize, summary_text

JOB = Path(__file__).with_name("jobs") / "works_beside.py"


def test_the_cpu_of_our_threads_and_processes_is_added_up_for_each_run(jobs):
    jobs.run(JOB, FKAT_PLUGINS="none")
    busy = summarize(jobs.folder / "fkat-runs/busy")
    quiet = summarize(jobs.folder / "fkat-runs/quiet")
    assert 0.95 < busy["own_cpu_seconds"] < 1.45
    assert "fkat's threads and processes took" in summary_text(busy)
    assert (quiet["own_cpu_seconds"] or 0) < 0.45


def test_the_launchers_start_is_part_of_our_row(jobs):
    jobs.fkat("run", JOB, FKAT_PLUGINS="none")
    folder = jobs.folder / "fkat-runs/busy"
    process = RunFolder(folder).ranks[0]
    summary = summarize(folder)
    launch_seconds = process.info["launch_seconds"]
    assert 0 < launch_seconds <= summary["time"]["fkat"]
    assert summary["wall_seconds"] == pytest.approx(process.seconds + launch_seconds, abs=0.01)
    later = RunFolder(jobs.folder / "fkat-runs/quiet").ranks[0]
    assert later.info["launch_seconds"] == 0
