"""A profiler of the job's that starts during a window works as it would without us. These tests need no torch."""

import sys
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("jobs") / "own_profilers.py"
MONITORING = pytest.param("monitoring", marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="new in 3.12"))


@pytest.mark.parametrize("plugin", ["memray", "viztracer"])
@pytest.mark.parametrize("profiler", ["cprofile", "setprofile", MONITORING, "own_viztracer"])
def test_the_jobs_own_profiler_starts_in_a_window_and_outlasts_it(jobs, plugin, profiler):
    job = jobs.run(JOB, profiler, fresh=True, FKAT_PLUGINS=plugin, FKAT_REPORT_DEADLINE=120)
    assert job.stdout == ""
    assert jobs.summary()["plugin_errors"] == []
    assert jobs.artifacts(plugin, ".html")
