"""The quick part of the benchmark in tests/benchmarks/planted."""

import pytest

from benchmarks import planted

# What `fkat run` does, for a job that is forked with torch already imported.
LAUNCH = """
import os, runpy, sys
from fkat_loop._attach import attach
attach()
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def findings_of(jobs, script, plugins="doctor"):
    if script.ranks > 1:
        jobs.run_ranks(script.ranks, LAUNCH, script.path, FKAT_PLUGINS=plugins)
    else:
        jobs.run(LAUNCH, script.path, FKAT_PLUGINS=plugins)
    summary = jobs.summary()
    assert summary["steps"] > 0
    assert summary["plugin_errors"] == []
    return summary["findings"]


@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        ("lightning_input_sleep", "doctor,memray"),
        ("lightning_input_persistent_workers", "doctor"),
        ("loop_input_spawned_workers", "doctor"),
        ("loop_input_no_loader", "doctor"),
        ("lightning_pause_sleep", "doctor"),
        ("lightning_pause_checkpoint", "doctor"),
        ("lightning_pause_one_rank", "doctor"),
        ("lightning_pause_one_rank", "doctor,dpsync"),
        ("loop_pause_in_worker", "doctor"),
        ("loop_pause_garbage", "doctor"),
        ("lightning_slowdown_sudden", "doctor"),
        ("lightning_straggler_forward", "doctor"),
        ("loop_straggler_input", "doctor,dpsync"),
        ("lightning_leak_tensors", "doctor,memray"),
        ("lightning_nan", "doctor"),
    ],
)
def test_a_planted_problem_is_found_at_its_line_and_on_its_rank(jobs, name, plugins):
    script = planted.script(name)
    findings = findings_of(jobs, script, plugins)
    assert script.faults([found for found in findings if found["kind"] == script.kind]) == []
    assert {found["rank"] for found in findings} == {int(script.details.get("rank", 0))}
    assert all(found["advice"] and found["evidence"] for found in findings)
    if script.details.get("rank", "0") != "0":
        blamed = jobs.summary()["blamed_hotspots"][script.details["rank"]]
        assert findings[0]["location"] in [spot["location"] for spot in blamed]


@pytest.mark.parametrize("name", ["healthy_tiny", "healthy_worker_epochs", "healthy_loop_saves_and_evaluates"])
def test_a_healthy_job_has_no_finding(jobs, name):
    assert findings_of(jobs, planted.script(name)) == []


@pytest.mark.parametrize(("name", "leaks"), [("loop_leak_copy_on_read", True), ("healthy_numpy_workers", False)])
def test_workers_copy_a_list_of_strings_by_reading_it_but_not_an_array(jobs, name, leaks):
    findings = [found for found in findings_of(jobs, planted.script(name)) if found["kind"] == "memory_leak"]
    assert len(findings) == leaks
    for found in findings:
        assert "workers" in found["message"]
        assert "NumPy" in found["advice"]
        assert found["function"] == "__getitem__"
